"""From a name in an annotation file to the file that it means.

A name that exists, as it is or with a picture's ending, means that file. Any other is compared with
all files below the root, regardless of letter case, accents, percent-encoding, leading zeros and
ending. Of the files of that name, those that share the most folders with it remain, and then
those with its ending. One must be left. A name that fits none may have been changed by an upload.
"""

import functools
import os
import posixpath
import re
import sqlite3
import stat
import unicodedata
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from polytag.data_processing.images.formats import ENDINGS, OTHER_ENDINGS
from polytag.data_processing.readers.listing import ANNOTATION_ENDINGS, every_name_in, walk_files
from polytag.data_processing.readers.split_names import split_meant
from polytag.support import archives
from polytag.support.console import progress
from polytag.support.errors import UserError

_FROM_ELSEWHERE = re.compile(r"[/~]|[a-zA-Z][\w+.-]*:")  # An absolute path, a drive or a URL.
# What uploading adds to a name: Label Studio a prefix, Django a suffix, and Roboflow a hash.
_UPLOAD_PREFIX = re.compile(r"[0-9a-f]{8}(-|__)")
_UPLOAD_SUFFIX = re.compile(r"(_(jpe?g|png))?\.rf\.[0-9a-f]{32}$|_(?=.*\d)(?=.*[a-z])[a-z\d]{7}$")
_AS_UPLOADED = "\1"  # It starts the keys of files under the names that an upload would give them.
_WHOLE_NUMBER = re.compile(r"0*(\d+)(\.0)?", re.ASCII)
_NO_PICTURES = (".json", ".txt", ".cls", ".xml", ".xmp")
_MOST_COMPARED, _MOST_NAMED = 32, 5


class Found(NamedTuple):
    name: str  # Relative to the root. If there is no file, as it was listed.
    size: int = -1  # -1 if there is no file.
    listed: str = ""  # The name as listed, if the file has another and had to be searched.
    problem: str = ""  # Why none of several files was taken.


class _Spelling(NamedTuple):
    """A path without its accidents."""

    folders: tuple[str, ...]  # From the innermost outwards.
    stem: str
    ending: str
    zeros: int  # Those that the stem began with, if it is a number.


def _plain(text: str) -> str:
    text = urllib.parse.unquote(text).replace("+", " ").replace("\\", "/")
    return text.lower() if text.isascii() else unicodedata.normalize("NFC", text).casefold()


@functools.lru_cache(256)
def _folders(path: str) -> tuple[str, ...]:
    parts = reversed(archives.archive_stem(path).split("/"))
    return tuple(part for part in parts if part not in ("", ".", ".."))


def _spelling(path: str, endings: tuple[str, ...] = ENDINGS) -> _Spelling:
    folder, _, name = _plain(path).rpartition("/")
    stem, _, ending = name.rpartition(".") if name.endswith(endings) else (name, "", "")
    if number := _WHOLE_NUMBER.fullmatch(stem):
        return _Spelling(_folders(folder), number[1], ending, number.start(1))
    return _Spelling(_folders(folder), stem, ending, 0)


def _path_in(listed: str) -> str:
    """Without a URL's query, unless the path is there, as with Label Studio's local files."""
    if "?" not in listed or not _FROM_ELSEWHERE.match(listed):
        return listed
    path, _, query = listed.partition("?")
    values = (value for _, value in urllib.parse.parse_qsl(query))
    inner = next((value for value in values if value.lower().endswith(ENDINGS)), path)
    return path if path.lower().endswith(ENDINGS) else inner.replace("\\", "/")


def _as_uploaded(stem: str) -> str:
    """Servers turn a name's spaces into _, and drop its brackets and other signs."""
    return re.sub(r"[^\w.-]", "", stem.strip().replace(" ", "_"))


def _before_upload(wanted: _Spelling) -> list[str]:
    """Returns the stems that a file may have had, from the likeliest on."""
    is_upload, stems = "upload" in wanted.folders, [wanted.stem]
    prefix = _UPLOAD_PREFIX.match(wanted.stem)
    if prefix and (is_upload or not prefix[0][:8].isdecimal()):  # That may be a date.
        stems.append(wanted.stem[prefix.end() :])
    if is_upload or ".rf." in wanted.stem:
        stems.append(_UPLOAD_SUFFIX.sub("", stems[-1]))
    if ".rf." in wanted.stem:
        stems.append(stems[-1].strip("-").replace("-", "_"))
    spellings = ((_spelling(stem).stem, _AS_UPLOADED + _as_uploaded(stem)) for stem in stems)
    return list(dict.fromkeys(each for pair in spellings for each in pair))


def _key(*parts: str) -> bytes:
    return ("/".join(parts) + "/").encode(errors="surrogatepass")


