"""The sheet of photos to label that `predict --uncertain` writes, once it is filled in."""

import csv
import dataclasses
from collections.abc import Iterator
from pathlib import Path

from polytag.data_processing.readers.base import Entry, FormatProbe
from polytag.data_processing.readers.table_reader import TableReader
from polytag.data_processing.readers.tables.table import Row, Table, as_text, cell_at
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


def _columns(table: Table) -> list[int | None]:
    return [table.column([header_key(title)]) for title in HEADER]


class SheetReader(TableReader):
    """A blank row has not been looked at yet, and so is no photo without tags."""

    form = "tags"

    @classmethod
    def claims(cls, probe: FormatProbe) -> bool:
        return not probe.path.is_dir() and None not in _columns(probe.table)

    def open(self) -> Table:
        name, tags, note = _columns(table := self.probe.table)
        if name is None or tags is None:
            raise UserError(f"{self.path} needs the columns {HEADER[0]} and {HEADER[1]}")

        def rows() -> Iterator[Row]:
            for where, cells in table.rows():
                if typed := unguarded(as_text(cell_at(cells, tags))):
                    cells = [*cells, *[""] * (name + 1 - len(cells))]
                    cells[name] = unguarded(as_text(cells[name]))
                    cells[tags] = "" if typed == NO_TAGS else typed
                    yield where, cells

        if not next(rows(), None):
            raise UserError(f"{self.path} is not filled in: its column `tags` is blank")
        # Spaces part tags only if the model's names, which the notes show, have none.
        guesses = "; ".join(as_text(cell_at(cells, note)) for cells in table.sample).split("; ")
        has_marks = any(mark in cells[tags] for _, cells in rows() for mark in ",|")
        if not has_marks and any(guess.count(" ") > 1 for guess in guesses):
            self.separators.setdefault(table.header[tags], ";")
        return dataclasses.replace(table, rows=rows, image_column=name)

    def entries(self) -> Iterator[Entry]:
        yield from super().entries()
        tags = _columns(table := self.probe.table)[1]
        if blank := [where for where, cells in table.rows() if not as_text(cell_at(cells, tags))]:
            log.warning(
                "%s: blank rows are left out, %d in all; write %s for a photo without tags",
                *(blank[0], len(blank), NO_TAGS),
            )
