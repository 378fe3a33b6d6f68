"""Open Images tables: a row per label. 0 is a verified negative, and the rest is unknown."""

import re
from collections.abc import Iterator

from polytag.data_processing.readers.base import Entry, Glimpse, Reader, checked_value
from polytag.data_processing.readers.headers import Table, cell_at, open_table
from polytag.data_processing.readers.mlimages_list import has_pairs
from polytag.data_processing.readers.text import number
from polytag.data_processing.records.examples import UNKNOWN
from polytag.support.errors import UserError, quoted

_SOURCES = re.compile(r"(crowdsource-)?verification|machine|human|xclick|activemil|freeform", re.I)


def label_columns(table: Table) -> tuple[int, int] | None:
    """The columns of the label and its confidence, if the table is of this kind."""
    label, confidence = table.column(["labelname"]), table.column(["confidence"])
    if label is not None and confidence is not None:
        return label, confidence
    first = next(iter(table.sample()), [])
    return (2, 3) if not table.header and len(first) >= 4 and _SOURCES.fullmatch(first[1]) else None


class OpenImagesReader(Reader):
    has_groups = True

    @classmethod
    def claims(cls, glimpse: Glimpse) -> bool:
        is_table = not glimpse.path.is_dir() and not has_pairs(glimpse.lines)
        return is_table and label_columns(glimpse.table) is not None

    def entries(self) -> Iterator[Entry]:
        table = open_table(self.text(), self.options)
        columns = label_columns(table)
        if columns is None:
            raise UserError(f"{self.path} needs the columns ImageID, LabelName and Confidence")
        for line, cells in table.rows():
            where = f"{self.path}, line {line}"
            name, group = table.identify(line, cells)
            label, confidence = (cell_at(cells, column) for column in columns)
            if not label or any(cells[len(table.header) or 4 :]):
                raise UserError(f"{where}: the row does not fit the columns")
            value = checked_value(number(confidence), quoted(confidence), where)
            yield Entry(name, [(label, value)], where, UNKNOWN, group)
