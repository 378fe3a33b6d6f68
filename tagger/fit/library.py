"""Which photo each file of `--images` is, as files are renamed, moved, retouched and deleted.

A file is read only if its size or its times have changed, and decoded only if its bytes are new.
"""

import contextlib
import functools
import os
import posixpath
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import xxhash

from polytag.data_processing.images.files import read_file
from polytag.data_processing.images.formats import ENDINGS, BadImage
from polytag.data_processing.images.pixel_range import Doubt, warn_of_doubts
from polytag.data_processing.images.small_copy import (
    CopySettings,
    SmallCopy,
    content_hash,
    small_copy,
)
from polytag.data_processing.readers.listing import walk_files
from polytag.data_processing.readers.locator import Found, Locator
from polytag.support import archives
from polytag.support.console import progress
from polytag.support.errors import working_on
from polytag.support.parallel import parallel_map
from polytag.tagger.model.label_store import LabelStore
from polytag.tagger.model.small_copies import Packs

_PACK_BYTES, _PACK_IMAGES = 32 << 20, 2048  # A killed run loses no more.
Stamp = tuple[int, int, int]  # A file's size, and the times of its content and of its entry.
Wanted = tuple[str, bytes | None]  # A name, with the image if that is no file.


class _File(NamedTuple):
    name: str
    stamp: Stamp | None  # None for an image that is no file.
    digest: str
    content: str = ""


def _decode(settings: CopySettings, job: tuple[_File, bytes]) -> tuple[_File, SmallCopy | str]:
    try:
        with working_on(job[0].name):
            return job[0], small_copy(job[1], settings)
    except BadImage as error:
        return job[0], str(error)


