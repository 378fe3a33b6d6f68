"""All keywords of a photo, from each of its files, and the guesses that polytag adds to them."""

import collections
import functools
from collections.abc import Sequence
from pathlib import Path

from polytag.data_processing.keywords.embedded import embedded_keywords
from polytag.data_processing.keywords.fields import folded, names_in
from polytag.data_processing.keywords.sidecar import Sidecar
from polytag.data_processing.keywords.xmp import BadXmp
from polytag.data_processing.readers.class_lists import TagPath
from polytag.data_processing.readers.listing import file_names
from polytag.data_processing.readers.photo_files import PhotoFiles, library_photos, photos_among
from polytag.support.console import log, progress


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


class PhotoKeywords:
    """`keywords` are the user's, and `deleted` the guesses that they have removed."""

    def __init__(self, root: Path, files: PhotoFiles) -> None:
        self.problems: dict[str, str] = {}  # Why files could not be read, by name.
        self.sidecars: dict[str, Sidecar] = {}
        keywords: list[TagPath] = []
        for name in (*files.pictures, *files.sidecars):
            try:
                if name in files.sidecars:
                    self.sidecars[name] = Sidecar(root / name)
                else:
                    keywords += embedded_keywords(root / name)
            except (BadXmp, OSError) as error:
                self.problems[name] = _cause(error)
        keywords += [path for each in self.sidecars.values() for path in each.keywords]
        in_paths = names_in(path for path in keywords if path[1:])
        self.keywords = [
            p for p in dict.fromkeys(keywords) if p[1:] or p[0].casefold() not in in_paths
        ]
        deleted = (path for each in self.sidecars.values() for path in each.deleted)
        self.deleted = list(dict.fromkeys(deleted))

    def has(self, tag: TagPath) -> bool:
        """Says whether the user has given this tag or one below it, or its name alone."""
        tag, own = folded(tag), list(map(folded, self.keywords))
        is_named = tag[-1:] in own or (not tag[1:] and tag[0] in names_in(own))
        return is_named or any(path[: len(tag)] == tag for path in own)

    def new(self, tags: Sequence[TagPath]) -> list[TagPath]:
        """Returns those that are worth writing. A tag's path already says what lies above it."""
        deleted, above = (
            set(map(folded, self.deleted)),
            {t[:n] for t in tags for n in range(len(t))},
        )
        return [
            tag
            for tag in dict.fromkeys(tags)
            if not (tag in above or self.has(tag))
            and deleted.isdisjoint(folded(tag[:end]) for end in range(1, len(tag) + 1))
        ]


def _photos_in(folder: Path) -> dict[str, PhotoFiles]:
    return {name: files for files in photos_among(file_names(folder)) for name in files.pictures}


class GuessWriter:
    """Writes guesses into the sidecars of a library's photos, and counts what it did."""

    def __init__(self) -> None:
        self.counts = collections.Counter[str]()
        self._photos_in = functools.lru_cache(16)(_photos_in)

    def _leave_alone(self, path: Path, cause: str) -> None:
        self.counts["left alone"] += 1
        log.warning("%s is left alone: %s", path, cause)

    def write_beside(self, picture: Path, tags: Sequence[TagPath]) -> None:
        if picture.exists() and (files := self._photos_in(picture.parent).get(picture.name)):
            self.write(picture.parent, files, tags)
        else:
            self._leave_alone(picture, "it is gone, or lacks a photo's ending")

    def write(self, root: Path, files: PhotoFiles, tags: Sequence[TagPath]) -> None:
        """Replaces the photo's guesses. A sidecar that cannot be read may hold deleted ones."""
        photo = PhotoKeywords(root, files if tags else files._replace(pictures=[]))
        broken = [name for name in files.sidecars if name in photo.problems]
        for name in broken:
            self._leave_alone(root / name, photo.problems[name])
        if broken and tags:
            return
        guesses, is_written = photo.new(tags), False
        earlier = {path for each in photo.sidecars.values() for path in each.guessed}
        shared = [name for name in files.sidecars if name not in files.to_write and not tags]
        for name in (name for name in files.to_write + shared if name not in broken):
            try:
                sidecar = photo.sidecars.get(name) or Sidecar(root / name)
                self.counts["changed"] += sidecar.update(guesses, photo.deleted, photo.keywords)
                is_written = True
            except (BadXmp, OSError) as error:
                self._leave_alone(root / name, _cause(error))
        if is_written:
            self.counts.update(guesses=len(guesses), photos=bool(guesses), written=1)
            self.counts["removed"] += len(earlier.difference(guesses, photo.deleted))


def remove_guesses(root: Path) -> collections.Counter[str]:
    """Takes all guesses below `root` back. The sidecars go on remembering the deleted ones."""
    writer = GuessWriter()
    for files in progress(library_photos(root), desc="sidecars", unit="photo"):
        if files.sidecars:
            writer.write(root, files, ())
    return writer.counts
