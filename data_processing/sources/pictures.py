"""The pictures that `--images` names: files, folders, lists or records."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from polytag.data_processing.images.formats import ENDINGS
from polytag.data_processing.readers.columns.roles import stated_roles
from polytag.data_processing.readers.headers import NAME_HEADERS, looks_like_image
from polytag.data_processing.readers.listing import ANNOTATION_ENDINGS, is_clutter, walk_files
from polytag.data_processing.readers.locator import Locator
from polytag.data_processing.readers.packed_pictures import packed_files, pictures_root
from polytag.data_processing.readers.photo_files import library_photos
from polytag.data_processing.readers.read_options import ReadOptions
from polytag.data_processing.readers.tables.delimited import split_entry, text_table
from polytag.data_processing.readers.tables.parquet import ParquetTable
from polytag.data_processing.readers.tables.table import Table, cell_at
from polytag.data_processing.readers.text import TextFile, header_key, number
from polytag.data_processing.records.split import (
    Split,
    holds_records,
    index_files,
    is_shard,
    open_split,
)
from polytag.data_processing.sources.bucket_copies import local_copy
from polytag.data_processing.sources.picture import Box, Picture
from polytag.support.archives import ArchivePath, into_archives
from polytag.support.buckets import BucketPath, Location, locate, requests_at_a_time
from polytag.support.console import progress
from polytag.support.errors import UsageError, UserError, quoted
from polytag.support.ownership import beginning
from polytag.support.parallel import in_batches, parallel_map

_CORNERS = (
    ("x0", "xmin", "left"),
    ("y0", "ymin", "top"),
    ("x1", "xmax", "right"),
    ("y1", "ymax", "bottom"),
)
_LISTS = (".txt", ".csv", ".tsv", ".lst", ".list")


@dataclass
class Pictures:
    """Entries are cheap to list, so that a task can pass over those of the others."""

    entries: Callable[[], Iterable[Any]]
    total: int
    look_up: Callable[[list[Any]], Iterable[Picture]] = iter
    digest: Callable[[], str] | None = None  # Of all pictures, where that is known.
    readers: int = 1  # Pictures to read at a time.

    def in_parts(self, size: int) -> Iterator[list[Any]]:
        return in_batches(self.entries(), size)

    def __iter__(self) -> Iterator[Picture]:
        return (picture for part in self.in_parts(1024) for picture in self.look_up(part))

    def stamp(self, part: list[Any]) -> object:
        if self.digest:
            return self.digest(), part
        return list(parallel_map(Picture.stamp, self.look_up(part), self.readers))


def _is_list(path: Location) -> bool:
    if path.suffix.lower() in (*_LISTS, *ENDINGS):
        return path.suffix.lower() in _LISTS
    start = beginning(path, 512)
    return bool(start) and all(byte >= 32 or byte in b"\t\r\n" for byte in start)


def _open_table(file: TextFile, root: Path) -> tuple[Table, Iterator[tuple[str, str, list[str]]]]:
    """With each row's place, its image's name and its cells."""
    options = ReadOptions(root)
    options.locator = Locator(root, search=False)
    table = text_table(file, options)
    return table, _named_rows(table, stated_roles(table, options).image)


def _named_rows(table: Table, column: int) -> Iterator[tuple[str, str, list[str]]]:
    for where, cells in table.rows():
        if not (name := cell_at(cells, column)):
            raise UserError(f"{where}: the image's name is missing")
        yield where, name, cells


def _rows(path: Path, root: Path) -> Iterator[tuple[str, list[str]]]:
    file = TextFile(path)
    if path.suffix.lower() == ".csv":
        rows = ((name, list[str]()) for _, name, _ in _open_table(file, root)[1])
    else:
        rows = (split_entry(text) for _, text in file.lines())
    for place, (name, labels) in enumerate(rows):
        if place or looks_like_image(name) or header_key(name) not in NAME_HEADERS:
            yield name, labels


def _listed(path: Location, root: Location | None) -> Pictures:
    """Names are relative to `root`, or else to the working folder or the list's own."""
    roots = [root] if root else [Path(), path.parent] if isinstance(path, Path) else [path.parent]
    locators = [
        (folder, Locator(folder, search=bool(root))) for folder in roots if isinstance(folder, Path)
    ]
    copy = Path(local_copy(str(path), "--images"))

    def picture(name: str, labels: Sequence[str] = ()) -> Picture:
        result = Picture(name, roots[0] / name, label=" ".join(labels))
        if name.startswith(("s3://", "gs://")):
            return replace(result, path=locate(name))
        for folder, locator in locators:
            if (found := locator.find(name)).size >= 0:
                return replace(result, path=folder / found.name)
            if found.problem:
                return replace(result, path=None, problem=found.problem)
        return result

    def look_up(rows: list[Any]) -> Iterator[Picture]:
        return itertools.starmap(picture, rows)

    rows = functools.partial(_rows, copy, root if isinstance(root, Path) else copy.parent)
    total, first = sum(1 for _ in rows()), next(rows(), ("",))[0]
    readers = requests_at_a_time(picture(first).path or roots[0])
    return Pictures(rows, total, look_up, readers=readers)


