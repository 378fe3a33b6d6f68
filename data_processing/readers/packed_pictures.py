"""Decides whether the pictures lie in archives, and whether several archives are one data set."""

import re
from collections.abc import Sequence
from pathlib import Path

from polytag.data_processing.images.formats import ENDINGS
from polytag.data_processing.images.raw_files import RAW_ENDINGS
from polytag.data_processing.readers.annotation_folders import ENDINGS_READ, is_annotation
from polytag.data_processing.readers.listing import file_names, subfolders, walk_files
from polytag.support.archives import ARCHIVE_ENDINGS, ArchivePath, into_archives, list_archives


def packed_files(folder: Path, endings: tuple[str, ...]) -> list[str]:
    """Returns these files, unless there are loose pictures too. They are then only backups."""
    found = []
    for name in walk_files(folder, (*ENDINGS, *RAW_ENDINGS, *endings), browsing=True):
        if not name.lower().endswith(endings):
            return []
        found.append(name)
    return sorted(found)


def pictures_root(path: Path, unwraps: bool = False) -> Path:
    """Returns an `ArchivePath` if the pictures lie in archives, and else `path` itself.

    `unwraps` goes on into an archive's folder for as long as there is nothing beside it.
    """
    is_folder = path.is_dir() and not isinstance(path, ArchivePath)
    if is_folder and (names := packed_files(path, ARCHIVE_ENDINGS)):
        list_archives([path / name for name in names])
        path = ArchivePath(path)
    path = into_archives(path)
    while unwraps and isinstance(path, ArchivePath) and path.is_dir():
        loose = file_names(path, (*ENDINGS, *ENDINGS_READ))
        if len(inside := subfolders(path)) != 1 or any(map(is_annotation, loose)):
            break
        path = inside[0]
    return path


def is_archive(folder: Path) -> bool:
    return isinstance(folder, ArchivePath) and folder.name.lower().endswith(ARCHIVE_ENDINGS)


def are_shards(folders: Sequence[Path]) -> bool:
    """Says whether these are archives that differ only in a running number."""
    parts = [re.split(r"(\d{1,18})", each.name) for each in folders if is_archive(each)]
    if len(parts) < max(len(folders), 1) or len({tuple(each[::2]) for each in parts}) > 1:
        return False
    numbers = zip(*(map(int, each[1::2]) for each in parts), strict=True)
    return all(max(same) - min(same) < 2 * len(parts) for same in numbers)
