"""What the formats with a file for each picture share."""

import posixpath
from collections.abc import Iterator
from pathlib import Path

from polytag.data_processing.images.formats import ENDINGS
from polytag.data_processing.readers.annotation_folders import annotation_files, near_of
from polytag.data_processing.readers.listing import file_names
from polytag.data_processing.readers.read_options import ReadOptions
from polytag.support.console import log


class PerImageFiles:
    """The annotation files at a path. Each is named like its picture, or says its name."""

    def __init__(self, path: Path, endings: tuple[str, ...], options: ReadOptions) -> None:
        self._folder, self._options = path if path.is_dir() else path.parent, options
        self._names = list(annotation_files(path, endings)) if path.is_dir() else [path.name]
        self._is_whole, self._warned = path.is_dir(), False
        self.near = near_of(self._folder, options.images)

    def __iter__(self) -> Iterator[tuple[Path, str]]:
        """Each file, and its name without the ending."""
        return self.starting_at(0)

    def starting_at(self, place: int) -> Iterator[tuple[Path, str]]:
        return ((self._folder / name, posixpath.splitext(name)[0]) for name in self._names[place:])

    def choose(self, stem: str, stated: str) -> str:
        """Pictures get renamed after labelling, and then only the file's own name is right."""
        own, told = (posixpath.basename(name.replace("\\", "/")) for name in (stem, stated))
        if self._options.image_column == "stem" or not stated:
            return stem
        find = self._options.locator.find
        if own in (told, posixpath.splitext(told)[0]):
            beside = posixpath.join(posixpath.dirname(stem), told)
            is_beside = beside != stated and (found := find(beside, self.near)).size >= 0
            return beside if is_beside and not found.listed else stated
        if self._options.image_column or (by_stem := find(stem, self.near)).size < 0:
            return stated
        if (by_name := find(stated, self.near)).size < 0:
            return stem
        if by_name.name != by_stem.name and not self._warned:
            self._warned = True
            log.warning(
                "%s: the file %s names the picture %s, which is taken, but %s is there too. "
                "--image_column=stem goes by the files' own names, and =filename keeps it so",
                *(self._folder, stem, by_name.name, by_stem.name),
            )
        return stated

    def pictures_without(self) -> list[str]:
        """Those that lie among the annotated pictures, and have no file. Relative to `near`."""
        stems = {posixpath.splitext(name)[0].casefold() for name in self._names}
        found = []
        for folder in sorted({posixpath.dirname(name) for name in self._names if self._is_whole}):
            pictures = self._options.images / self.near / folder
            for own in file_names(pictures, ENDINGS) if pictures.is_dir() else ():
                name = posixpath.join(folder, own)
                if not {name.casefold(), posixpath.splitext(name)[0].casefold()} & stems:
                    found.append(name)
        return found

    def without_tags(self, usually: bool) -> list[str]:
        """The pictures without a file, if that means no tags. It warns where it has to guess."""
        found, stated = self.pictures_without(), self._options.cell_values
        if (
            found
            and "missing" not in stated.labels
            and (not usually or len(found) > len(self._names))
        ):
            fate = "are taken as without tags" if usually else "are left out"
            log.warning(
                "%d pictures, such as %s, have no file in %s and %s. --cell_values=missing=no "
                "takes them as without tags, and missing=unknown leaves them out",
                *(len(found), found[0], self._folder, fate),
            )
        return found if stated.missing_means_none(usually) else []
