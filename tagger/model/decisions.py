"""What the labelling page has put into the label store, and what its edits make of the tags.

Each action on the page is one change of the kind `DECIDED`, whose details name the `action`. It
calls tags by the names that they had then, so the actions are replayed in their order.
"""

import collections
from collections.abc import Iterable, Sequence

from polytag.tagger.model.label_store import ANNOTATIONS, COLLECTION, DECIDED, Change, LabelStore
from polytag.tagger.model.memory import STORED, Memory, Source

# `CHECK` is a second look at labels, and `RENAME` to the name of another tag merges the two.
CONFIRM, CHECK, UNDO = "confirm", "check", "undo"
ADD, RENAME, DELETE, GROUP, UNGROUP = "add", "rename", "delete", "group", "ungroup"
_FEWEST_PHOTOS = 500


def waiting_decisions(store: LabelStore, memory: Memory) -> list[int]:
    """Returns the changes that were made since the last fit."""
    settled = {*memory.changes(), *memory.left_out}
    return [change for change in store.changes_of(DECIDED) if change not in settled]


def take_decisions(store: LabelStore, memory: Memory) -> list[int]:
    """Adds the waiting decisions to the memory, with the folders of their photos. Returns them."""
    if waiting := waiting_decisions(store, memory):
        memory.sources.append(Source(DECIDED, STORED, waiting))
    # These are read last, so that they have every photo that a decision is about.
    moved = {n: source.path for source in memory.of_kind(COLLECTION) for n in source.changes}
    by_folder = collections.defaultdict(list)
    query = "SELECT id, origin FROM changes WHERE kind = ?"
    for change, folder in store.query(query, COLLECTION):
        by_folder[folder].append(change)
    memory.sources = [source for source in memory.sources if source.kind != COLLECTION]
    for folder, changes in sorted(by_folder.items(), key=lambda pair: pair[1][-1]):
        memory.sources.append(Source(COLLECTION, moved.get(changes[0], folder), changes))
    return waiting


def with_unlabelled(store: LabelStore, memory: Memory, photos: set[str]) -> set[str]:
    """Adds a fair sample of the collection to the first few photos that have decisions.

    Those are chosen ones, and alone would give a model a wrong idea of what is usual.
    """
    collected = memory.of_kind(COLLECTION)
    if not (collected and 0 < len(photos) < _FEWEST_PHOTOS) or memory.changes(ANNOTATIONS):
        return photos
    every = {row.photo for _, row in store.photos_listed(collected[-1].changes) if row.picture}
    return photos.union(sorted(every - photos)[: _FEWEST_PHOTOS - len(photos)])  # Ids are hashes.


def in_force(changes: Iterable[Change]) -> list[Change]:
    """Leaves out each undo, and the change that it takes back."""
    every = list(changes)
    undos = [change for change in every if change.details.get("action") == UNDO]
    void = {number for undo in undos for number in (undo.id, undo.details["change"])}
    return [change for change in every if change.id not in void]


class TagEdits:
    """A tag consists of parts, which are the annotations' classes and those that were `added`.

    It starts from the parts' `first_names` in the annotations, and their `names` after --rename.
    """

    def __init__(self, first_names: Sequence[str], names: Sequence[str]) -> None:
        self.names = list(names)  # Of each part's tag, or "" if that is deleted.
        self.added: list[str] = []
        self.groups: list[list[int]] = []  # Of parts.
        self.new_names: dict[str, str] = {}  # Of the tags that were renamed, but not merged.
        self._unedited = {name: part for part, name in enumerate(first_names)}
        self._parts = collections.defaultdict(list)
        for part, name in enumerate(names):
            self._parts[name].append(part)

    def parts(self, tag: str) -> list[int]:
        """An annotation's own name for a class holds until the page edits that class."""
        return self._parts.get(tag) or ([self._unedited[tag]] if tag in self._unedited else [])

    def _rename(self, parts: list[int], name: str) -> None:
        for part in parts:
            self._parts[self.names[part]] = [p for p in self._parts[self.names[part]] if p != part]
            self._parts[name] = [*self._parts[name], part]
            self.names[part] = name
        self._unedited = {old: p for old, p in self._unedited.items() if p not in parts}

    def _add(self, tag: str) -> None:
        self._parts[tag] = [len(self.names)]
        self.names.append(tag)
        self.added.append(tag)

    def apply(self, action: str, tags: Sequence[str], new_name: str = "") -> None:
        parts = [part for tag in tags for part in self.parts(tag)]
        if action == ADD:
            for tag in (tag for tag in tags if not self._parts.get(tag)):
                self._add(tag)
        elif action in (RENAME, DELETE):
            if new_name and len(tags) == 1 and not self._parts.get(new_name):
                earlier = [old for old, new in self.new_names.items() if new == tags[0]]
                self.new_names |= dict.fromkeys([*earlier, *tags], new_name)
            self._rename(parts, new_name)
        elif action in (GROUP, UNGROUP):
            others = [group for group in self.groups if not set(group) & set(parts)]
            self.groups = [*others, parts] if action == GROUP else others
