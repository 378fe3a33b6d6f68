"""Tells a photo library from class folders, when there is nothing but `--images` to go by."""

import itertools
import re
from pathlib import Path
from typing import TypeVar

from polytag.data_processing.keywords.photo_keywords import PhotoKeywords
from polytag.data_processing.readers import open_reader
from polytag.data_processing.readers.annotation_folders import labels_folder, split_folders
from polytag.data_processing.readers.folders import holds_class_folders
from polytag.data_processing.readers.keywords import read_keywords
from polytag.data_processing.readers.listing import file_names, files_in, subfolders
from polytag.data_processing.readers.photo_files import PhotoFiles, library_photos, photos_among
from polytag.data_processing.readers.read_options import ReadOptions
from polytag.support.archives import ArchivePath
from polytag.support.console import log, quietly
from polytag.support.errors import UserError, quoted

Item = TypeVar("Item")
# A year, a name that starts with a month or a day, or a camera's own folder.
_DATED = re.compile(r"(19|20)\d\d([-_. ]?[01]\d([-_. ]?[0-3]\d)?(\D.*)?)?|DCIM|\d{3}[A-Z_]{5}")
_SAMPLE, _MOST_FOLDERS, _MOST_LISTED = 300, 100, 2000
_DELIBERATE = 0.2  # A smaller share may be pictures from the web that came with keywords.


def _spread(items: list[Item], count: int) -> list[Item]:
    return items[:: -(-len(items) // count) or 1]


def _sample(folders: list[Path]) -> list[tuple[Path, PhotoFiles]]:
    """Returns some photos of many folders, each with its folder."""
    chosen, found = _spread(folders, _MOST_FOLDERS), []
    for folder in chosen:
        photos = list(itertools.islice(library_photos(folder), _MOST_LISTED))
        found += [(folder, files) for files in _spread(photos, _SAMPLE // len(chosen))]
    return found


def _has_keywords(root: Path) -> bool:
    return any(photo.keywords for photo in read_keywords(root, library_photos(root)))


def _is_described(root: Path, options: ReadOptions) -> bool:
    """Says whether the files among the pictures are their annotations, and not mere notes."""
    try:
        with quietly():
            first = itertools.islice(open_reader(root, options, of_pictures=True)[1].entries(), 20)
            return any(e.data or options.locator.find(e.name, e.near).size >= 0 for e in first)
    except UserError:
        return any(files_in(root, (".csv", ".tsv", ".xlsx", ".jsonl", ".parquet")))


def _is_mostly_loose(root: Path, folders: list[Path]) -> bool:
    loose = sum(1 for _ in photos_among(file_names(root)))
    inside = itertools.chain.from_iterable(map(library_photos, folders))
    return loose > sum(1 for _ in itertools.islice(inside, loose))


def is_a_library(root: Path, options: ReadOptions) -> bool:
    """Raises UserError if the labels may as well be the folders' names as the keywords."""
    if labels_folder(root) or split_folders(root):
        return False
    if not holds_class_folders(root):
        if isinstance(root, ArchivePath):
            return False  # Nobody packs stray notes with their photos, so they are annotations.
        first = _spread(list(itertools.islice(library_photos(root), _MOST_LISTED)), _MOST_FOLDERS)
        has_keywords = any(PhotoKeywords(root, files).keywords for files in first)
        return has_keywords and not _is_described(root, options)
    if len(folders := subfolders(root)) < 2 or _is_mostly_loose(root, folders):
        return _has_keywords(root)
    sample = _sample(folders)
    photos = [PhotoKeywords(folder, files) for folder, files in sample]
    count = sum(bool(photo.keywords) for photo in photos)
    in_sidecars = any(each.keywords for photo in photos for each in photo.sidecars.values())
    is_deliberate = count and (in_sidecars or count >= _DELIBERATE * len(sample))
    dated = [(folder, files) for folder, files in sample if _DATED.fullmatch(folder.name)]
    is_dated = 2 * len(dated) > len(sample)
    is_nested = 2 * sum("/" in files.pictures[0] for _, files in dated) > len(sample)
    if is_dated and (is_deliberate or (is_nested and (count or _has_keywords(root)))):
        return True
    if is_nested:
        raise UserError(
            f"{root} is sorted by date, and no photo in it has a keyword. Have your photo manager "
            f"save them to the files, or give --format=folders if {quoted(dated[0][0].name)} is a "
            "class"
        )
    found = f"{count:,} of {len(sample):,} photos that were looked at have keywords"
    if is_deliberate or (is_dated and count):
        raise UserError(
            f"{root} has folders such as {quoted(folders[0].name)}, and {found}. --format=xmp "
            "learns the keywords, and --format=folders takes the folders as classes"
        )
    if count:
        log.warning(
            "the folders' names are taken as the labels, though %s. --format=xmp learns those, and "
            "--format=folders keeps it so",
            found,
        )
    return False
