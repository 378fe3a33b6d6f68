"""ML-Images lists: a name or URL, then `index:confidence` pairs. Or a folder of such lists."""

import functools
import re
from collections.abc import Iterator

from polytag.data_processing.readers.annotation_folders import is_annotation
from polytag.data_processing.readers.base import Entry, FormatProbe, Reader
from polytag.data_processing.readers.class_lists import Tag
from polytag.data_processing.readers.columns.cell_values import is_label_value
from polytag.data_processing.readers.columns.headerless import look_like_boxes, look_like_flags
from polytag.data_processing.readers.columns.naming import column_named
from polytag.data_processing.readers.headers import Topic, looks_like_image, topic_of
from polytag.data_processing.readers.listing import walk_files
from polytag.data_processing.readers.read_options import ReadOptions
from polytag.data_processing.readers.split_names import split_meant
from polytag.data_processing.readers.tables.delimited import CLASS_INDEX, split_entry, text_table
from polytag.data_processing.readers.tables.header_row import VALID_PAIR
from polytag.data_processing.readers.tables.table import Table
from polytag.data_processing.readers.text import TextFile, number, whole_number
from polytag.support.errors import UserError, quoted
from polytag.support.limits import MAX_CLASSES

_PAIR = re.compile(r"\d+:[-+.\d][^:]*", re.ASCII)


def _name_and_tokens(cells: list[str], table: Table, at: int) -> tuple[str, list[str]]:
    if table.separator == "\t" and " " in cells[at]:  # Lines may mix tabs and spaces.
        return split_entry("\t".join(cells[at:]))
    return cells[at], " ".join(cells[at + 1 :]).split()


def _first_column(table: Table) -> int:
    """A spreadsheet may have left empty ones before it."""
    firsts = (next(at for at, cell in enumerate([*row, "end"]) if cell) for row in table.sample)
    return min(firsts, default=0)


@functools.lru_cache(1 << 15)
def _label(token: str) -> tuple[Tag, float]:
    text, colon, confidence = token.partition(":")
    index, value = whole_number(text), number(confidence) if colon else 1.0
    if index is None or index < 0:
        raise ValueError(f"{quoted(token)} is not a class index or index:confidence")
    if index >= MAX_CLASSES:
        raise ValueError(f"class {index} is above the limit of {MAX_CLASSES:,} classes")
    if value is None or not is_label_value(value):
        raise ValueError(f"the label value {quoted(token)} must be from 0 to 1, or -1 for unknown")
    return index, value


def _entries(table: Table) -> Iterator[Entry]:
    at = _first_column(table)
    for where, cells in table.rows():
        name, tokens = _name_and_tokens(cells, table, min(at, len(cells) - 1))
        if not name:
            raise UserError(f"{where}: the image's name is missing")
        try:
            labels = list(map(_label, tokens))
        except ValueError as error:
            raise UserError(f"{where}: {error}") from None
        yield Entry(name, labels, where)


def read_list(file: TextFile, options: ReadOptions | None = None) -> Iterator[Entry]:
    return _entries(text_table(file, options or ReadOptions())) if file.sample() else iter(())


def _is_list(table: Table, has_classes: bool) -> bool:
    at = _first_column(table)
    rows = [_name_and_tokens(cells, table, at) for cells in table.sample if at < len(cells)]
    names, tokens = [name for name, _ in rows], [found for _, found in rows]
    titles = list(filter(None, table.header))[1:]
    titled_tags = all(topic_of(title) is Topic.TAGS for title in titles)
    pair = _PAIR if table.separator in "\t " and not table.header else VALID_PAIR  # Not "16:9".
    paired = [
        t for t in tokens if t and CLASS_INDEX.fullmatch(t[0]) and any(map(pair.fullmatch, t))
    ]
    if len(paired) * 4 > len(rows):
        return titled_tags or len(titles) == 1
    if not any(tokens):
        return (
            not titles and (has_classes or not table.header) and all(map(looks_like_image, names))
        )
    if table.separator not in "\t " or not (
        titled_tags or (table.separator, len(titles)) == (" ", 1)
    ):
        return False
    sound = [all(map(CLASS_INDEX.fullmatch, found)) for found in tokens if found]
    is_other = look_like_flags(tokens) or look_like_boxes(names, tokens)
    return sum(sound) * 2 > len(sound) and not is_other


class ListReader(Reader):
    @classmethod
    def claims(cls, probe: FormatProbe) -> bool:
        options = probe.options
        has_splits = options.split_column not in ("", "none")
        if options.label_columns or options.value_column or options.group_column or has_splits:
            return False
        if probe.container == "folder":
            first = next((each for each in probe.inside if each.start), None)
            return cls.claims(first) if first else not probe.inside
        if probe.container != "text" or probe.is_json or not probe.table.sample:
            return False
        table, has_classes = probe.table, bool(options.classes or options.class_num)
        image = column_named(table, options.image_column, "--image_column")
        is_usual = image in (None, _first_column(table)) and not options.cell_values.labels
        return is_usual and _is_list(table, has_classes)

    def entries(self) -> Iterator[Entry]:
        if not self.path.is_dir():
            yield from _entries(self.probe.text_table)
            return
        names = list(filter(is_annotation, walk_files(self.path)))
        splits = {split_meant(name.rpartition(".")[0]) for name in names} - {""}
        if len(splits) > 1 and not self.options.format and self.options.split_column != "none":
            raise UserError(
                f"{self.path}: the lists are named after splits. --format=files keeps the splits, "
                "and --format=list takes all together"
            )
        for name in names:
            yield from read_list(self.text(self.path / name), self.options)
