"""Reads the columns that are a class each."""

import collections

from polytag.data_processing.readers.class_lists import Tag
from polytag.data_processing.readers.columns.cell_values import EMPTY, cell_key
from polytag.data_processing.readers.columns.roles import Roles
from polytag.data_processing.readers.columns.tag_cells import BadCell, Labels
from polytag.data_processing.readers.read_options import ReadOptions
from polytag.data_processing.readers.tables.table import Cell, as_text, cell_at
from polytag.support.errors import quoted

_MOST_REMEMBERED = 1000


class ClassCells:
    def __init__(self, roles: Roles, options: ReadOptions) -> None:
        self._roles, self._stated = roles, options.cell_values
        self._columns, self._last = list(roles.classes.items()), max(roles.classes, default=0)
        self._values: dict[str, float] = {}
        self._counts: collections.Counter[str] = collections.Counter()
        self._rows, self._blanks = 0, {""}
        # Who ticks the boxes that apply leaves the others blank.
        self._ticked = "" not in self._stated.labels and self._has_only_ticks()
        if self._ticked:
            self._values |= dict.fromkeys(self._blanks, 0.0)
        self._implied, self.leave_some_open = self._without_column(options)
        # Most cells are "0", which needs no label if that is what all unlisted classes are.
        self._skipped = None if self.leave_some_open or self._stated.value("0") else "0"

    def _has_only_ticks(self) -> bool:
        """A single "no" anywhere in the table makes its blanks unknown, so all of it is read."""
        seen: set[str] = set()
        for _, cells in self._roles.table.rows() if self._columns else ():
            for text in {as_text(cell_at(cells, at)) for at, _ in self._columns} - seen:
                seen.add(text)
                if text.lower() in EMPTY and cell_key(text) not in self._stated.labels:
                    self._blanks.add(text)
                elif self._stated.value(text) != 1:
                    return False
        has_ticks = bool(seen - self._blanks)
        if "" in seen:  # Beside real blanks, "n/a" was typed on purpose.
            self._blanks = {""}
        return has_ticks

    def _without_column(self, options: ReadOptions) -> tuple[Labels, bool]:
        """A listed class that has no column is unknown, unless its descendants speak for it."""
        known, roles = options.classes, self._roles
        if not (known and roles.classes) or roles.tags:
            return [], False
        places = {place for tag in roles.classes.values() if (place := known.find(tag)) is not None}
        covered = set(places)
        if options.expand_hierarchy and known.parents:
            covered |= known.with_ancestors(dict.fromkeys(places, 1.0)).keys()
        if len(covered) == len(known.names):
            return [], False
        return [(place, 0.0) for place in sorted(covered - places)], True

    def _value(self, text: str, tag: Tag) -> float:
        if (value := self._stated.value(text)) is None:
            raise BadCell(
                f"the label value {quoted(text)} of {tag!r} must be from 0 to 1, or -1 for "
                "unknown. --cell_values says what it means, and --label_columns which columns are "
                "classes"
            )
        if len(self._values) < _MOST_REMEMBERED:
            self._values[text] = value
        return value

    def read(self, cells: list[Cell]) -> Labels:
        if len(cells) <= self._last:
            if not self._ticked:
                raise BadCell(f"{len(cells)} cells where {self._last + 1} are expected")
            cells = cells + [""] * self._last
        labels, values, skipped = [*self._implied], self._values, self._skipped
        self._rows += 1
        for text, tag in [(cells[at], tag) for at, tag in self._columns if cells[at] != skipped]:
            text = text if type(text) is str else as_text(text)
            value = values[text] if text in values else self._value(text, tag)
            self._counts[text if value <= 0 else "1"] += 1
            labels.append((tag, value))
        return labels

    def finish(self) -> None:
        if self._columns and not self._ticked:
            self._counts["0"] += self._rows * len(self._columns) - self._counts.total()
            self._stated.warn_of_doubts(self._roles.table.path, self._counts)
