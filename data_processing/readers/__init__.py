"""Annotation readers, one per format, and the detection of the format."""

import re
from pathlib import Path

from polytag.data_processing.readers.arrays import ArrayReader
from polytag.data_processing.readers.base import Reader, ReadOptions, walk_files
from polytag.data_processing.readers.class_columns import (
    ClassColumnsReader,
    cell_value,
    class_columns,
)
from polytag.data_processing.readers.coco import CocoReader
from polytag.data_processing.readers.folders import FolderReader
from polytag.data_processing.readers.headers import TAG_HEADERS, Table, cell_at, open_table
from polytag.data_processing.readers.json_lines import JsonLinesReader
from polytag.data_processing.readers.mlimages_list import (
    ListReader,
    has_pairs,
    looks_like_list,
    split_entry,
)
from polytag.data_processing.readers.open_images import OpenImagesReader, label_columns
from polytag.data_processing.readers.tag_column import TagColumnReader, tag_column
from polytag.data_processing.readers.text import TextFile
from polytag.data_processing.readers.tfds import TfdsReader
from polytag.data_processing.readers.voc import VocReader
from polytag.support.errors import UserError

READERS: dict[str, type[Reader]] = {
    "list": ListReader,
    "folders": FolderReader,
    "tags": TagColumnReader,
    "columns": ClassColumnsReader,
    "openimages": OpenImagesReader,
    "jsonl": JsonLinesReader,
    "coco": CocoReader,
    "voc": VocReader,
    "npz": ArrayReader,
    "tfds": TfdsReader,
}


def _json_format(start: str) -> str:
    """JSON Lines has a whole object on its first line, and that holds no list of objects."""
    first = start.split("\n", 1)[0].strip()
    nested = re.search(r'"(images|annotations|categories|licenses)"\s*:\s*\[\s*\{', first)
    return "jsonl" if first.endswith("}") and not nested and len(first) < 60_000 else "coco"


def _is_flag(cell: str) -> bool:
    value = cell_value(cell)
    return value is not None and -1 <= value <= 1


def _headed_format(table: Table) -> str:
    sample, columns = table.sample(), class_columns(table)
    cells = [cell_at(row, column) for row in sample for column in columns]
    mostly_flags = sum(map(_is_flag, cells)) * 2 > len(cells)
    named = table.column(TAG_HEADERS)
    if named is not None:
        only_flags = len(columns) > 1 and all(map(_is_flag, cells))
        return "columns" if only_flags and named > 0 and len(columns) > 2 else "tags"
    if tag_column(table) is not None:
        return "columns" if all(map(_is_flag, cells)) else "tags"
    if mostly_flags:
        return "columns"
    raise UserError(
        f"{table.file.path}: cannot tell which of the columns {', '.join(table.header[:10])} hold "
        "labels; name the column of tags `tags`, or give --format"
    )


def _text_format(file: TextFile, options: ReadOptions) -> str:
    sample = file.sample()
    if not sample:
        raise UserError(f"{file.path} is empty")
    if has_pairs(sample):
        return "list"
    table = open_table(file, options)
    if label_columns(table):
        return "openimages"
    if table.header:
        indices = table.column(TAG_HEADERS) is not None and looks_like_list(sample)
        return "list" if indices and not options.group_column else _headed_format(table)
    is_list = looks_like_list(sample)
    rows = [split_entry(text)[1] for text in sample] if is_list else [r[1:] for r in table.sample()]
    # Class indices do not repeat within a row, as flags do.
    flags = [row for row in rows if len(row) > 1 and all(map(_is_flag, row)) and any(row)]
    if len(flags) * 2 > len(rows) and any(
        len(set(row)) < len(row) or row[0] == "1" for row in flags
    ):
        raise UserError(
            f"{file.path} looks like a column per class, but has no header to name them; add one, "
            "or give --format=columns with --classes (or --format=list if these are class indices)"
        )
    return "list" if is_list else "tags"


def detect_format(path: Path, options: ReadOptions) -> str:
    if path.is_dir():
        if (path / "dataset_info.json").exists():
            return "tfds"
        return "voc" if any(True for _ in walk_files(path, [".xml"])) else "list"
    if path.suffix.lower() == ".npz":
        return "npz"
    file = TextFile(path, options.encoding)
    options.encoding = file.encoding
    try:
        with file.open() as stream:
            start = stream.read(1 << 16).lstrip()
    except UnicodeError:
        start = ""  # Reading it by lines names the place.
    if start.startswith("<"):
        return "voc"
    if re.match(r'\[\s*[\[{"]', start):
        raise UserError(f"{path} is a JSON array; save it as JSON Lines, one object per line")
    return _json_format(start) if start.startswith("{") else _text_format(file, options)
