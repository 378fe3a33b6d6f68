"""Tables with one column per class. An empty cell is unknown."""

from collections.abc import Iterator

from polytag.data_processing.readers.base import Entry, Glimpse, Reader, Tag, checked_value
from polytag.data_processing.readers.class_lists import ClassList, canonical
from polytag.data_processing.readers.headers import (
    NAME_HEADERS,
    TAG_HEADERS,
    Table,
    cell_at,
    open_table,
)
from polytag.data_processing.readers.tag_column import tag_column
from polytag.data_processing.readers.text import header_key, number
from polytag.data_processing.records.examples import UNKNOWN
from polytag.support.console import log
from polytag.support.errors import UserError, quoted

_WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_WORDS |= dict.fromkeys(("", "na", "n/a", "#n/a", "nan", "null", "?"), UNKNOWN)


def cell_value(cell: str) -> float | None:
    if cell.endswith("%") and (percent := number(cell[:-1].strip())) is not None:
        return percent / 100
    return _WORDS.get(cell.lower(), number(cell))


def is_flag(cell: str) -> bool:
    value = cell_value(cell)
    return value is not None and -1 <= value <= 1


def class_columns(table: Table) -> list[int]:
    """All named columns but those that identify the image."""
    return [
        column
        for column, title in enumerate(table.header)
        if title
        and column not in (table.name_column, table.group_column)
        and header_key(title) not in ("id", "unnamed0", "index", *NAME_HEADERS[:5])
    ]


class ClassColumnsReader(Reader):
    has_groups = True

    @classmethod
    def claims(cls, glimpse: Glimpse) -> bool:
        table, columns = glimpse.table, class_columns(glimpse.table)
        flags = [is_flag(cell_at(row, column)) for row in table.sample() for column in columns]
        if (named := table.column(TAG_HEADERS)) is not None:
            return all(flags) and named > 0 and len(columns) > 2
        if tag_column(table) is None:
            return sum(flags) * 2 > len(flags)
        return bool(table.header) and all(flags)

    def _columns(self, table: Table) -> dict[int, Tag]:
        known = self.options.classes
        if not table.header:
            if known is None:
                raise UserError(f"{self.path} has no header to name its classes; give --classes")
            return {index + 1: index for index in range(len(known.names))}
        columns = {column: canonical(table.header[column]) for column in class_columns(table)}
        if known and known.named:
            others = [name for name in columns.values() if known.find(name) is None]
            if others and len(others) < len(columns):
                log.warning(
                    "%s: ignoring columns that are no classes: %s", self.path, ", ".join(others)
                )
                columns = {column: name for column, name in columns.items() if name not in others}
        names = list(columns.values())
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise table.file.error(table.first_line - 1, f"two columns are named {twice!r}")
        self.classes = ClassList(names)
        return dict(columns)

    def entries(self) -> Iterator[Entry]:
        table = open_table(self.text(), self.options)
        columns = self._columns(table)
        if not columns:
            raise UserError(f"{self.path} has no class columns")
        last = max(*columns, table.name_column, table.group_column or 0)
        width = max([last + 1, *(i + 1 for i, title in enumerate(table.header) if title)])
        for line, cells in table.rows():
            where = f"{self.path}, line {line}"
            name, group = table.identify(line, cells)
            if len(cells) <= last or any(cells[width:]):
                raise UserError(f"{where}: {len(cells)} cells where {width} are expected")
            labels = [
                (
                    tag,
                    checked_value(cell_value(cells[at]), f"{quoted(cells[at])} of {tag!r}", where),
                )
                for at, tag in columns.items()
                if cells[at] != "0"
            ]
            yield Entry(name, labels, where, group=group)
