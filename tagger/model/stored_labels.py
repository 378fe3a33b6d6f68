"""A version's labels: its sources in the label store, merged, renamed and corrected.

No image is read for them.
"""

import collections
import dataclasses
import functools
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import xxhash

from polytag.data_processing.conversion.catalog import Item, merge_labels, shuffled_place
from polytag.data_processing.conversion.label_edits import Editor, LabelEdits
from polytag.data_processing.conversion.tag_census import in_order
from polytag.data_processing.conversion.tag_groups import Groups, positives_in
from polytag.data_processing.readers.class_lists import ClassList
from polytag.data_processing.readers.edit_files import Correction, Renaming
from polytag.data_processing.readers.split_names import SPLITS
from polytag.data_processing.records import examples
from polytag.data_processing.records.manifest import INDEX_TYPE, Manifest
from polytag.data_processing.records.tally import Tally
from polytag.data_processing.sources.annotations import Annotations
from polytag.support.console import log, progress
from polytag.support.errors import UserError, quoted
from polytag.support.spool import Spool
from polytag.tagger.model.decisions import TagEdits, in_force, with_unlabelled
from polytag.tagger.model.label_store import (
    ADDED,
    ANNOTATIONS,
    COLLECTION,
    CORRECTIONS,
    DECIDED,
    RENAME,
    Change,
    LabelStore,
    Listing,
)
from polytag.tagger.model.memory import Memory, shown
from polytag.tagger.model.small_copies import Packs, StoredPicture, StoredSplit, pack_name

_AS_IN_A_MANIFEST = ("named", "renumbered", "parents", "one_of")
_NO_ANNOTATIONS = {"classes": dataclasses.asdict(ClassList([])), "columns": {}} | dict.fromkeys(
    ("has_list", "single_label", "merges_copies"), False
)
_MOST_GAPS = 0.1  # The share of a tag's annotations that may be unknown, if it is to be `sampled`.
_KEYS = np.dtype([("image", "S16"), ("place", "S12")])


class Row(NamedTuple):
    """An image with its labels as the sources have them."""

    item: Item
    split: str
    picture: StoredPicture | None
    listings: list[tuple[int, Listing]]  # Each with its change.


def _by_image(keys: np.ndarray) -> Iterator[np.ndarray]:
    """Yields the positions of each image's listings. The images come in their shuffled order."""
    _, firsts, images, sizes = np.unique(keys["image"], True, True, True)
    order, ends = np.argsort(images, kind="stable"), sizes.cumsum()
    for image in np.lexsort((firsts, keys["place"][firsts])):
        yield order[ends[image] - sizes[image] : ends[image]]


def stored_renamings(store: LabelStore, memory: Memory) -> list[Renaming]:
    changes = memory.changes(RENAME)
    return [Renaming(*row) for row in store.change(changes[-1]).details["rows"]] if changes else []


def about_annotations(store: LabelStore, memory: Memory) -> dict[str, Any]:
    """Returns the details of their latest change. The labelling page may have begun without any."""
    changes = memory.changes(ANNOTATIONS)
    return store.change(changes[-1]).details if changes else _NO_ANNOTATIONS


def _present_name(tag: str, then: dict[str, str], now: dict[str, str]) -> str:
    """A correction follows a tag that it knew by a new name, when `--rename` changes that name."""
    names = {now.get(old, old) for old, new in then.items() if new == tag}
    return (names.pop() or tag) if len(names) == 1 and tag not in now.values() else tag


