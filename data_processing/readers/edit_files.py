"""The tables of `--rename` and `--corrections`."""

import codecs
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from polytag.data_processing.readers.class_lists import canonical
from polytag.data_processing.readers.columns.cell_values import CellValues
from polytag.data_processing.readers.format_probe import FormatProbe
from polytag.data_processing.readers.headers import NAME_HEADERS
from polytag.data_processing.readers.read_options import ReadOptions
from polytag.data_processing.readers.tables.table import as_text, cell_at, filled
from polytag.support.errors import UserError, quoted, working_on
from polytag.support.files import unguarded
from polytag.support.limits import MAX_EDITS
from polytag.support.ownership import beginning

# Each column, with the titles that it may have.
_RENAMING = {"old": ("old", "oldname", "oldtag", "from"), "new": ("new", "newname", "newtag", "to")}
_CORRECTION = {"name": NAME_HEADERS, "class": ("class", "tag", "label"), "value": ("value",)}
_VALUES = CellValues({"add": 1.0, "remove": 0.0, "unknown": -1.0})


class Renaming(NamedTuple):
    old: str
    new: str  # "" drops the tag.
    where: str


class Correction(NamedTuple):
    name: str
    tag: str
    value: float
    where: str
    parts: tuple[int, ...] = ()  # The classes from before any edit that the tag means, if known.


def _rows(
    path: Path, encoding: str, columns: Mapping[str, Sequence[str]]
) -> Iterator[tuple[str, list[str]]]:
    if not path.is_file():
        raise UserError(f"{path} {'is not a file' if path.exists() else 'does not exist'}")
    # What the report saves is UTF-8, whatever the annotations are.
    encoding = "" if beginning(path, 3) == codecs.BOM_UTF8 else encoding
    titles = ",".join(title for names in columns.values() for title in names)
    options = ReadOptions(Path(os.devnull), encoding=encoding, label_columns=titles)
    with working_on(path):
        table = FormatProbe(path, options).table
        places = [table.column(names) for names in columns.values()]
        if None in places:
            raise UserError(f"{path} needs a header with the columns {','.join(columns)}")
        for count, (where, cells) in enumerate(table.rows()):
            if count == MAX_EDITS:
                raise UserError(f"{where}: above the limit of {MAX_EDITS:,} rows")
            if filled(cells) > len(table.header):
                raise UserError(f"{where}: more cells than there are columns; put names in quotes")
            yield where, [as_text(cell_at(cells, place)) for place in places]


def read_renamings(path: Path, encoding: str = "") -> list[Renaming]:
    found: dict[str, Renaming] = {}
    for where, (old, new) in _rows(path, encoding, _RENAMING):
        row = Renaming(canonical(old), canonical(unguarded(new)), where)
        if not row.old:
            raise UserError(f"{where}: the old name is missing")
        if (first := found.setdefault(row.old, row)).new != row.new:
            raise UserError(f"{where}: {quoted(old)} has another new name in {first.where}")
    return list(found.values())


def read_corrections(path: Path, encoding: str = "") -> list[Correction]:
    found = []
    for where, (name, tag, text) in _rows(path, encoding, _CORRECTION):
        if not (name and tag and text):
            raise UserError(f"{where}: a correction needs a name, a class and a value")
        if (value := _VALUES.value(unguarded(text))) is None:
            raise UserError(
                f"{where}: the value {quoted(text)} must be 1 to add the tag, 0 to remove it, -1 "
                "for unknown, or a confidence"
            )
        found.append(Correction(name, canonical(tag), value, where))
    return found