class Library:
    """`key` is what the store calls the folder `root`."""

    def __init__(
        self, store: LabelStore, root: Path, key: str, settings: CopySettings, workers: int
    ) -> None:
        self._store, self._packs, self.root, self._key = store, Packs(store), root, key
        self.settings, self._workers = settings, workers
        self.problems: dict[str, str] = {}  # Why files cannot be used, by name.
        self._waiting: list[_File] = []
        self._copies: dict[str, SmallCopy] = {}
        # Of this run: photos that a name has gained, and new contents that took a photo's place.
        self._arrived, self._retouched = set[str](), dict[str, str]()
        self._has_searched = False
        query = "SELECT MAX(changed) FROM files WHERE library = ?"
        self._last_seen = store.value(query, key) or 0  # No later than the last run.
        self._spellings: dict[str, str] = {}  # The files that listed names have come to mean.

    def stamp(self, name: str) -> Stamp | None:
        try:
            status = archives.status(os.path.join(self.root, name))
        except (OSError, ValueError):
            return None
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def _picture(self, digest: str) -> str:
        return f"{digest}-{xxhash.xxh32_hexdigest(ascii(tuple(self.settings)).encode())}"

    def _file(self, name: str) -> _File | None:
        """Returns the file as it was last seen. Its stamp is None once it was found gone."""
        query = "SELECT size, modified, changed, digest, content FROM files"
        row = self._store.query(f"{query} WHERE library = ? AND name = ?", self._key, name)
        size, modified, changed, *hashes = row.fetchone() or [None] * 3
        stamp = None if size is None else (size, modified, changed)
        return _File(name, stamp, *hashes) if hashes else None

    def _current(self, name: str) -> _File | None:
        file = self._file(name)
        return file if file and file.stamp and file.stamp == self.stamp(name) else None

    def _photo(self, content: str) -> str:
        return self._store.value("SELECT photo FROM photos WHERE content = ?", content) or ""

    def last_photo(self, name: str) -> str:
        return self._photo(file.content) if (file := self._file(name)) else ""

    def look_up(self, name: str, data: bytes | None = None) -> tuple[str, str]:
        """Returns the photo and its small copy, which is "" unless `read` has made one."""
        if data is not None:
            stored = self._packs.find(self._picture(xxhash.xxh3_128_hexdigest(data)))
            return (self._photo(stored.content), stored.picture) if stored else ("", "")
        stored = self._packs.find(self._picture(f.digest)) if (f := self._current(name)) else None
        return self.last_photo(name), stored.picture if stored else ""

    def _register(self, file: _File) -> None:
        """New content under a known name is a retouched photo, unless that photo has moved."""
        before = self._file(file.name) if file.stamp else None
        earlier = self._photo(before.content) if before and before.stamp else ""
        if not (photo := self._photo(file.content)):
            self._store.insert("photos", file.content, earlier or file.content)
            if earlier:
                self._retouched[file.content] = earlier
        elif photo != earlier and file.content not in self._retouched:
            self._arrived.add(photo)
        if file.stamp:
            self._store.insert("files", self._key, file.name, *file.stamp, *file[2:])

    def _flush(self) -> None:
        if not self._waiting:
            return
        with self._store.transaction():
            if self._copies:
                self._packs.add(self._copies)
            for file in self._waiting:
                self._register(file)
            for content in [c for c, photo in self._retouched.items() if photo in self._arrived]:
                self._store.insert("photos", content, content)
                del self._retouched[content]
        self._waiting, self._copies = [], {}

    def _undecoded(
        self, wanted: Iterable[Wanted], may_skip: Callable[[], bool]
    ) -> Iterator[tuple[_File, bytes]]:
        for name, data in wanted:
            photo, picture = self.look_up(name, data)
            if picture or name in self.problems or (not photo and may_skip()):
                continue
            stamp = self.stamp(name) if data is None else None
            try:
                data = read_file(os.path.join(self.root, name)) if data is None else data
            except BadImage as error:
                self.problems[name] = str(error)
                continue
            file = _File(name, stamp, xxhash.xxh3_128_hexdigest(data))
            if stored := self._packs.find(self._picture(file.digest)):
                self._waiting.append(file._replace(content=stored.content))
            else:
                yield file, data

    def _earlier_content(self, digest: str) -> str:
        """Other settings may give a file other pixels, and it is still the same photo."""
        query = "SELECT content FROM pictures WHERE picture > ? AND picture < ?"
        return self._store.value(query, f"{digest}-", f"{digest}.") or ""

    def read(self, wanted: Iterable[Wanted], may_skip: Callable[[], bool] = lambda: False) -> None:
        """Makes the small copies that are lacking. `may_skip` is asked before each new photo."""
        decode, doubts, size = functools.partial(_decode, self.settings), list[Doubt](), 0
        jobs = self._undecoded(wanted, may_skip)
        try:
            for file, copy in parallel_map(decode, jobs, self._workers, processes=True):
                if isinstance(copy, str):
                    self.problems[file.name] = copy
                    continue
                content = self._earlier_content(file.digest) or copy.content
                self._copies[self._picture(file.digest)] = copy._replace(content=content)
                self._waiting.append(file._replace(content=content))
                doubts += [(file.name, 1, *copy.doubt)] if copy.doubt else []
                if (size := size + len(copy.data)) > _PACK_BYTES or self._waiting[_PACK_IMAGES:]:
                    self._flush()
                    size = 0
        except KeyboardInterrupt:
            self._flush()
            raise
        self._flush()
        warn_of_doubts(doubts, self.settings.pixel_range)

    def mark_gone(self, names: Iterable[str]) -> None:
        """A file that later gets one of these names is then no retouched version of the photo."""
        query = "UPDATE files SET size = NULL WHERE library = ? AND name = ?"
        if gone := [name for name in names if not self.stamp(name)]:
            with self._store.transaction():
                for name in gone:
                    self._store.query(query, self._key, name)

    def _suspects(self) -> Iterator[tuple[str, Stamp]]:
        """Yields the files that may be a known photo under a new name.

        Moving a folder keeps its files' names and sizes, and all else sets their times.
        """
        query = "SELECT name, size FROM files WHERE library = ?"
        rows = self._store.query(query, self._key).fetchall()
        lost = [row for row in rows if not self._current(row[0])]
        sizes, names = {row[1] for row in lost}, {posixpath.basename(row[0]) for row in lost}
        for name in progress(walk_files(self.root, ENDINGS, browsing=True), desc="searching"):
            if (stamp := self.stamp(name)) and not self._current(name):
                is_like = stamp[0] in sizes or posixpath.basename(name) in names
                if is_like or max(stamp[1:]) >= self._last_seen:
                    yield name, stamp

    def _search(self) -> None:
        def identified(suspect: tuple[str, Stamp]) -> _File | None:
            with contextlib.suppress(BadImage):
                data = read_file(os.path.join(self.root, suspect[0]))
                digest = xxhash.xxh3_128_hexdigest(data)
                return _File(
                    *suspect, digest, known.get(digest) or content_hash(data, self.settings)
                )
            return None

        known = dict(self._store.query("SELECT digest, content FROM files"))
        self._waiting += filter(None, parallel_map(identified, self._suspects(), self._workers))
        self._flush()

    def place_of(self, photo: str, name: str) -> str:
        """Returns the name of a file with this photo, `name` if possible, or else ""."""
        if self._current(name) and self.last_photo(name) == photo:
            return name
        query = """SELECT name FROM photos JOIN files USING (content)
            WHERE photo = ? AND library = ? ORDER BY name"""
        names = [row[0] for row in self._store.query(query, photo, self._key)]
        if (found := next(filter(self._current, names), "")) or self._has_searched:
            return found
        self._has_searched = True
        self._search()
        return self.place_of(photo, name)

    def followed(self, listed: str, found: Found) -> Found:
        """Takes what a name in an annotation leads to, and corrects it if its photo has moved."""
        if found.size >= 0 and not found.listed and found.name == listed:
            return found
        query = "SELECT name FROM spellings WHERE library = ? AND listed = ?"
        last = self._store.value(query, self._key, listed) or listed
        is_unsure = found.size < 0 or (found.listed and found.name != last)
        if is_unsure and (photo := self.last_photo(last)):
            name = last if self.stamp(last) else self.place_of(photo, last)
            found = Found(name, stamp[0]) if name and (stamp := self.stamp(name)) else found
        if found.size >= 0 and found.name != last:
            self._spellings[listed] = found.name
        return found

    def save_spellings(self) -> None:
        with self._store.transaction() if self._spellings else contextlib.nullcontext():
            for listed, name in self._spellings.items():
                self._store.insert("spellings", self._key, listed, name)
        self._spellings = {}


class FollowingLocator(Locator):
    """Finds a photo that an annotation still lists under its former name."""

    def __init__(self, library: Library, ending: str) -> None:
        super().__init__(library.root, ending=ending)
        self._library = library

    def find(self, listed: str, near: str = "", split: str = "") -> Found:
        found = super().find(listed, near, split)
        return self._library.followed(posixpath.join(near, listed), found)
