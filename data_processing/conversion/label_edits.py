"""Applies `--rename`, `--min_count`, `--corrections` and `--one_of`, and says what they did."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from polytag.data_processing.conversion.catalog import Item, Labels
from polytag.data_processing.conversion.class_changes import DROPPED, ClassChange, with_names
from polytag.data_processing.conversion.tag_groups import (
    NO_COLUMNS,
    Groups,
    breaking_rows,
    disjoint,
    positives_in,
    settled,
    stated_tags,
    warn_of_breaks,
)
from polytag.data_processing.readers.class_lists import ClassList, Tag, ancestors
from polytag.data_processing.readers.edit_files import Correction, Renaming
from polytag.data_processing.records.labels import POSITIVE_FROM, UNKNOWN
from polytag.support.console import log, progress
from polytag.support.errors import UserError, quoted
from polytag.support.files import unguarded

_ROWS_NAMED = 20


@dataclass(frozen=True)
class LabelEdits:
    renamings: Sequence[Renaming] = ()
    min_count: int = 0
    corrections: Sequence[Correction] = ()  # Of two for one label, the later counts.
    one_of: Sequence[str] = ()  # As the flag has them.

    def __bool__(self) -> bool:
        return self.change_classes or bool(self.corrections or self.one_of)

    @property
    def change_classes(self) -> bool:
        return bool(self.renamings or self.min_count)

    def with_old_names(self, classes: ClassList, tags: Iterable[Tag]) -> ClassList:
        """A class list may have only the new names of the tags that the annotations use."""
        renamed = {unguarded(row.old).casefold() for row in self.renamings}
        strange = (tag for tag in tags if isinstance(tag, str) and classes.find(tag) is None)
        return classes.extended([tag for tag in strange if tag.casefold() in renamed])


def _find(classes: ClassList, tag: str) -> int | None:
    return classes.find(unguarded(tag)) if (found := classes.find(tag)) is None else found


def warn_of_unmatched(flag: str, causes: Sequence[str]) -> None:
    for cause in causes[:_ROWS_NAMED]:
        log.warning("%s, so the row changes nothing", cause)
    if len(causes) > _ROWS_NAMED:
        log.warning("%d more rows of %s match nothing", len(causes) - _ROWS_NAMED, flag)


def _listed(names: Iterable[str]) -> str:
    shown = [quoted(name, 40) for name in itertools.islice(names, _ROWS_NAMED + 1)]
    return ", ".join(shown[:_ROWS_NAMED] + ["..."] * (len(shown) > _ROWS_NAMED))


def new_names(classes: ClassList, renamings: Sequence[Renaming]) -> tuple[list[str], list[str]]:
    """The name of each class, "" if it is dropped; and why rows match nothing."""
    names, unmatched, rows = list(classes.names), [], dict[int, Renaming]()
    for row in renamings:
        if (index := _find(classes, row.old)) is None:
            unmatched.append(f"{row.where}: there is no tag {quoted(row.old)}")
        elif (first := rows.setdefault(index, row)).new != row.new:
            raise UserError(f"{row.where}: {quoted(row.old)} has another new name in {first.where}")
        else:
            names[index] = row.new
    return names, unmatched


class Editor:
    """Made in steps: `choose_classes`, `match` and `choose_groups`. It then edits any item.

    With `expanded`, the items have their tags' ancestors, and corrections keep it so.
    """

    def __init__(self, edits: LabelEdits, classes: ClassList, expanded: bool = False) -> None:
        self._edits, self._old, self._expanded = edits, classes, expanded
        self._change = with_names(classes, classes.names)
        # By image: the corrections of classes that are renamed, and those of the final classes.
        self._early: dict[str, Labels] = {}
        self._late: dict[str, Labels] = {}
        # By image: the row that last corrected each final class, from the earliest to the latest.
        self.corrected: dict[str, dict[int, Correction]] = {}
        self._groups: Groups = {}
        self._dropped: Groups = {}  # Each group's classes that the edits drop.
        self._added: Labels = {}  # The classes that the annotations say nothing of.
        self.notes: list[str] = []

    @property
    def classes(self) -> ClassList:
        own = self._change.classes
        return dataclasses.replace(own, one_of=[*self._groups.values()]) if self._groups else own

    def parts_of(self, index: int) -> list[int]:
        """Returns the classes from before the edits that make up one of the final ones."""
        return self._change.members.get(index, [])

    def identity(self) -> object:
        stated = [self.classes.one_of] if self._edits.one_of else []
        return self._change.places, self._early, self._late, *stated

    def _renamed(self) -> list[str]:
        names, unmatched = new_names(self._old, self._edits.renamings)
        warn_of_unmatched("--rename", unmatched)
        pairs = [(old, new) for old, new in zip(self._old.names, names, strict=True) if old != new]
        sizes = collections.Counter(filter(None, names))
        merged = [name for name, size in sizes.items() if size > 1]
        renamed = [old for old, new in pairs if sizes[new] == 1]
        dropped = [old for old, new in pairs if not new]
        parts = [
            f"{len(renamed)} renamed ({_listed(renamed)})" * bool(renamed),
            f"{sum(map(sizes.__getitem__, merged))} merged into {_listed(merged)}" * bool(merged),
            f"{len(dropped)} dropped ({_listed(dropped)})" * bool(dropped),
        ]
        if self._edits.renamings:
            done = "; ".join(filter(None, parts)) or "none changed"
            self.notes.append(f"--rename: of {len(names):,} tags, {done}")
        return names

    def _frequent(self, names: list[str], items: Iterable[Item]) -> set[str]:
        change = with_names(self._old, names)
        counts = np.zeros(len(change.classes.names), np.int64)
        for item in progress(items, desc="counting tags", miniters=100):
            labels = change.labels(item.labels, item.unlisted)
            counts[[index for index, value in labels.items() if value >= POSITIVE_FROM]] += 1
        if counts.max(initial=0) < self._edits.min_count:
            raise UserError(
                f"--min_count={self._edits.min_count} leaves no tag: the most frequent has "
                f"{counts.max(initial=0)} images"
            )
        return set(itertools.compress(change.classes.names, counts >= self._edits.min_count))

    def choose_classes(
        self, training: Iterable[Item], beside: tuple[ClassList, str] | None
    ) -> None:
        """A split `beside` the output has already decided which classes there are."""
        names = self._renamed()
        if names and not any(names):
            raise UserError("--rename drops every tag")
        if least := self._edits.min_count:
            kept = set(beside[0].names) if beside else self._frequent(names, training)
            dropped = list(dict.fromkeys(name for name in names if name and name not in kept))
            names = [name if name in kept else "" for name in names]
            why = f"that {beside[1]} lacks" if beside else f"with fewer than {least} images"
            which = f" ({_listed(dropped)})" * bool(dropped)
            self.notes.append(f"--min_count: dropped {len(dropped):,} tags {why}{which}")
        self._change = _as_beside(names, *beside) if beside else with_names(self._old, names)

    @property
    def new_names(self) -> list[str]:
        """Returns the name of each class from before the edits, or "" if it is dropped."""
        names = self._change.classes.names
        return ["" if place == DROPPED else names[place] for place in self._change.places]

    def edit_classes(self, added: list[str], names: list[str]) -> None:
        """Adds classes, which are unknown for every image, and replaces `new_names`."""
        self._added = dict.fromkeys(range(len(self._old.names), len(names)), UNKNOWN)
        self._old = self._old.extended(added)
        self._change = with_names(self._old, names)

    def _cell(self, tag: str) -> tuple[dict[str, Labels], int] | None:
        """An old name still means its own part of a merged tag."""
        old, index = _find(self._old, tag), _find(self._change.classes, tag)
        if index is not None and not (old is not None and tag.isdecimal()):
            return self._late, index
        is_kept = old is not None and self._change.places[old] != DROPPED
        return (self._early, old) if is_kept and old is not None else None

    def _correct(self, name: str, final: int, row: Correction) -> None:
        self.corrected.setdefault(name, {}).pop(final, None)
        self.corrected[name][final] = row

    def match(
        self,
        item_names: Callable[[set[str]], Mapping[str, str]],
        items: Iterable[Item] | None,
        rows: Sequence[Correction] = (),
    ) -> None:
        """`item_names` gives the name of the item that each name means, if there is one.

        `rows` replace the corrections of its edits. With `items`, it notes what they change.
        """
        rows, unmatched = rows or self._edits.corrections, []
        if not rows:
            return
        found = item_names({name for row in rows for name in (row.name, unguarded(row.name))})
        for row in rows:
            if (name := found.get(row.name) or found.get(unguarded(row.name))) is None:
                unmatched.append(f"{row.where}: no listed image is named {quoted(row.name, 200)}")
            elif row.parts:
                self._early.setdefault(name, {}).update(dict.fromkeys(row.parts, row.value))
                for final in self._final(row.parts):
                    self._late.get(name, {}).pop(final, None)
                    self._correct(name, final, row)
            elif cell := self._cell(row.tag):
                cell[0].setdefault(name, {})[cell[1]] = row.value
                final = cell[1] if cell[0] is self._late else self._change.places[cell[1]]
                self._correct(name, final, row)
            elif _find(self._old, row.tag) is None:
                unmatched.append(f"{row.where}: there is no tag {quoted(row.tag)}")
            else:
                unmatched.append(f"{row.where}: the tag {quoted(row.tag)} is dropped")
        warn_of_unmatched("--corrections", unmatched)
        if items is not None:
            self._note_corrections(items, len(rows), len(unmatched))

    def _note_corrections(self, items: Iterable[Item], rows: int, unmatched: int) -> None:
        added = removed = others = images = 0
        for item in progress(items, desc="correcting", miniters=100):
            if item.name in self._early or item.name in self._late:
                old, new = (
                    self._change.labels(item.labels, item.unlisted),
                    self.corrected_labels(item),
                )
                pairs = [[each.get(at, item.unlisted) for each in (old, new)] for at in new]
                changes = [(b >= POSITIVE_FROM) - (a >= POSITIVE_FROM) for a, b in pairs if a != b]
                added, removed = added + changes.count(1), removed + changes.count(-1)
                others, images = others + changes.count(0), images + bool(changes)
        idle = rows - unmatched - added - removed - others
        self.notes.append(
            f"--corrections: {added:,} tags added, {removed:,} removed and {others:,} given "
            f"another value, on {images:,} images; {idle:,} rows change nothing, and "
            f"{unmatched:,} match nothing"
        )

    def _stated_group(self, text: str) -> list[int]:
        """Returns its classes from before the edits. A tag may be called by either name."""
        members = []
        for tag in stated_tags(text):
            old, index = _find(self._old, tag), _find(self._change.classes, tag)
            if index is None and old is None:  # It may be a new name that --min_count has dropped.
                parts = [
                    _find(self._old, row.old) for row in self._edits.renamings if row.new == tag
                ]
                if not parts:
                    raise UserError(f"--one_of={text}: there is no tag {quoted(tag)}")
                members += [part for part in parts if part is not None]
            elif index is None or (old is not None and tag.isdecimal()):
                members.append(cast(int, old))
            else:
                members += self.parts_of(index)
        return members

    def _final(self, old: Iterable[int]) -> list[int]:
        return sorted({self._change.places[index] for index in old} - {DROPPED})

    def choose_groups(
        self, columns: Groups, items: Iterable[Item], decided: Groups | None = None
    ) -> None:
        """`columns` have one value a row, and `decided` count as `--one_of` does.

        Both hold the classes from before the edits.
        """
        texts = [text for text in self._edits.one_of if text != NO_COLUMNS]
        stated = {f"--one_of={text}": self._stated_group(text) for text in texts} | (decided or {})
        olds = dict(stated)
        for title, old in columns.items() if len(texts) == len(self._edits.one_of) else ():
            if all(set(self.parts_of(index)) <= set(old) for index in self._final(old)):
                olds[f"the column {quoted(title)}"] = old
        finals = {title: self._final(old) for title, old in olds.items()}
        self._groups = disjoint(finals, stated, classes := self._change.classes)
        self._dropped = {
            title: [index for index in olds[title] if self._change.places[index] == DROPPED]
            for title in self._groups
        }
        rows = ((item, self.corrected_labels(item), self._applying(item)) for item in items)
        for title, causes in breaking_rows(rows, stated, classes.names) if self._groups else ():
            if title not in stated and len(columns) == 1:  # A long table has a row for each tag.
                del self._groups[title]
            else:
                warn_of_breaks(title, *causes)
        if sizes := [f"{title} ({len(members)} tags)" for title, members in self._groups.items()]:
            self.notes.append(f"groups of which each image has one tag: {', '.join(sizes)}")

    def _applying(self, item: Item) -> Groups:
        """An image whose tag of a group was dropped is known to have none of the others."""
        groups = self._groups.items()
        return {t: own for t, own in groups if not positives_in(self._dropped[t], item.labels)}

    def corrected_labels(self, item: Item) -> Labels:
        """A tag that is added takes the place of its group's, and one that is removed takes its
        descendants along.
        """
        labels = item.labels if item.unlisted == UNKNOWN else self._added | item.labels
        labels = labels | self._early.get(item.name, {})
        labels = self._change.labels(labels, item.unlisted) | self._late.get(item.name, {})
        parents, values = self._change.classes.parents if self._expanded else [], dict(labels)
        for index in self.corrected.get(item.name, ()):
            removed = {index} if (value := values[index]) == 0 else set()
            if value >= POSITIVE_FROM:
                line = dict.fromkeys([index, *ancestors(parents, index)], value)
                removed = {m for own in self._groups.values() if line.keys() & own for m in own}
                labels |= {at: max(value, labels.get(at, 0)) for at in line}
                removed -= line.keys()
            labels |= {at: 0.0 for at in labels if removed & {at, *ancestors(parents, at)}}
        return labels

    def edited(self, items: Iterable[Item]) -> Iterator[Item]:
        for item in items:
            groups = self._applying(item).values()
            yield item._replace(labels=settled(self.corrected_labels(item), item.unlisted, groups))


def _as_beside(names: list[str], classes: ClassList, folder: str) -> ClassChange:
    index = {name: place for place, name in enumerate(classes.names)}
    if strange := [name for name in names if name and name not in index]:
        raise UserError(
            f"class {quoted(strange[0])} is not among the classes of {folder}, a split beside the "
            "output; give both the same --classes, --rename and --min_count"
        )
    if not any(names):
        raise UserError(f"the labels have none of the classes of {folder}; give the same --classes")
    return ClassChange(classes, [index.get(name, DROPPED) for name in names])
