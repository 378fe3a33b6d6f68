"""The sheet of photos to label that `predict --uncertain` writes, once it is filled in."""

import csv
import dataclasses
from collections.abc import Iterator
from pathlib import Path

from polytag.data_processing.readers.base import Entry, Glimpse
from polytag.data_processing.readers.table_reader import TableReader
from polytag.data_processing.readers.tables.table import Row, Table, cell_at
from polytag.data_processing.readers.text import header_key
from polytag.support.console import log
from polytag.support.errors import UserError
from polytag.support.files import unguarded
from polytag.support.ownership import Kind, table_kind

HEADER, NO_TAGS = ("name", "tags", "model_note"), "-"


def _is_untouched(path: Path) -> bool:
    if not table_kind("", HEADER).holds(path):
        return False
    with open(path, encoding="utf-8-sig", newline="") as stream:
        return all(len(row) == 3 and row[1] in ("", "tags") for row in csv.reader(stream))


BLANK_SHEET = Kind("a blank sheet of photos to label", _is_untouched)


class SheetReader(TableReader):
    """A blank row has not been looked at yet, and so is no photo without tags."""

    form = "tags"

    @classmethod
    def claims(cls, glimpse: Glimpse) -> bool:
        titles = [] if glimpse.path.is_dir() else glimpse.table.header[: len(HEADER)]
        return list(map(header_key, titles)) == list(map(header_key, HEADER))

    def open(self) -> Table:
        table = self.glimpse.table

        def rows() -> Iterator[Row]:
            for where, cells in table.rows():
                if tags := unguarded(cell_at(cells, 1)):
                    yield where, [unguarded(cells[0]), "" if tags == NO_TAGS else tags, *cells[2:]]

        if not next(rows(), None):
            raise UserError(f"{self.path} is not filled in: its column `tags` is blank")
        return dataclasses.replace(table, rows=rows)

    def entries(self) -> Iterator[Entry]:
        yield from super().entries()
        if blank := [at for at, cells in self.glimpse.table.rows() if not cell_at(cells, 1)]:
            log.warning(
                "%s: blank rows are left out, %d in all; write %s for a photo without tags",
                *(blank[0], len(blank), NO_TAGS),
            )
