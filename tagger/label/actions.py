"""Checks the page's actions, and puts each into the label store before it counts as done."""

import contextlib
import threading
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from polytag.data_processing.readers.class_lists import canonical
from polytag.data_processing.readers.label_table import LABELLING_PAGE
from polytag.support.errors import UserError, quoted
from polytag.tagger.label.collection import Collection, Unknown
from polytag.tagger.label.label_matrix import Cell, LabelMatrix, check_tag_count
from polytag.tagger.model import decisions
from polytag.tagger.model.decisions import ADD, CHECK, CONFIRM, GROUP, RENAME, UNDO, UNGROUP
from polytag.tagger.model.folder import TaggerFolder
from polytag.tagger.model.label_store import DECIDED, Change, Decision, LabelStore
from polytag.tagger.model.memory import Memory
from polytag.tagger.model.stored_labels import stored_renamings

LONGEST_NAME = 200


@dataclass(frozen=True)
class Action:
    request: str  # The sender's own id for it. Sending it again changes nothing.
    kind: str  # One of those in `decisions`.
    labels: Sequence[tuple[str, str, int]] = ()  # Each is a photo's id, a tag, and 1, 0 or -1.
    tags: Sequence[str] = ()
    name: str = ""  # For `RENAME`.
    change: int = 0  # For `UNDO`: the one that the sender takes for the latest.


def tag_name(typed: str) -> str:
    if not 0 < len(name := canonical(typed)) <= LONGEST_NAME:
        raise UserError(f"a tag's name needs 1 to {LONGEST_NAME} characters")
    if any(unicodedata.category(letter) in ("Cc", "Cs") for letter in name):
        raise UserError(f"the name {quoted(name)} has a character that cannot be shown")
    return name


def in_words(change: Change) -> str:
    """Says what undoing it would take back."""
    details = change.details
    tags, kind = details.get("tags", ()), details.get("action", CONFIRM)
    which = f"“{tags[0]}”" if len(tags) == 1 else f"{len(tags)} tags"
    if kind in (CONFIRM, CHECK):
        count = details.get("labels", 0)
        return f"{count} label{'s' * (count != 1)} for {which}" if count else "labels"
    if kind == RENAME:
        return f"{'merging' if len(tags) > 1 else 'renaming'} {which} to “{details['name']}”"
    return f"{kind.removesuffix('e')}ing {which}"


def present_memory(folder: TaggerFolder, store: LabelStore) -> tuple[Memory, int]:
    """Returns what the next fit would learn from, and the number of actions that are new in it."""
    memory = version.memory if (version := folder.read_version()) else Memory()
    return memory, len(decisions.take_decisions(store, memory))