def _files_below(folder: Location) -> Iterator[tuple[str, BucketPath | None]]:
    """Names, and in a bucket the paths too, since they know their sizes."""
    if isinstance(folder, Path):
        yield from ((name, None) for name in walk_files(folder))
        return
    for path in folder.files_below():
        name = path.key[len(folder.key) :].lstrip("/")
        marks_a_folder = not (path.stat().st_size or path.suffix)
        if not (marks_a_folder or any(map(is_clutter, name.split("/")))):
            yield name, path


def _in_folder(folder: Location) -> Pictures:
    def entries() -> Iterator[Any]:
        # Annotations often lie among pictures; any other file is judged by its content.
        found = _files_below(folder)
        return (each for each in found if not each[0].lower().endswith(ANNOTATION_ENDINGS))

    def look_up(part: list[Any]) -> Iterator[Picture]:
        return (Picture(name, path or folder / name) for name, path in part)

    total = sum(1 for _ in progress(entries(), desc="listing", unit="file"))
    return Pictures(entries, total, look_up, readers=requests_at_a_time(folder))


def _in_parquet(root: Path, paths: list[Path]) -> Pictures:
    files = [ParquetTable(path, root) for path in paths]
    if not (files := [file for file in files if file.picture_column]):
        raise UserError(f"{root} holds no pictures")

    def entries() -> Iterator[Picture]:
        return (Picture(name, image=data) for file in files for name, data in file.pictures())

    return Pictures(entries, sum(file.length for file in files))


def in_records(split: Split) -> Pictures:
    def look_up(positions: list[int]) -> Iterator[Picture]:
        return (Picture(r.name, data=r.image, record=r) for r in split.read(positions))

    return Pictures(lambda: range(len(split)), len(split), look_up, functools.cache(split.content))


def _in_library(folder: Path) -> Pictures:
    def entries() -> Iterator[str]:
        return (files.pictures[0] for files in library_photos(folder))

    total = sum(1 for _ in progress(entries(), desc="listing", unit="photo"))
    return Pictures(entries, total, lambda part: (Picture(name, folder / name) for name in part))


def library_pictures(source: str, root: str = "") -> Pictures:
    """Returns photos that can have sidecars. Of a folder, it takes each once, and nothing else."""
    if isinstance(path := locate(source), Path) and path.is_dir() and any(library_photos(path)):
        return _in_library(path)
    found = find_pictures(source, root)
    first = next(iter(found), None)
    if first and (first.data or first.image or type(first.path) not in (type(Path()), type(None))):
        raise UsageError(f"--xmp needs photos that are files on a disk, and {source} has none")
    return found


def find_pictures(source: str, root: str = "") -> Pictures:
    path = locate(source)
    path = into_archives(path) if isinstance(path, Path) else path
    if not path.exists():
        raise UserError(f"--images {source} does not exist")
    if isinstance(path, ArchivePath) and path.is_dir():
        return _in_folder(path)
    if isinstance(path, Path) and path.suffix.lower() == ".parquet" and path.is_file():
        return _in_parquet(path, [path])
    if holds_records(path) or (path.is_file() and is_shard(path)):
        return in_records(open_split(path) if path.is_dir() else index_files([path]))
    if isinstance(path, Path) and path.is_dir():
        path = pictures_root(path)
        tables = [] if isinstance(path, ArchivePath) else packed_files(path, (".parquet",))
        return _in_parquet(path, [path / name for name in tables]) if tables else _in_folder(path)
    if path.is_dir():
        return _in_folder(path)
    if _is_list(path):
        below = locate(root) if root else None
        return _listed(path, pictures_root(below) if isinstance(below, Path) else below)
    return Pictures(lambda: [Picture(source, path)], 1)


def _read_boxes(path: Path) -> dict[str, list[Box]]:
    table, rows = _open_table(TextFile(path), path.parent)
    columns = [table.column(names) for names in _CORNERS] if table.header else [1, 2, 3, 4]
    if None in columns:
        raise UserError(f"{path} needs the columns name, x0, y0, x1, y1")
    boxes: dict[str, list[Box]] = {}
    for where, name, cells in rows:
        values = [
            value for column in columns if (value := number(cell_at(cells, column))) is not None
        ]
        if (
            len(values) < 4
            or values[0] >= values[2]
            or values[1] >= values[3]
            or max(map(abs, values)) > 1e9
        ):
            raise UserError(f"{where}: expected x0 < x1 and y0 < y1 in pixels, not {quoted(cells)}")
        name = name.replace("\\", "/")
        boxes.setdefault(name, []).append((values[0], values[1], values[2], values[3]))
    return boxes


def with_boxes(pictures: Pictures, path: Path) -> Pictures:
    """The pictures that have boxes. A name in the table that is not among them comes unreadable."""
    boxes = _read_boxes(path)
    first = list(itertools.islice(pictures, 2))
    if len(first) == 1 and first[0].name not in boxes:  # A single file goes by any end of its path.
        fitting = [name for name in boxes if f"/{first[0].name}".endswith(f"/{name}")]
        boxes = {first[0].name: boxes[fitting[0]]} if fitting else boxes

    def matched() -> Iterator[Picture]:
        waiting = dict(boxes)
        for picture in pictures:
            if found := waiting.pop(picture.name.replace("\\", "/"), None):
                yield replace(picture, boxes=found)
        yield from (Picture(name) for name in waiting)

    return Pictures(matched, len(boxes), readers=pictures.readers)
