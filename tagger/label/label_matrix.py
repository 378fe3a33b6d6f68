"""The label store's present labels as an array, with a row for each photo of the collection."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from polytag.data_processing.records.labels import POSITIVE_FROM
from polytag.support.console import quietly
from polytag.support.errors import UserError, quoted
from polytag.tagger.label.collection import Collection, Photo, Unknown
from polytag.tagger.model.decisions import CHECK
from polytag.tagger.model.label_store import LabelStore
from polytag.tagger.model.memory import Memory
from polytag.tagger.model.stored_labels import Row, StoredLabels

MOST_TAGS, _MOST_CELLS = 2000, 100_000_000
YES, NO, UNKNOWN = 1, 0, -1


class Cell(NamedTuple):
    row: int
    tag: int
    value: int


def _as_cell(label: float) -> int:
    return UNKNOWN if label < 0 else int(label >= POSITIVE_FROM)


def _photo(row: Row) -> Photo:
    assert row.picture
    return Photo(row.listings[0][1].photo, row.item.name, row.picture)


def check_tag_count(tags: int, photos: int) -> None:
    if tags > (most := min(MOST_TAGS, _MOST_CELLS // max(1, photos))):
        raise UserError(f"with {photos:,} photos the page takes {most:,} tags, and not {tags:,}")


class LabelMatrix:
    """It is read from the store as a fit would. `set` then spares reading it after each grid."""

    def __init__(self, store: LabelStore, memory: Memory, collection: Collection) -> None:
        with quietly():
            stored = StoredLabels(store, memory)
        self._collection, classes = collection, stored.editor.classes
        check_tag_count(len(classes.names), len(stored.rows))
        self.tags, self.groups, self.edits = classes.names, classes.one_of, stored.tag_edits
        self.are_named, self.has_parents = classes.named, memory.expands
        self.actions = stored.decided  # Those that can be undone, from the first.
        self._places = {name: at for at, name in enumerate(self.tags)}
        shown = [row for row in stored.rows if row.picture]  # A pack of copies may be damaged.
        training = [row for row in shown if row.split == "train"]
        held_out = [_photo(row) for row in shown if row.split != "train"]
        rows = collection.set_labelled(list(map(_photo, training)), held_out)
        self._cells = np.full((len(collection), len(self.tags)), UNKNOWN, np.int8)
        self.checked: set[tuple[int, int]] = set()  # The cells that have had a second look.
        for at, row in zip(rows, training, strict=True):
            self._cells[at] = UNKNOWN if memory.missing_tags else _as_cell(row.item.unlisted)
            for tag, label in stored.editor.corrected_labels(row.item).items():
                self._cells[at, tag] = _as_cell(label)
            changes = stored.decided_by(row).items()
            self.checked |= {(at, tag) for tag, c in changes if c.details.get("action") == CHECK}
        self._rule_out(np.array(rows, int))

    @property
    def cells(self) -> np.ndarray:
        """Returns [photos, tags]. Those of a photo that has come since are unknown."""
        if more := len(self._collection) - len(self._cells):
            self._cells = np.pad(self._cells, ((0, more), (0, 0)), constant_values=UNKNOWN)
        return self._cells

    def place_of(self, tag: str) -> int:
        """Follows a tag that another tab has renamed."""
        place = self._places.get(tag, self._places.get(self.edits.new_names.get(tag, "")))
        if place is None:
            raise Unknown(f"there is no tag {quoted(tag)}; it may have been merged or deleted")
        return place

    def group_of(self, tag: int) -> list[int]:
        return next((group for group in self.groups if tag in group), [])

    def _rule_out(self, rows: np.ndarray) -> None:
        """A photo with a tag of a group lacks the others."""
        for group in self.groups:
            own = self._cells[block := np.ix_(rows, np.array(group))]
            self._cells[block] = np.where((own == YES).any(1, keepdims=True), own.clip(NO), own)

    def set(self, cells: Iterable[Cell], is_check: bool) -> bool:
        """Returns False if they may change other labels, so that it must be read again."""
        changed = []
        for row, tag, value in cells:
            group, own = self.group_of(tag), self.cells[row]
            if self.has_parents or (group and (own[tag] != UNKNOWN or YES in own[group])):
                return False
            own[tag] = value
            (self.checked.add if is_check else self.checked.discard)((row, tag))
            changed.append(row)
        self._rule_out(np.array(changed, int))
        return True
