"""Class folders: each sub-folder's name labels all files below it."""

import os
from collections.abc import Iterator
from pathlib import Path

from polytag.data_processing.images.formats import ENDINGS
from polytag.data_processing.readers.annotation_folders import (
    ENDINGS_READ,
    TABLE_ENDINGS,
    annotation_files,
    holds_only_pictures,
    is_annotation,
    split_folders,
)
from polytag.data_processing.readers.base import Entry, Reader
from polytag.data_processing.readers.class_lists import Tag
from polytag.data_processing.readers.columns.separators import (
    NONE,
    split_text,
    stated_separator,
    warn_of_joined_tags,
)
from polytag.data_processing.readers.listing import is_clutter, subfolders, walk_folders
from polytag.data_processing.readers.photo_files import COMPANION_ENDINGS, photos_among
from polytag.support.console import log
from polytag.support.errors import UserError


def holds_class_folders(folder: Path) -> bool:
    """Or nothing else to read, which FolderReader then says."""
    if split_folders(folder):
        return False
    return not (all(map(holds_only_pictures, subfolders(folder))) and any(annotation_files(folder)))


class FolderReader(Reader):
    merges_copies = True

    def _warn_of_loose_files(self) -> None:
        inside = (path for path in self.path.iterdir() if not is_clutter(path.name))
        loose = sorted(path.name for path in inside if not path.is_dir())
        tables = [name for name in loose if name.lower().endswith(TABLE_ENDINGS)]
        if tables := list(filter(is_annotation, tables)):
            log.warning(
                "the folders' names are taken as the labels, and %s is not read; --labels=%s would",
                *(tables[0], self.path / tables[0]),
            )
        if loose := [name for name in loose if name not in tables]:
            log.warning(
                "%d files, such as %s, are in no class folder and are left out",
                *(len(loose), loose[0]),
            )

    def _is_sidecar(self, name: str) -> bool:
        stem = os.path.join(self.path, os.path.splitext(name)[0])
        endings = ("", *ENDINGS, *map(str.upper, ENDINGS))
        return name.lower().endswith(ENDINGS_READ) and any(
            os.path.isfile(stem + e) for e in endings
        )

    def entries(self) -> Iterator[Entry]:
        separator = stated_separator(self.options.tag_separator) or NONE
        tags = {each.name: split_text(each.name, separator) for each in subfolders(self.path)}
        if not tags:
            raise UserError(f"{self.path} has no class folders; give the annotations as --labels")
        self._warn_of_loose_files()
        only = self.path / next(iter(tags))
        if len(tags) == 1 and self.path == self.options.images and len(subfolders(only)) > 1:
            log.warning(
                "%s is taken as the only class. If the folders in it are the classes or the "
                "splits, give --images=%s",
                *(only.name, only),
            )
        if not self.options.tag_separator:
            warn_of_joined_tags(self.path, tags)
        sidecars = companions = 0
        for prefix, names in walk_folders(self.path):
            if not (folder := prefix.partition("/")[0]):
                continue
            second = {name for files in photos_among(names) for name in files.pictures[1:]}
            for name in names:
                if name in second or name.lower().endswith(COMPANION_ENDINGS):
                    companions += 1
                elif name.lower().endswith(ENDINGS_READ) and self._is_sidecar(prefix + name):
                    sidecars += 1
                else:
                    labels: list[tuple[Tag, float]] = [(tag, 1.0) for tag in tags[folder]]
                    yield Entry(prefix + name, labels, str(self.path / folder))
        if companions:
            self.notes.append(
                f"passed over: {companions:,} videos, sidecars and RAW files beside their JPEGs"
            )
        if sidecars:
            log.warning(
                "the folders' names are taken as the labels, and %d files beside the pictures are "
                "not read; --labels=%s would",
                *(sidecars, self.path),
            )