class StoredLabels:
    """It has the images that have a small copy, or with `every` all that are listed.

    Of the labelling page's collections it has the photos that a decision is about, and without
    `every` perhaps a sample of the others.
    """

    def __init__(self, store: LabelStore, memory: Memory, every: bool = False) -> None:
        self._store, self._memory, self._packs = store, memory, Packs(store)
        self._changes = {number: store.change(number) for number in memory.changes()}
        self._about = about_annotations(store, memory)
        self.decided = in_force(map(self._changes.__getitem__, memory.changes(DECIDED)))
        made = sorted([*memory.changes(CORRECTIONS), *(change.id for change in self.decided)])
        self._made = {number: store.decisions(number) for number in made}
        listings, tags, keys = Spool[tuple[int, Listing]](), set[str](), bytearray()
        for change, row in progress(self._listings(every), desc="labels"):
            listings.append((change, row))
            tags.update(tag for tag, _ in row.labels)
            keys += self._keys(row)
        flags, renamings = memory.flags, stored_renamings(store, memory)
        edits = LabelEdits(renamings, flags.get("min_count", 0), (), flags.get("one_of", ()))
        self._old = self._classes(edits, tags)
        self._places = {name: index for index, name in enumerate(self._old.names)}
        images = progress(_by_image(np.frombuffer(keys, _KEYS)), desc="merging labels")
        self.rows = Spool(self._row([listings[at] for at in own]) for own in images)
        self.editor = editor = Editor(edits, self._old, memory.expands)
        editor.choose_classes((row.item for row in self.rows if row.split == "train"), None)
        self.tag_edits = TagEdits(self._old.names, editor.new_names)
        corrections = list(self._corrections(renamings))
        self._origins: dict[Correction, Change] = dict(corrections)
        editor.edit_classes(self.tag_edits.added, self.tag_edits.names)
        noted = None if self.decided else self.items()
        editor.match(lambda names: {n: n for n in names}, noted, [row for row, _ in corrections])
        columns = self._about["columns"].items()
        groups = {title: [self._places[name] for name in names] for title, names in columns}
        editor.choose_groups(groups, self.items(), self._decided_groups())

    def _listings(self, every: bool) -> Iterator[tuple[int, Listing]]:
        """A collection's photo is named by its whole path where another has its name."""
        store, memory, taken = self._store, self._memory, set[str]()
        lacking = {each.photo for decisions in self._made.values() for each in decisions}
        lacking = lacking if every else with_unlabelled(store, memory, lacking)
        collected = memory.of_kind(COLLECTION)
        for source in memory.of_kind(ANNOTATIONS) + memory.of_kind(ADDED):
            for change, row in store.listings(source.changes):
                if every or row.picture:
                    lacking.discard(row.photo)
                    taken.update([row.name] if collected else [])
                    yield change, row
        for source in reversed(collected):
            for change, row in store.photos_listed(source.changes) if lacking else ():
                if row.photo in lacking and (every or row.picture):
                    name = os.path.join(source.path, row.name) if row.name in taken else row.name
                    lacking.remove(row.photo)
                    taken.add(name)
                    yield change, row._replace(name=name)

    def _decided_groups(self) -> Groups:
        """On the page, the classes of single-label annotations are a group too."""
        edits, groups = self.tag_edits, {}
        for group in edits.groups:
            tags = list(dict.fromkeys(filter(None, (edits.names[part] for part in group))))
            groups[f"the group of {quoted(tags, 200)}"] = group
        is_single = self._about["single_label"] or self._memory.takes_one_label
        if is_single and self._memory.changes(COLLECTION) and not self._memory.expands:
            counts = (len(positives_in([*item.labels], item.labels)) for item in self.items())
            if all(count < 2 for count in counts):
                groups["the classes"] = list(range(len(self._old.names)))
        return groups

    def items(self) -> Iterator[Item]:
        return (row.item for row in self.rows)

    def _classes(self, edits: LabelEdits, tags: set[str]) -> ClassList:
        """Added labels may bring new tags, unless there is a class list."""
        classes = ClassList(**self._about["classes"])
        if not self._about["has_list"]:
            return ClassList(in_order(tags.union(classes.names)), named=classes.named)
        classes = edits.with_old_names(classes, sorted(tags))
        if strange := sorted(tags.difference(classes.names)):
            log.warning("the classes lack these tags of added labels: %s", quoted(strange, 200))
        return classes

    def _keys(self, row: Listing) -> bytes:
        """Returns its `_KEYS`. In class folders, the files of one picture are one image."""
        picture = self._packs.find(row.picture) if self._about["merges_copies"] else None
        image = xxhash.xxh3_128_digest(ascii(picture.content if picture else [row.name]).encode())
        return image + shuffled_place(row.name, self._memory.flags.get("seed", Annotations.seed))

    def _row(self, listings: list[tuple[int, Listing]]) -> Row:
        (change, first), rows, places = listings[0], [row for _, row in listings], self._places
        labels, unlisted = merge_labels(
            [({places[t]: v for t, v in r.labels if t in places}, r.unlisted or 0.0) for r in rows]
        )
        if self._memory.expands and self._old.parents:
            labels = self._old.with_ancestors(labels)
        groups = "\0".join(sorted({each for row in rows for each in row.group.split("\0") if each}))
        where = shown(self._changes[change].origin)
        item = Item(first.name, labels, unlisted, where, len(rows), None, groups, None)
        split = max((row.split for row in rows), key=SPLITS.index)
        return Row(item, split, self._packs.find(first.picture), listings)

    def _corrections(self, renamings: list[Renaming]) -> Iterator[tuple[Correction, Change]]:
        """Yields them for each image of their photo, from the earliest to the latest.

        The page's edits of the tags are replayed in between.
        """
        names, now = collections.defaultdict(list), {row.old: row.new for row in renamings}
        photos = {each.photo for decisions in self._made.values() for each in decisions}
        for row in self.rows if photos else ():
            for photo in photos.intersection(listing.photo for _, listing in row.listings):
                names[photo].append(row.item.name)
        for change in map(self._changes.__getitem__, self._made):
            details, origin = change.details, f"{shown(change.origin)} of {change.time}"
            present = functools.cache(
                functools.partial(_present_name, then=details.get("renamed", {}), now=now)
            )
            tags = list(map(present, details.get("tags", ())))
            self.tag_edits.apply(details.get("action", ""), tags, details.get("name", ""))
            for each in self._made[change.id]:
                tag, where = present(each.tag), f"{origin}, on {quoted(each.name, 200)}"
                parts = tuple(self.tag_edits.parts(tag)) if self.decided else ()
                for name in names.get(each.photo, ()):
                    yield Correction(name, tag, each.value, where, parts), change

    def decided_by(self, row: Row) -> dict[int, Change]:
        """Returns the latest correction or decision on each final class that has had one."""
        corrected = self.editor.corrected.get(row.item.name, {})
        return {index: self._origins[correction] for index, correction in corrected.items()}

    def origin(self, row: Row, index: int | None) -> Change:
        """Returns the change that last decided an image's label for a final class, or listed it."""
        if index is None:
            return self._changes[row.listings[0][0]]
        if correction := self.editor.corrected.get(row.item.name, {}).get(index):
            return self._origins[correction]
        names = self._old.names
        parts = {names[old] for old in self.editor.parts_of(index) if old < len(names)}
        naming = (c for c, listing in row.listings if parts.intersection(dict(listing.labels)))
        return self._changes[max(naming, default=row.listings[0][0])]

    def _split(self, rows: Spool[Row], sizes: dict[int, int]) -> StoredSplit:
        classes, tally, digest = self.editor.classes, Tally(), xxhash.xxh3_64()
        records, used = Spool[examples.Record](), collections.Counter[int]()
        index, (fingerprints, keys) = (
            np.empty(len(rows), INDEX_TYPE),
            np.empty((2, len(rows)), "u8"),
        )
        shards: dict[int, int] = {}
        for at, row in enumerate(progress(rows, desc="editing labels")):
            if not (picture := row.picture) or picture.pack not in sizes:
                cause = "lacks some small copies; fit again to make them"
                raise UserError(f"{self._packs.folder} {cause}")
            (item,) = self.editor.edited([row.item])
            name = item.name.encode(errors="backslashreplace").decode()
            labels = dict(sorted(item.labels.items()))
            record = examples.Record(name, b"", 0, 0, labels, item.unlisted, -1, item.group)
            records.append(record)
            tally.add(record)
            digest.update(ascii((picture.fingerprint, labels, item.unlisted)).encode())
            used[picture.pack] += 1
            index[at] = shards.setdefault(picture.pack, len(shards)), picture.offset, picture.length
            fingerprints[at], keys[at] = int(picture.fingerprint, 16), int(picture.key, 16)
        fields: dict[str, Any] = {name: getattr(classes, name) for name in _AS_IN_A_MANIFEST}
        manifest = Manifest(
            examples.POLYTAG,
            classes.names,
            [{"file": pack_name(p), "images": n, "bytes": sizes[p]} for p, n in used.items()],
            class_ids=classes.ids,
            source=self._store.token,
            shard_digests=[digest.hexdigest()],
            pixel_range=self._memory.copies.pixel_range,
            **fields | tally.manifest_fields(len(classes.names)),
        )
        is_one_group = self.decided and [*map(len, classes.one_of)] == [len(classes.names)]
        has_groups = classes.one_of and not is_one_group
        has_structure = has_groups or self._memory.expands or manifest.most_tags > 1
        manifest.single_label = self._about["single_label"] and not has_structure
        arrays = index, fingerprints, records, keys
        return StoredSplit(self._packs.folder, manifest, *arrays, *self._of_the_page(rows))

    def _of_the_page(self, rows: Spool[Row]) -> tuple[int, np.ndarray | None]:
        """Returns `StoredSplit.chosen` and `sampled`. Annotations may have gaps of their own."""
        classes, chosen = len(self.editor.classes.names), self._about.get("chosen", 0)
        if chosen or not self.decided:
            return chosen, np.ones(classes, bool) if chosen else None
        annotated, gaps = 0, np.zeros(len(self.tag_edits.names))
        for row in (r for r in rows if self._changes[r.listings[0][0]].kind != COLLECTION):
            own = np.full(len(self._old.names), row.item.unlisted)
            own[list(row.item.labels)] = list(row.item.labels.values())
            annotated, gaps[: len(own)] = annotated + 1, gaps[: len(own)] + (own < 0)
        most = (gaps[self.editor.parts_of(index)].max() for index in range(classes))
        return len(rows) - annotated, np.array([gap <= _MOST_GAPS * annotated for gap in most])

    def splits(self) -> dict[str, StoredSplit]:
        sizes, places = self._packs.sizes(), np.array([SPLITS.index(r.split) for r in self.rows])
        parts = {name: self.rows.take(np.flatnonzero(places == n)) for n, name in enumerate(SPLITS)}
        return {name: self._split(rows, sizes) for name, rows in parts.items() if rows}
