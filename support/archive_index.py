"""Where each member of a zip or tar file lies, in a database that all processes can read.

It is kept in the cache, so that a tar file is scanned only once. A compressed tar file cannot be
read from its middle, so its members' bytes are kept there too, joined in one file.
"""

import contextlib
import lzma
import os
import shutil
import sqlite3
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

import xxhash

from polytag.support.console import log, progress
from polytag.support.errors import UserError, quoted
from polytag.support.files import atomic_open, atomic_path, cache_folder
from polytag.support.limits import MAX_EXPANSION, MAX_IMAGE_BYTES, expands_too_far

_VERSION, _IS_ENCRYPTED, _IS_UTF_8 = 1, 0x1, 0x800
_TOO_LARGE = f"it unpacks to over {MAX_EXPANSION} times its size, which is above the limit"
DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError)


class Member(NamedTuple):
    offset: int = 0  # Of a zip file's header for it, or else of its bytes.
    size: int = 0
    packed: int = 0
    method: int = zipfile.ZIP_STORED
    checksum: int | None = None  # Only a zip file has one.
    problem: str = ""  # Why it cannot be read.


FIND_MEMBER = f"SELECT {', '.join(Member._fields)} FROM members WHERE folder = ? AND name = ?"
_ADD_MEMBER = f"REPLACE INTO members VALUES (?, ?{', ?' * len(Member._fields)})"
Members = Iterator[tuple[str, Member | str]]  # A hard link has the name of its target.


def as_key(name: str) -> tuple[bytes, bytes]:
    """Returns the folder, with a slash at its end, and the last name. A folder's has one too."""
    blob = name.encode(errors="surrogatepass")
    cut = blob.rfind(b"/", 0, -1) + 1
    return blob[:cut], blob[cut:]


def _plain(name: str) -> str:
    """No name leads out of the archive."""
    return "/".join(p for p in name.replace("\\", "/").split("/") if p not in ("", ".", ".."))


def _of_a_zip(path: Path) -> Members:
    with zipfile.ZipFile(path) as archive:
        for info in (info for info in archive.infolist() if not info.is_dir()):
            name, problem = info.filename, ""
            with contextlib.suppress(UnicodeError):  # macOS writes UTF-8 without saying so.
                name = name if info.flag_bits & _IS_UTF_8 else name.encode("cp437").decode()
            if stat.S_ISLNK(info.external_attr >> 16):
                problem = "it is a link"
            elif info.flag_bits & _IS_ENCRYPTED:
                problem = "it has a password; unpack the archive first"
            elif info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                problem = "its kind of compression is unusual; unpack the archive first"
            elif expands_too_far(info.file_size, info.compress_size):
                problem = _TOO_LARGE
            place = info.header_offset, info.file_size, info.compress_size
            yield name, Member(*place, info.compress_type, info.CRC, problem)


def _of_a_tar(path: Path, copy: IO[bytes] | None) -> Members:
    with tarfile.open(path, "r:*" if copy else "r:") as archive:
        while info := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]
            is_plain, offset = info.isfile() and not info.issparse(), info.offset_data
            too_far = expands_too_far(offset + info.size, path.stat().st_size) if copy else False
            if copy and (too_far or info.size > MAX_IMAGE_BYTES):
                cause = _TOO_LARGE if too_far else f"it is above {MAX_IMAGE_BYTES:,} bytes"
                raise UserError(f"{path} is refused at {quoted(info.name)}: {cause}")
            if copy and is_plain and (content := archive.extractfile(info)):
                offset = copy.tell()
                shutil.copyfileobj(content, copy)
            if is_plain:
                yield info.name, Member(offset, info.size, info.size)
            elif info.islnk():
                yield info.name, info.linkname
            elif not info.isdir():
                yield info.name, Member(problem="it is a link, or no regular file")


def _fill(index: sqlite3.Connection, path: Path, members: Members) -> None:
    total, count, last_folder, size = 0, 0, "", path.stat().st_size
    for name, member in progress(
        members, desc=f"listing {path.name}", unit="file", leave=False, miniters=1000
    ):
        if not (name := _plain(name)):
            continue
        if isinstance(member, str):
            target = index.execute(FIND_MEMBER, as_key(_plain(member))).fetchone()
            member = Member(*target) if target else Member(problem="it is a broken link")
        elif not member.problem and expands_too_far(total := total + member.size, size):
            raise UserError(f"{path} is refused: {_TOO_LARGE}")
        index.execute(_ADD_MEMBER, (*as_key(name), *member))
        count, folder = count + 1, name[: name.rfind("/") + 1]
        if folder != last_folder:
            above = (folder[: at + 1] for at, sign in enumerate(folder) if sign == "/")
            index.executemany(_ADD_MEMBER, ((*as_key(each), *Member()) for each in above))
            last_folder = folder
    query = "SELECT COUNT(*) FROM members WHERE substr(name, -1) != CAST('/' AS BLOB)"
    if repeats := count - index.execute(query).fetchone()[0]:
        log.warning("%s: %d members are hidden by later ones of the same name", path, repeats)


def index_of(path: Path, stamp: object) -> tuple[Path, Path]:
    """Returns the database, and the file with the members' bytes. `stamp` changes with `path`."""
    folder = cache_folder() / "archives" / xxhash.xxh3_64_hexdigest(os.fsencode(path.resolve()))
    database = folder / f"{xxhash.xxh3_64_hexdigest(ascii((_VERSION, stamp)).encode())}.sqlite"
    with open(path, "rb") as stream:
        start = stream.read(262)
    is_zip = path.suffix.lower() == ".zip"
    is_packed = (
        not is_zip
        and start.startswith((b"\x1f\x8b", b"BZh", b"\xfd7zXZ"))
        and start[257:] != b"ustar"
    )
    data = database.with_suffix(".members") if is_packed else path
    if database.exists() and data.exists():
        return database, data
    for outdated in folder.glob("[!.]*"):
        if outdated.stem != database.stem:
            outdated.unlink(missing_ok=True)
    try:
        with contextlib.ExitStack() as stack:
            index = sqlite3.connect(stack.enter_context(atomic_path(database)))
            stack.callback(index.close)
            copy = stack.enter_context(atomic_open(data, "wb")) if is_packed else None
            index.executescript(
                f"""PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;
                CREATE TABLE members (folder, name, {", ".join(Member._fields)},
                                      PRIMARY KEY (folder, name)) WITHOUT ROWID"""
            )
            _fill(index, path, _of_a_zip(path) if is_zip else _of_a_tar(path, copy))
            index.commit()
    except (*DAMAGE, NotImplementedError, UnicodeError) as error:
        raise UserError(f"{path} is cut short, damaged, or no archive: {error}") from None
    except sqlite3.OperationalError as error:
        raise UserError(f"cannot list {path} in {folder} ({error}); set XDG_CACHE_HOME") from None
    return database, data
