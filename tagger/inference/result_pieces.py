"""A long result, kept in pieces until all are there, so that any task can make any of them, once.

A piece's name holds a digest of all that decides it: the model, the flags and its pictures. Its
content is TFRecord frames: the result's bytes batch by batch, and last a `Note`.
"""

import contextlib
import json
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import xxhash

from polytag.data_processing.records import tfrecord
from polytag.support.console import progress
from polytag.support.errors import DamagedError
from polytag.support.files import atomic_open

_VERSION = 1
_RESULT, _NOTE = b"R", b"N"


class Note(NamedTuple):
    images: int
    unreadable: list[tuple[str, str]]  # Names and reasons.


class Pieces:
    def __init__(self, result: Path, recipe: object) -> None:
        self._result = result
        self.folder = result.with_name(f".{result.name[:200]}.pieces")
        self._recipe = xxhash.xxh3_128_hexdigest(ascii((_VERSION, result.name, recipe)).encode())

    def path(self, number: int, stamp: object) -> Path:
        key = xxhash.xxh3_128_hexdigest(ascii((self._recipe, stamp)).encode())
        return self.folder / f"{number:07d}-{key}"

    def write(self, path: Path, chunks: Iterable[bytes], note: Callable[[], Note]) -> None:
        try:
            with atomic_open(path, "wb") as stream:
                for chunk in chunks:
                    tfrecord.write_frame(stream, _RESULT + chunk)
                tfrecord.write_frame(stream, _NOTE + json.dumps(note()).encode())
        except OSError as error:
            if str(error.filename) == str(path):  # The user knows only the result's name.
                error.filename = str(self._result)
            raise

    @contextlib.contextmanager
    def joining(self, paths: list[Path]) -> Iterator[bool]:
        """Of the tasks that find all pieces there at once, one gets True."""
        import filelock  # Slow to import, and only tasks need it.

        lock = filelock.FileLock(self.folder / "lock", timeout=0)
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(filelock.Timeout, FileNotFoundError):
                stack.enter_context(lock)
            yield lock.is_locked and all(path.exists() for path in paths)

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def remove_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            self.folder.rmdir()


def read_piece(path: Path) -> Iterator[bytes | Note]:
    """Yields the chunks, and then the note."""
    for frame in tfrecord.read_frames(path):
        if frame.damage:
            break
        if frame.payload[:1] == _NOTE:
            yield Note(*json.loads(frame.payload[1:]))
            return
        yield frame.payload[1:]
    raise DamagedError(path, "it is not as it was written", "run its task again")


def sound_note(path: Path) -> Note | None:
    """None if the piece is missing or damaged."""
    try:
        return next(each for each in read_piece(path) if isinstance(each, Note))
    except (FileNotFoundError, DamagedError):
        return None


def joined(paths: Collection[Path]) -> Iterator[bytes | Note]:
    for path in progress(paths, desc="joining", unit="piece"):
        yield from read_piece(path)