class Actions:
    """Hold its `lock` while using it. A fit or a revert may change the folder at any time."""

    def __init__(self, folder: TaggerFolder, collection: Collection) -> None:
        self._folder, self._collection = folder, collection
        self.lock = threading.RLock()
        self._stamp: tuple[object, int] | None = None
        self._matrix: LabelMatrix
        self._renamed: dict[str, str] = {}  # By --rename.
        self._requests: set[str] = set()
        self.unsaved = 0  # The actions that no version has.
        self.revision = 0  # It rises with each change of the labels or the tags.

    def _stamp_of(self, store: LabelStore) -> tuple[object, int]:
        self._folder.recover()
        try:
            status = self._folder.version.stat()
        except FileNotFoundError:
            version = None
        else:
            version = status.st_ino, status.st_mtime_ns
        return version, store.value("SELECT COUNT(*) FROM changes WHERE kind = ?", DECIDED)

    def forget(self) -> None:
        """Has the labels read again at their next use."""
        self._stamp = None

    def _current(self, store: LabelStore) -> LabelMatrix:
        if (stamp := self._stamp_of(store)) != self._stamp:
            memory, self.unsaved = present_memory(self._folder, store)
            self._matrix = LabelMatrix(store, memory, self._collection)
            self._renamed = {row.old: row.new for row in stored_renamings(store, memory)}
            every = map(store.change, store.changes_of(DECIDED))
            self._requests = {change.details.get("request", "") for change in every}
            self._stamp, self.revision = stamp, self.revision + 1
        return self._matrix

    def matrix(self) -> LabelMatrix:
        with LabelStore.opened(self._folder.path) as store:
            return self._current(store)

    def _as_existing(self, name: str) -> str:
        """Returns the tag that differs from it only in case, or else the name."""
        tags = self._matrix.tags
        alike = (tag for tag in tags if canonical(tag).casefold() == name.casefold())
        return name if name in tags else next(alike, name)

    def _added(self, typed: Sequence[str]) -> list[str]:
        names = {name.casefold(): self._as_existing(name) for name in map(tag_name, typed)}
        check_tag_count(len({*self._matrix.tags, *names.values()}), len(self._collection))
        return list(names.values())

    def _check_groups(self, kind: str, places: list[int]) -> None:
        """The annotations' own groups are not the page's to change."""
        matrix = self._matrix
        own = {matrix.edits.names[part] for group in matrix.edits.groups for part in group}
        groups = {tuple(matrix.group_of(place)) for place in places}
        is_foreign = any(group and matrix.tags[group[0]] not in own for group in groups)
        if kind == RENAME and len(groups) > 1:
            raise UserError("tags can be merged only within a group, or outside all groups")
        if kind in (GROUP, UNGROUP) and is_foreign:
            raise UserError(
                "that group comes from the annotations or --one_of, and is changed there"
            )
        if kind == GROUP and len(places) < 2:
            raise UserError("a group needs two tags or more")

    def _edit(self, action: Action) -> dict[str, Any]:
        """Returns the details of a change of the tags."""
        matrix = self._matrix
        places = list(dict.fromkeys(map(matrix.place_of, action.tags)))
        if not places:
            raise UserError("choose a tag")
        details: dict[str, Any] = {}
        if action.kind == RENAME:
            details["name"] = other = self._as_existing(name := tag_name(action.name))
            if other in matrix.tags and matrix.place_of(other) not in places:
                places.append(matrix.place_of(other))
            else:
                details["name"] = name
        self._check_groups(action.kind, places)
        return details | {"tags": [matrix.tags[place] for place in places]}

    def _cells(self, action: Action) -> list[Cell]:
        """Leaves out those that say nothing new, as when two tabs confirm one grid.

        A photo that has left the collection meanwhile does not keep the others from counting.
        """
        matrix, latest = self._matrix, {}
        for photo, tag, value in action.labels:
            place = matrix.place_of(tag)
            with contextlib.suppress(Unknown):
                latest[self._collection.row_of(photo), place] = value
        if action.labels and not latest:
            raise Unknown("those photos are not in the collection, or no longer")
        return [
            Cell(*place, value)
            for place, value in latest.items()
            if matrix.cells[place] != value
            or (action.kind == CHECK and place not in matrix.checked)
        ]

    def _add(
        self,
        store: LabelStore,
        action: Action,
        details: dict[str, Any],
        rows: Sequence[Decision] = (),
    ) -> Change:
        details |= {"action": action.kind, "request": action.request, "renamed": self._renamed}
        return store.change(store.add(DECIDED, LABELLING_PAGE, details, rows))

    def _confirm(self, store: LabelStore, action: Action) -> None:
        matrix, photos = self._matrix, self._collection.photos
        if not (cells := self._cells(action)):
            return
        rows = [Decision(photos[r].name, photos[r].id, matrix.tags[t], v) for r, t, v in cells]
        details = {"tags": sorted({row.tag for row in rows}), "labels": len(rows)}
        change, before = self._add(store, action, details, rows), self._stamp
        # Unless another program has changed the folder meanwhile, the matrix is then current.
        if matrix.set(cells, action.kind == CHECK) and before:
            matrix.actions.append(change)
            self._requests.add(action.request)
            self._stamp = before[0], before[1] + 1
            self.unsaved, self.revision = self.unsaved + 1, self.revision + 1

    def _add_tags(self, store: LabelStore, action: Action) -> list[str]:
        """The photos of its labels are examples of the first tag."""
        if not (names := self._added(action.tags)):
            raise UserError("type the tag's name")
        rows = (self._collection.row_of(photo) for photo, _, _ in action.labels)
        photos = [self._collection.photos[row] for row in rows]
        examples = [Decision(photo.name, photo.id, names[0], 1.0) for photo in photos]
        if examples or not set(names) <= set(self._matrix.tags):
            self._add(store, action, {"tags": names}, examples)
        return names

    def _undo(self, store: LabelStore, action: Action) -> None:
        if not (actions := self._matrix.actions) or actions[-1].id != action.change:
            raise UserError("another tab has changed the labels since, so nothing was undone")
        self._add(store, action, {"change": action.change})

    def _try_out(self, store: LabelStore, change: Change) -> None:
        """Undoes an edit that no fit could take, such as a group of a tag and its parent."""
        try:
            self._current(store)
        except UserError:
            store.add(DECIDED, LABELLING_PAGE, {"action": UNDO, "change": change.id})
            raise

    def do(self, action: Action) -> list[str]:
        """Returns the names that its tags have afterwards. Raises UserError if it is refused."""
        with LabelStore.opened(self._folder.path) as store:
            self._current(store)
            if action.request in self._requests:
                return self._added(action.tags) if action.kind == ADD else []
            if action.kind == ADD:
                return self._add_tags(store, action)
            if action.kind in (CONFIRM, CHECK):
                self._confirm(store, action)
            elif action.kind == UNDO:
                self._undo(store, action)
            else:
                self._try_out(store, self._add(store, action, details := self._edit(action)))
                return [details["name"]] if action.kind == RENAME else []
            return []
