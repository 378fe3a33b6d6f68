"""Class folders: each sub-folder's name labels all files below it."""

import functools
import os
import stat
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
from polytag.data_processing.readers.columns.separators import (
    NONE,
    split_text,
    stated_separator,
    warn_of_joined_tags,
)
from polytag.data_processing.readers.listing import (
    file_names,
    files_in,
    is_clutter,
    subfolders,
    walk_files,
)
from polytag.data_processing.readers.packed_pictures import are_shards, is_archive, packed_files
from polytag.data_processing.readers.photo_files import COMPANION_ENDINGS, is_raw_name, photos_among
from polytag.support.archives import archive_stem, kind_of
from polytag.support.console import log
from polytag.support.errors import UserError


def holds_class_folders(folder: Path) -> bool:
    """Or nothing else to read, which FolderReader then says."""
    if split_folders(folder):
        return False
    inside = subfolders(folder)
    if packed_files(folder, (".parquet",)) and not any(map(is_archive, inside)):
        return False
    hold_no_class = all(map(holds_only_pictures, inside)) or are_shards(inside)
    return not (hold_no_class and any(annotation_files(folder)))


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
        return any(kind_of(stem + ending) == stat.S_IFREG for ending in endings)

    def _twins(self, folder: str) -> set[str]:
        """Returns the RAW files there that have a JPEG of the same photo."""
        photos = photos_among(file_names(self.path / folder))
        return {name for files in photos for name in files.pictures[1:]}

    def _class_folders(self) -> dict[str, str]:
        """Returns each one's name by its path. Shards have theirs within them."""
        inside = subfolders(self.path)
        if not are_shards(inside) or (self.options.format and not any(map(subfolders, inside))):
            return {f.name: archive_stem(f.name) if is_archive(f) else f.name for f in inside}
        if bare := [shard for shard in inside if files_in(shard, ENDINGS)]:
            raise UserError(
                f"{bare[0]} has pictures without labels; give the annotations as --labels, or "
                "--format=folders if each archive is a class"
            )
        return {f"{shard.name}/{f.name}": f.name for shard in inside for f in subfolders(shard)}

    def entries(self) -> Iterator[Entry]:
        separator = stated_separator(self.options.tag_separator) or NONE
        if not (folders := self._class_folders()):
            raise UserError(
                f"{self.path} has no class folders or keywords; give the annotations as --labels"
            )
        tags = {path: split_text(name, separator) for path, name in folders.items()}
        self._warn_of_loose_files()
        only = self.path / next(iter(tags))
        if len(tags) == 1 and self.path == self.options.images and len(subfolders(only)) > 1:
            log.warning(
                "%s is taken as the only class. If the folders in it are the classes or the "
                "splits, give --images=%s",
                *(only.name, only),
            )
        if not self.options.tag_separator:
            warn_of_joined_tags(self.path, set(folders.values()))
        sidecars = companions = 0
        twins = functools.lru_cache(16)(self._twins)
        for name in walk_files(self.path):
            *above, own = name.split("/")
            starts = ("/".join(above[:depth]) for depth in (1, 2))
            if not (folder := next(filter(tags.__contains__, starts), "")):
                continue
            is_twin = is_raw_name(own) and own in twins("/".join(above))
            if is_twin or own.lower().endswith(COMPANION_ENDINGS):
                companions += 1
            elif own.lower().endswith(ENDINGS_READ) and self._is_sidecar(name):
                sidecars += 1
            else:
                yield Entry(name, [(tag, 1.0) for tag in tags[folder]], str(self.path / folder))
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