def _shared(first: _Spelling, second: _Spelling) -> int:
    return len(os.path.commonprefix([first.folders, second.folders]))


def may_be_one_image(first: str, second: str, file: str) -> bool:
    """Whether two names that lead to `file` can both mean it. a/1.jpg and b/1.jpg cannot."""
    short, long = sorted((first, second), key=lambda name: len(_spelling(name).folders))
    one, other = (_spelling(_path_in(name), ENDINGS + OTHER_ENDINGS) for name in (short, long))
    if one.zeros != other.zeros or one.stem != other.stem:
        return False
    if len({one.ending, other.ending} - {""}) > 1:
        return False
    if _shared(one, other) < len(one.folders):
        return False
    is_longer_way = bool(_FROM_ELSEWHERE.match(long)) or other.folders == _spelling(file).folders
    return one.folders == other.folders or is_longer_way


class Locator:
    """Without `search`, a name may be spelt loosely, but its folder must be the right one.

    `ending` settles names that fit several files.
    """

    def __init__(self, root: Path, search: bool = True, ending: str = "") -> None:
        self.root, self._prefix = root, os.path.join(root, "")
        self._search, self._ending = search, "." + ending.lower().lstrip(".")
        self._endings: dict[str, tuple[str, ...]] = {}
        self._folder_names: set[str] = set()
        self._listing = functools.lru_cache(64)(self._list)

    def _status(self, name: str) -> os.stat_result | None:
        try:
            return archives.status(name if name.startswith("/") else self._prefix + name)
        except (OSError, ValueError):
            return None

    def _endings_in(self, folder: str) -> tuple[str, ...]:
        """What may follow a name there, which spares trying all endings. "" is for other files."""
        if folder not in self._endings:
            try:
                endings = (name[name.rfind(".") :] for name in every_name_in(self.root / folder))
                others = {ending for ending in set(endings) if ending.lower() not in _NO_PICTURES}
                known = {ending if ending.lower() in ENDINGS else "" for ending in others}
            except (OSError, ValueError):
                return ("",)
            self._endings[folder] = tuple(sorted(known))
        return self._endings[folder]

    def _file(self, name: str) -> Found | None:
        status = self._status(name)
        return Found(name, status.st_size) if status and not stat.S_ISDIR(status.st_mode) else None

    def _unique(self, names: list[str], listed: str, searched: bool = False) -> Found | None:
        """Links to one file are one candidate."""
        files: dict[tuple[int, int], Found] = {}
        for name in sorted(names):
            if (status := self._status(name)) and not stat.S_ISDIR(status.st_mode):
                found = Found(name, status.st_size, listed if searched else "")
                files.setdefault((status.st_dev, status.st_ino or len(files)), found)
        fitting = list(files.values())
        if len(fitting) > 1:
            fitting = [f for f in fitting if f.name.lower().endswith(self._ending)] or fitting
        if len(fitting) < 2:
            return fitting[0] if fitting else None
        shown = ", ".join(file.name for file in fitting[:_MOST_NAMED])
        more = " and more" if len(fitting) > _MOST_NAMED else ""
        one_stem = len({posixpath.splitext(file.name)[0] for file in fitting}) == 1
        remedy = "--image_ending chooses" if one_stem else "a narrower --images leaves one"
        return Found(listed, problem=f"the name fits several files: {shown}{more}; {remedy}")

    def _in_place(self, name: str) -> Found | None:
        if name.lower().endswith(ENDINGS):
            return self._file(name)
        endings = self._endings_in(name[: name.rfind("/") + 1])
        if len(endings) == 1:
            return self._file(name + endings[0])
        exact = self._file(name) if "" in endings else None
        return exact or self._unique([name + ending for ending in endings if ending], name)

    def _list(self, folder: str) -> dict[str, str | None]:
        """Loosely spelt names to real ones; None where two files would fit."""
        found: dict[str, str | None] = {}
        try:
            for name in (each.removesuffix("/") for each in every_name_in(self.root / folder)):
                found[_plain(name)] = None if _plain(name) in found else name
        except (OSError, ValueError):
            pass
        return found

    def _respelt(self, name: str) -> Found | None:
        path = ""
        for part in name.split("/"):
            exact = self._status(posixpath.join(path, part))
            if (real := part if exact else self._listing(path).get(_plain(part))) is None:
                return None
            path = posixpath.join(path, real)
        return self._in_place(path)

    @functools.cached_property
    def _index(self) -> sqlite3.Connection:
        """All files by stem and folders, under TMPDIR. It is made when a name is not in place."""

        def rows() -> Iterator[tuple[bytes, bytes]]:
            names = walk_files(self.root, browsing=True) if self.root.is_dir() else ()
            for name in progress(names, desc="searching the images", unit="file"):
                if not name.lower().endswith(ANNOTATION_ENDINGS):
                    folders, stem, *_ = _spelling(name)
                    self._folder_names.update(folders)
                    blob = name.encode(errors="surrogatepass")
                    yield _key(stem, *folders), blob
                    if not stem.isalnum() and (uploaded := _as_uploaded(stem)) != stem:
                        yield _key(_AS_UPLOADED + uploaded, *folders), blob

        index = sqlite3.connect("", check_same_thread=False)
        try:
            index.executescript("PRAGMA journal_mode = OFF; CREATE TABLE files (key, name);")
            index.executemany("INSERT INTO files VALUES (?, ?)", rows())
            index.execute("CREATE INDEX by_key ON files (key, name)")
        except sqlite3.OperationalError as error:
            raise UserError(f"cannot list the files of {self.root} ({error}); set TMPDIR") from None
        return index

    def _named_like(self, wanted: _Spelling) -> list[str]:
        """The files of this stem. Of very many, such as frames of videos, those in like folders."""
        query = f"SELECT name FROM files WHERE key >= ? AND key < ? LIMIT {_MOST_COMPARED + 1}"
        rows: list[tuple[bytes]] = []
        for depth in range(len(wanted.folders) + 1):
            start = _key(wanted.stem, *wanted.folders[:depth])
            closer = self._index.execute(query, (start, start[:-1] + b"0")).fetchall()
            rows = closer or rows
            if len(closer) <= _MOST_COMPARED:
                break
        return [name.decode(errors="surrogatepass") for (name,) in rows]

    def _contradicts(self, listed: str, wanted: _Spelling, file: _Spelling) -> bool:
        """A photo that is missing from cats/ is not its namesake in dogs/."""
        shared = _shared(wanted, file)
        if shared == len(wanted.folders) or wanted.folders[shared] in file.folders:
            return False
        if shared < len(file.folders):
            return wanted.folders[shared] in self._folder_names
        return not _FROM_ELSEWHERE.match(listed) and bool(self._status(posixpath.dirname(listed)))

    def _searched(self, listed: str, near: str, split: str) -> Found | None:
        path = _path_in(listed)
        wanted = _spelling(path)
        names = self._named_like(wanted)
        if not names and path.lower().endswith(OTHER_ENDINGS):
            names = self._named_like(_spelling(path, OTHER_ENDINGS))
        for stem in () if names else _before_upload(wanted):
            names = names or self._named_like(wanted._replace(stem=stem))
        ranks: dict[str, tuple[int, ...]] = {}
        for name in names:
            file = _spelling(name)
            splits = set(map(split_meant, file.folders)) - {""} if split else set()
            if self._contradicts(path, wanted, file) or (near and splits and split not in splits):
                continue
            shared = _shared(wanted, file)
            is_near = split in splits or bool(near and name.startswith(near + "/"))
            is_whole = shared == len(file.folders)
            ranks[name] = shared, is_near, file.ending == wanted.ending, is_whole
        best = max(ranks.values(), default=())
        return self._unique([name for name in ranks if ranks[name] == best], listed, searched=True)

    def similar(self, listed: str) -> str:
        """Returns a file whose name is this one's with or without a suffix, or else ""."""
        stem = _spelling(_path_in(listed)).stem
        query = "SELECT name FROM files WHERE key >= ? AND key < ? LIMIT 1"
        starts = [f"{stem}{mark}".encode(errors="surrogatepass") for mark in "_-. "]
        starts += [_key(stem[: cut.start()]) for cut in re.finditer(r"[_. -]", stem[:200])][::-1]
        rows = (self._index.execute(query, (s, s + b"\xff")).fetchone() for s in starts)
        return next((row[0].decode(errors="surrogatepass") for row in rows if row), "")

    def is_in_place(self, listed: str) -> bool:
        """Whether a file has this name, which takes no search."""
        return bool(listed and self._in_place(listed.replace("\\", "/")))

    def find(self, listed: str, near: str = "", split: str = "") -> Found:
        """`near` is the annotation's own folder below the root, and `split` the image's split.

        Both choose among namesakes. Together they rule out the folders of other splits.
        """
        name = posixpath.normpath(listed.replace("\\", "/"))
        found = self._in_place(posixpath.normpath(posixpath.join(near, name))) if near else None
        found = (
            found or self._in_place(name) or (self._in_place(listed) if listed != name else None)
        )
        if not found and (name.startswith("../") or not self._search):
            found = self._respelt(name)
        if not found and self._search:
            found = self._searched(listed.replace("\\", "/"), near, split)
        return found or Found(posixpath.join(near, name))
