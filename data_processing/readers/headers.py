"""Finds a table's separator, its header and its columns, for every tabular reader."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from polytag.data_processing.image_formats import ENDINGS
from polytag.data_processing.readers.read_options import ReadOptions
from polytag.data_processing.readers.text import (
    SEPARATORS,
    Row,
    TextFile,
    header_key,
    likely_separator,
    split_line,
)
from polytag.support.console import log
from polytag.support.errors import UserError

# In order of preference.
NAME_HEADERS = (
    *("filename", "filepath", "imagepath", "imagefile", "imagename", "imagefilename", "file"),
    *("fname", "path", "image", "img", "imgname", "imgpath", "imageid", "imageindex", "photo"),
    *("picture", "url", "name", "id"),
)
TAG_HEADERS = (
    *("tags", "labels", "label", "tag", "classes", "class", "categories", "category", "keywords"),
    *("findinglabels", "attributeids", "genres", "genre", "targets", "target"),
)
_TITLE_LINES = 20


def looks_like_image(name: str) -> bool:
    return name.lower().endswith(ENDINGS) or name.startswith(("http://", "https://"))


def _is_header(cells: Sequence[str], names: Sequence[str]) -> bool:
    return sum(map(bool, cells)) > 1 and any(header_key(cell) in names for cell in cells)


@dataclass
class Table:
    file: TextFile
    separator: str
    header: list[str]  # Empty if there is none.
    first_line: int  # Of the rows below the header.
    name_column: int = 0
    group_column: int | None = None

    def column(self, names: Sequence[str]) -> int | None:
        keys = [header_key(cell) for cell in self.header]
        return next((keys.index(name) for name in names if name in keys), None)

    def required_column(self, name: str, flag: str) -> int:
        found = self.column([header_key(name)])
        if found is None:
            columns = ", ".join(self.header[:20]) or "none, as it has no header"
            raise UserError(
                f"{self.file.path} has no column {name!r} for {flag}; its columns: {columns}"
            )
        return found

    def rows(self) -> Iterator[Row]:
        """The data. A repeated header, as in joined files, is skipped."""
        for line, cells in self.file.rows(self.separator):
            if line >= self.first_line and cells != self.header:
                yield line, cells

    def sample(self) -> list[list[str]]:
        return [cells for _, cells in itertools.islice(self.rows(), 1000)]

    def identify(self, line: int, cells: list[str]) -> tuple[str, str]:
        """A row's image name and group."""
        name, group = (cell_at(cells, column) for column in (self.name_column, self.group_column))
        if not name:
            raise self.file.error(line, "the image's name is missing")
        return name, group


def cell_at(cells: Sequence[str], column: int | None) -> str:
    return cells[column] if column is not None and column < len(cells) else ""


def _shape(cell: str) -> str:
    """What names in one column have in common: "train_12" and "train_7" have the same shape."""
    return "image" if looks_like_image(cell) else re.sub(r"[0-9a-f]{8,}|\d+", "0", cell)


def _without_known_header(file: TextFile, sample: list[str]) -> Table:
    """Data starts at the first row that is named like the rest; a full row above it is a header."""
    separator = likely_separator(sample)
    rows = list(itertools.islice(file.rows(separator), 200))
    if not rows:
        raise UserError(f"{file.path} lists no images")
    shapes = [_shape(cells[0]) for _, cells in rows]
    usual = max(reversed(shapes), key=shapes.count)
    if usual == "image" or shapes.count(usual) * 2 > len(shapes):
        start = shapes.index(usual)
    else:
        start = next((i for i, (_, cells) in enumerate(rows) if any(cells[1:])), 0)
    above = rows[start - 1][1] if start else []
    if any(above[1:]) and usual != "image" and re.search(r"\d", above[0]):
        return Table(file, separator, [], rows[0][0])  # More likely an oddly named image.
    header = above if any(above[1:]) else []
    for line, _ in rows[: start - bool(header)]:
        log.warning("%s, line %d: taken as a title", file.path, line)
    return Table(file, separator, header, rows[start][0])


def open_table(file: TextFile, options: ReadOptions) -> Table:
    sample = file.sample()
    names = (header_key(options.image_column),) if options.image_column else NAME_HEADERS
    table = None
    for text in sample[:_TITLE_LINES]:
        if any(looks_like_image(cell) for s in SEPARATORS for cell in split_line(text, s)):
            break
        if fitting := [s for s in SEPARATORS if _is_header(split_line(text, s), names)]:
            separator = max(fitting, key=lambda s: len(split_line(text, s)))
            line, cells = next(row for row in file.rows(separator) if _is_header(row[1], names))
            table = Table(file, separator, cells, line + 1)
            break
    table = table or _without_known_header(file, sample)
    if options.image_column:
        table.name_column = table.required_column(options.image_column, "--image_column")
    else:
        first = next(iter(table.sample()), [])
        with_ending = [i for i, cell in enumerate(first) if looks_like_image(cell)]
        named = table.column(NAME_HEADERS) or 0
        local = [i for i in with_ending if "://" not in first[i]]
        table.name_column = named if named in with_ending or not local else local[0]
    if options.group_column:
        table.group_column = table.required_column(options.group_column, "--group_column")
    return table
