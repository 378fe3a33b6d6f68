"""Rows and columns, whatever file they are from."""

import functools
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from polytag.data_processing.readers.class_lists import ClassList
from polytag.data_processing.readers.text import header_key

Cell = Any  # Trimmed text. In a typed table it may also be any other value of JSON.
Row = tuple[str, list[Cell]]  # The file and place, for messages, and the cells.
SAMPLE_ROWS = 1000


class _Absent(str):
    pass


ABSENT = _Absent()  # The blank cell of an object that lacks the field.


@dataclass
class Table:
    path: Path
    header: list[str]  # Empty if there is none.
    rows: Callable[[], Iterator[Row]]  # From the first one below the header, each time.
    separator: str = ""  # Of a text file.
    typed: bool = False  # It can hold lists, so a text is one tag unless it clearly is several.
    # What the format itself says.
    classes: ClassList | None = None
    image_column: int | None = None
    label_columns: list[int] = field(default_factory=list)
    split_column: int | None = None
    hides_undone: bool = False  # A picture that nobody has looked at is like one without tags.

    @functools.cached_property
    def sample(self) -> list[list[Cell]]:
        return [cells for _, cells in itertools.islice(self.rows(), SAMPLE_ROWS)]

    @functools.cached_property
    def width(self) -> int:
        """Without the empty columns that spreadsheets add."""
        return filled(self.header) or max(map(filled, self.sample), default=0)

    def column(self, names: Sequence[str]) -> int | None:
        """The first of these header keys that it has."""
        keys = [header_key(cell) for cell in self.header]
        return next((keys.index(name) for name in names if name in keys), None)

    def title(self, column: int) -> str:
        return cell_at(self.header, column) or f"column {column + 1}"


def filled(cells: Sequence[Cell]) -> int:
    """The number of cells up to the last one that is not blank."""
    return next((at for at in range(len(cells), 0, -1) if cells[at - 1] != ""), 0)


def cell_at(cells: Sequence[Cell], column: int | None) -> Cell:
    return cells[column] if column is not None and column < len(cells) else ""


def as_text(cell: Cell) -> str:
    if isinstance(cell, str):
        return cell.strip()
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return "" if cell is None else json.dumps(cell, ensure_ascii=False, default=str)
