"""The table that `export_labels` writes, which has a row for each label."""

from collections.abc import Iterator

from polytag.data_processing.readers.base import Entry, FormatProbe, Reader
from polytag.data_processing.readers.class_lists import Tag, canonical
from polytag.data_processing.readers.columns.cell_values import CellValues
from polytag.data_processing.readers.split_names import split_meant
from polytag.data_processing.readers.tables.table import Table, as_text, cell_at
from polytag.data_processing.readers.text import header_key
from polytag.data_processing.records.labels import UNKNOWN
from polytag.support.errors import UserError, quoted
from polytag.support.files import unguarded
from polytag.support.ownership import table_kind

# An image's first row has no tag, and gives the value of all that it does not list. `one_of` names
# the tag's group, and `group` is that of `--group_column`.
HEADER = ("image", "tag", "value", "origin", "time", "one_of", "split", "group")
_NEEDED = HEADER.index("split")  # The columns before it tell the table from any other.
LABELLING_PAGE = "the labelling page"  # As an origin.
_VALUES = CellValues()
LABEL_TABLE = table_kind("a table of labels", HEADER)


def _columns(table: Table) -> list[int | None]:
    return [table.column([header_key(title)]) for title in HEADER]


class LabelTableReader(Reader):
    @classmethod
    def claims(cls, probe: FormatProbe) -> bool:
        return not probe.path.is_dir() and None not in _columns(probe.table)[:_NEEDED]

    def keeps_splits(self) -> bool:
        return self.options.split_column != "none"

    def entries(self) -> Iterator[Entry]:
        open_ended, chosen, columns = set[str](), set[str](), _columns(self.probe.table)
        if None in columns[:_NEEDED]:
            raise UserError(f"{self.path} needs the columns {','.join(HEADER[:_NEEDED])}")
        for where, cells in self.probe.table.rows():
            texts = (unguarded(as_text(cell_at(cells, at))) for at in columns)
            name, tag, text, origin, _, one_of, stated, group = texts
            if (value := _VALUES.value(text or "1")) is None or not name:
                cause = f"the value {quoted(text)} must be from 0 to 1, or -1 for unknown"
                raise UserError(f"{where}: {cause if name else 'the name is missing'}")
            if not (split := split_meant(stated or "train")):
                raise UserError(f"{where}: the split {quoted(stated)} must be train, val or test")
            if tag and one_of:
                self.one_of.setdefault(canonical(one_of), set()).add(tag)
            if not tag and value == UNKNOWN:
                open_ended.add(name)
            if tag and origin == LABELLING_PAGE and name in open_ended:
                chosen.add(name)
                self.chosen = len(chosen)
            labels: list[tuple[Tag, float]] = [(tag, value)] if tag else []
            unlisted = UNKNOWN if name in open_ended else 0.0
            split = split if self.keeps_splits() else ""
            yield Entry(name, labels, where, unlisted, group, split=split)
