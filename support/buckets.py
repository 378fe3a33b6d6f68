"""Objects in S3 and Cloud Storage, through the part of `Path`'s interface that records need."""

import contextlib
import errno
import io
import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

from polytag.support.bucket_clients import CLIENTS, client
from polytag.support.errors import UserError
from polytag.support.parallel import parallel_map

PARALLEL_REQUESTS = 32
_BUFFER_BYTES, _RANGE_BYTES = 1 << 20, 8 << 20


class BucketError(OSError):
    """A request failed, and so did its retries."""


class Status(NamedTuple):
    st_size: int
    st_mtime_ns: int


def _status(entry: Any) -> Status:
    return Status(entry["size"], int(entry["last_modified"].timestamp()) * 10**9)


def _cause(error: Exception) -> str:
    """The server's own words if it sent any, and else the client's first line."""
    stated = re.search(r"<Message>(.*?)</Message>", text := str(error))
    return stated[1] if stated else text.partition("\n")[0][:300]


@dataclass(frozen=True, order=True)
class BucketPath:
    """A folder is the beginning of some object's key. It is no `os.PathLike`, on purpose."""

    scheme: str
    bucket: str
    key: str = ""
    listed: Status | None = field(default=None, compare=False)  # It spares a request.

    def __str__(self) -> str:
        return f"{self.scheme}://{self.bucket}/{self.key}".rstrip("/")

    def _at(self, key: str, listed: Status | None = None) -> "BucketPath":
        return BucketPath(self.scheme, self.bucket, key, listed)

    def __truediv__(self, name: str) -> "BucketPath":
        return self._at(posixpath.normpath(f"/{self.key}/{name}").lstrip("/"))

    @property
    def name(self) -> str:
        return posixpath.basename(self.key)

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.key)[1]

    @property
    def parent(self) -> "BucketPath":
        return self._at(posixpath.dirname(self.key))

    def resolve(self) -> "BucketPath":
        return self

    absolute = resolve

    @contextlib.contextmanager
    def _store(self) -> Iterator[Any]:
        """Gives the client, and turns its failures into those of a file."""
        try:
            yield client(self.scheme, self.bucket)
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self)) from None
        except Exception as error:
            if isinstance(error, UserError | MemoryError):
                raise
            raise BucketError(errno.EIO, _cause(error), str(self)) from None

    def stat(self) -> Status:
        if self.listed:
            return self.listed
        with self._store() as store:
            return _status(store.head(self.key))

    def is_file(self) -> bool:
        try:
            return bool(self.key and self.stat())
        except FileNotFoundError:
            return False

    def is_dir(self) -> bool:
        return not self.listed and next(self.files_below(), None) is not None

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def iterdir(self) -> list["BucketPath"]:
        with self._store() as store:
            found = store.list_with_delimiter(self.key or None)
        files = [self._at(entry["path"], _status(entry)) for entry in found["objects"]]
        return [path for path in files if path != self] + [*map(self._at, found["common_prefixes"])]

    def files_below(self) -> Iterator["BucketPath"]:
        """In the order of their keys, listed as they are asked for."""
        with self._store() as store:
            for page in store.list(self.key or None):
                paths = [self._at(entry["path"], _status(entry)) for entry in page]
                yield from (path for path in paths if path != self)

    def read_range(self, start: int, size: int) -> memoryview:
        with self._store() as store:
            return memoryview(store.get_range(self.key, start=start, length=size) if size else b"")

    def read_bytes(self) -> bytes:
        with self._store() as store:
            return bytes(store.get(self.key).bytes())

    def open(self, mode: str) -> io.BufferedReader:
        assert mode == "rb"
        return io.BufferedReader(_RangeReader(self), _BUFFER_BYTES)

    def upload(self, stream: IO[bytes]) -> None:
        """The object appears whole, or not at all."""
        with self._store() as store:
            store.put(self.key, stream)

    def copy_to(self, target: "BucketPath") -> None:
        """Within the bucket, on the server."""
        with self._store() as store:
            store.copy(self.key, target.key)

    def unlink(self, missing_ok: bool = True) -> None:
        with contextlib.suppress(FileNotFoundError), self._store() as store:
            store.delete(self.key)


Location = Path | BucketPath
Place = TypeVar("Place", bound=Location)  # For what lies wherever its argument does.


class _RangeReader(io.RawIOBase):
    def __init__(self, path: BucketPath) -> None:
        self._path, self._size, self._position = path, path.stat().st_size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        """A long read is several requests at a time."""
        first, end = self._position, min(self._size, self._position + len(buffer))
        ranges = [(at, min(_RANGE_BYTES, end - at)) for at in range(first, end, _RANGE_BYTES)]
        for part in parallel_map(lambda each: self._path.read_range(*each), ranges, 4):
            buffer[self._position - first :][: len(part)] = part
            self._position += len(part)
        return self._position - first


def locate(path: str | Location) -> Location:
    """What a user's path or URL names."""
    if isinstance(path, BucketPath):
        return path
    if not (match := re.fullmatch(r"(\w[\w+]+)://([^/]*)(.*)", str(path), re.DOTALL)):
        return Path(path).expanduser()
    if match[1].lower() not in CLIENTS or not match[2]:
        raise UserError(f"{path}: give a local path, s3://BUCKET/PATH or gs://BUCKET/PATH")
    return BucketPath(match[1].lower(), match[2]) / match[3]


def requests_at_a_time(path: Location, on_disk: int = 1) -> int:
    return PARALLEL_REQUESTS if isinstance(path, BucketPath) else on_disk


def read_range(path: Location, start: int, size: int) -> bytes | memoryview:
    if isinstance(path, BucketPath):
        return path.read_range(start, size)
    with path.open("rb") as stream:
        stream.seek(start)
        return stream.read(size)


def delete_all(paths: Iterable[BucketPath]) -> None:
    for _ in parallel_map(BucketPath.unlink, paths, PARALLEL_REQUESTS):
        pass
