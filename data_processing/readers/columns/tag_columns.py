"""Reads the columns whose cells name classes, with the row's value if there is one."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator

from polytag.data_processing.readers.class_lists import Tag, names_of_paths
from polytag.data_processing.readers.columns.cell_values import cell_key
from polytag.data_processing.readers.columns.roles import Roles
from polytag.data_processing.readers.columns.separators import (
    NONE,
    choose_separator,
    separator_by_evidence,
    stated_separator,
    warn_of_joined_tags,
    warn_of_other_marks,
)
from polytag.data_processing.readers.columns.tag_cells import (
    BadCell,
    Labels,
    TagCells,
    has_boxes,
    has_pairs,
    is_structure,
    parsed,
    vector_length,
    without_values,
)
from polytag.data_processing.readers.columns.tag_objects import are_fields, taxonomy_paths
from polytag.data_processing.readers.headers import Topic, expects_several, topic_of, without_number
from polytag.data_processing.readers.read_options import ReadOptions
from polytag.data_processing.readers.tables.table import ABSENT, SAMPLE_ROWS, Cell, as_text, cell_at
from polytag.data_processing.records.labels import UNKNOWN
from polytag.support.console import log, progress
from polytag.support.errors import UserError, quoted

Getter = Callable[[list[Cell]], list[Cell]]  # From a row to some of its cells.


def _getters(roles: Roles) -> list[tuple[str, Getter]]:
    """The cells that are read alike, with their title. Without a header, that is all of them."""
    table, columns = roles.table, roles.tags
    if table.header:
        return [(table.header[at], lambda cells, at=at: cells[at : at + 1]) for at in columns]  # type: ignore[misc]
    rest = table.width if roles.open_ended else 1 << 30

    def cells_of(cells: list[Cell]) -> list[Cell]:
        found = [cell for at in columns if at < rest and (cell := cell_at(cells, at)) != ""]
        found += filter(None, cells[rest:])
        joins = table.separator == " " and not any(" " in cell for cell in found)
        return [" ".join(found)] if joins else found

    return [("", cells_of)] if columns or roles.open_ended else []


def _parsed(cells: Iterable[Cell]) -> Iterator[Cell]:
    for cell in cells:
        with contextlib.suppress(BadCell):  # Reading its row names the place.
            yield parsed(cell)


class TagColumns:
    """`separators` are by title. Tables that share them split their cells as the first did."""

    def __init__(self, roles: Roles, options: ReadOptions, separators: dict[str, str]) -> None:
        self._separators = separators
        self._roles, self._table, self._options = roles, roles.table, options
        self._readers = [(get, self._reader(title, get)) for title, get in _getters(roles)]
        stated = options.cell_values.labels
        # What the user has said of whole tags, such as "No Finding=no".
        self._words = {key: value for key, value in stated.items() if key and isinstance(key, str)}
        self._blank_is_open = stated.get("") == UNKNOWN and not roles.classes
        self._one_is_yes = options.cell_values.value("1") == 1
        self._needs_field = len(roles.tags) == 1 and not options.label_columns
        self._needs_field &= roles.annotation is None  # An empty answer then has no field.
        self._values: collections.Counter[str] = collections.Counter()
        # The tags of each column that has had one at most in every row, by its place in `_readers`.
        is_plain = self._table.header and roles.value is None and not roles.only_verified
        self._single: dict[int, set[Tag]] = {
            place: set()
            for place, at in enumerate(roles.tags)
            if is_plain and not expects_several(self._table.header[at])
        }
        self._with_blanks: set[int] = set()
        self._stems = [without_number(self._table.title(at)) for at in roles.tags]

    def _texts(self, get: Getter, pairs: bool, spread: list[bool]) -> Iterator[tuple[str, str]]:
        """The cells that need a separator. `spread` learns whether a row has several."""
        table, classes = self._table, self._options.classes
        rows = itertools.islice(table.rows(), SAMPLE_ROWS) if table.typed else table.rows()
        passed: set[str] = set()
        for where, row in progress(rows, desc="looking at the tags", unit="row", miniters=100):
            if len(cells := get(row)) > 1:
                spread[:] = [True]
            for cell in cells:
                if type(cell) is not str or cell in passed:
                    continue
                if is_structure(cell) or (classes and classes.find(cell) is not None):
                    passed.update([cell] if len(passed) < SAMPLE_ROWS else [])
                else:
                    yield where, without_values(cell) if pairs else cell

    def _separator(self, title: str, get: Getter, pairs: bool) -> str:
        roles, table, options = self._roles, self._table, self._options
        if options.tag_separator or roles.only_verified:
            return stated_separator(options.tag_separator) or NONE
        if title in self._separators:
            return self._separators[title]
        several = expects_several(title)
        is_alone = not table.header or (len(roles.tags) == 1 and not options.label_columns)
        if roles.value is not None or any(len(get(row)) > 1 for row in table.sample):
            several = False
        spread: list[bool] = []
        texts = self._texts(get, pairs, spread)
        if table.typed:
            found = separator_by_evidence(table.path, texts, several)
        else:
            found = choose_separator(table.path, texts, several, is_alone)
        # A row that has a cell for each tag needs neither commas nor spaces between them.
        if found == NONE or (spread and found in (",", " ")):
            return NONE
        return self._separators.setdefault(title, found)

    def _look_at_structures(self, reader: TagCells, get: Getter, cells: list[Cell]) -> None:
        """Decides what only a whole column of lists or objects can tell."""
        sample = list(_parsed(cells))
        reader.values_are_tags = are_fields(sample, self._options.cell_values)
        if self._table.typed and not (self._options.classes or self._table.classes):
            items = (item for c in sample for item in (c if isinstance(c, list) else [c]))
            reader.has_words = any(isinstance(i, str) and not i.isdecimal() for i in items)
        if any(taxonomy_paths(sample)):
            every = _parsed(cell for _, row in self._table.rows() for cell in get(row))
            reader.path_names = names_of_paths(set(taxonomy_paths(every)))

    def _reader(self, title: str, get: Getter) -> TagCells:
        table, options = self._table, self._options
        cells = [cell for row in table.sample for cell in get(row) if cell not in ("", None, [])]
        reader = TagCells(options.cell_values, options.classes, typed=table.typed)
        if length := vector_length(cells):
            reader.vector = list(table.classes.names) if table.classes else options.tags_by_place()
            if len(reader.vector) != length:
                count = f", not of {len(reader.vector)}" if reader.vector else ""
                raise UserError(
                    f"{table.path}: {quoted(cells[0])} looks like 0/1 flags for {length} "
                    f"classes{count}; give their names, in that order, as --classes"
                )
            return reader
        self._look_at_structures(reader, get, cells)
        texts = [cell for cell in cells if isinstance(cell, str) and not is_structure(cell)]
        known = options.classes
        reader.pairs = has_pairs([t for t in texts if not (known and known.find(t) is not None)])
        reader.boxes = has_boxes(texts)
        reader.separator = " " if reader.boxes else self._separator(title, get, reader.pairs)
        return reader

    def description(self) -> str:
        marks = {reader.separator for _, reader in self._readers} - {NONE}
        return "".join(f"; tags are split at {mark!r}" for mark in sorted(marks))

    def _row_value(self, cell: Cell) -> float:
        """A blank is a yes, since the row is there."""
        if cell == "1" and self._one_is_yes:
            self._values[cell] += 1
            return 1.0
        text, stated = as_text(cell), self._options.cell_values
        value = stated.value(text) if text or "" in stated.labels else 1.0
        if value is None:
            raise BadCell(
                f"the label value {quoted(text)} must be from 0 to 1, or -1 for unknown; "
                "--cell_values says what it means"
            )
        self._values[text if value <= 0 or not text else "1"] += 1
        return value

    def _with_values(self, labels: Labels, cell: Cell) -> Labels:
        if type(cell) is str and cell[:1] == "[":
            cell = parsed(cell)
        if not isinstance(cell, list):
            value = self._row_value(cell)
            return [(tag, value) for tag, _ in labels]
        if len(cell) != len(labels):
            raise BadCell(f"{len(labels)} tags, but {len(cell)} values")
        return [(tag, self._row_value(each)) for (tag, _), each in zip(labels, cell, strict=True)]

    def _named(self, labels: Labels) -> Labels:
        """Numbers mean the classes that the file itself lists."""
        own = self._table.classes
        assert own
        places = [own.find(tag) if isinstance(tag, int) else -1 for tag, _ in labels]
        if None in places:
            tag = labels[places.index(None)][0]
            raise BadCell(f"class {tag} is not among the file's {len(own.names)} classes")
        pairs = zip(places, labels, strict=True)
        return [(tag if at is None or at < 0 else own.names[at], v) for at, (tag, v) in pairs]

    def _observe(self, place: int, labels: Labels) -> None:
        if not labels:
            self._with_blanks.add(place)
        elif len(labels) == 1 and labels[0][1] == 1:
            self._single[place].add(labels[0][0])
        else:
            del self._single[place]

    def groups(self) -> dict[str, set[Tag]]:
        """Returns, by title, the tags of the columns that have one value a row. Read all first.

        A blank under a title such as `label`, or in a lone column that no flag names, means that
        the image has no tag. Such a column is no group, and nor are `label1`, `label2` and so on.
        """
        found, is_alone = {}, len(self._readers) == 1
        for place, tags in self._single.items():
            title = self._table.header[self._roles.tags[place]]
            is_general = topic_of(title) is Topic.TAGS
            blank_is_no = self._options.cell_values.labels.get("") == 0 or (
                is_alone and (is_general or not self._options.label_columns)
            )
            named = self._named([(tag, 1.0) for tag in tags]) if self._table.classes else None
            tags = {tag for tag, _ in named} if named else tags
            said = {tag: self._words.get(str(cell_key(str(tag))), 1) for tag in tags}
            says_none = (blank_is_no and place in self._with_blanks) or 0 in said.values()
            is_numbered = sum(without_number(title) == each for each in self._stems) > 1
            if not (says_none or is_numbered):
                found[title] = {tag for tag in tags if said[tag] > 0}
        return found

    def read(self, cells: list[Cell]) -> tuple[Labels, bool]:
        """The row's labels, and whether it says that the other classes are unknown."""
        labels: Labels = []
        for place, (get, reader) in enumerate(self._readers):
            before = len(labels)
            for cell in get(cells):
                if cell is ABSENT and self._needs_field:
                    raise BadCell(
                        f"no field named {self._table.title(self._roles.tags[0])}; "
                        f"{self._roles.flag(self._roles.tags)} takes such images as without tags"
                    )
                labels += reader.labels(cell)
            if place in self._single:
                self._observe(place, labels[before:])
        if self._roles.value is not None and labels:
            labels = self._with_values(labels, cell_at(cells, self._roles.value))
        elif self._roles.only_verified and not labels:
            raise BadCell("the row has no label")
        if self._table.classes:
            labels = self._named(labels)
        is_open = self._blank_is_open and not labels
        if self._words:
            said = [self._words.get(str(cell_key(str(tag))), 1) for tag, _ in labels]
            is_open |= UNKNOWN in said
            labels = [label for label, value in zip(labels, said, strict=True) if value > 0]
        return labels, is_open

    def finish(self) -> None:
        path, stated = self._table.path, self._options.cell_values
        blanks = 0 if "" in stated.labels else self._values.pop("", 0)
        if blanks and self._values:
            log.warning(
                "%s: %d rows without a value are taken as yes. --cell_values=blank=yes keeps it "
                "so; blank=no and blank=unknown are the other readings",
                *(path, blanks),
            )
        stated.warn_of_doubts(path, self._values)
        known = self._options.classes
        if self._roles.only_verified or (known and known.named):
            return
        for _, reader in self._readers:
            if self._options.tag_separator:
                warn_of_other_marks(path, reader.whole_tags, reader.separator)
            else:
                warn_of_joined_tags(path, reader.whole_tags)
