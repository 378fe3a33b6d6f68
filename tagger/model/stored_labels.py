"""A version's labels: its sources in the label store, merged, renamed and corrected.

No image is read for them.
"""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import xxhash

from polytag.data_processing.conversion.catalog import Item, merge_labels, shuffled_place
from polytag.data_processing.conversion.label_edits import Editor, LabelEdits
from polytag.data_processing.conversion.tag_census import in_order
from polytag.data_processing.readers.class_lists import ClassList
from polytag.data_processing.readers.edit_files import Correction, Renaming
from polytag.data_processing.readers.split_names import SPLITS
from polytag.data_processing.records import examples
from polytag.data_processing.records.manifest import INDEX_TYPE, Manifest
from polytag.data_processing.records.tally import Tally
from polytag.data_processing.sources.annotations import Annotations
from polytag.support.console import log, progress
from polytag.support.errors import UserError, quoted
from polytag.tagger.model.label_store import (
    ADDED,
    ANNOTATIONS,
    CORRECTIONS,
    DECIDED,
    RENAME,
    Change,
    LabelStore,
    Listing,
)
from polytag.tagger.model.memory import STORED, Memory, Source, shown
from polytag.tagger.model.small_copies import Packs, StoredPicture, StoredSplit, pack_name

_AS_IN_A_MANIFEST = ("named", "renumbered", "parents", "one_of")


class Row(NamedTuple):
    """An image with its labels as the sources have them."""

    item: Item
    split: str
    picture: StoredPicture | None
    listings: list[tuple[int, Listing]]  # Each with its change.


def stored_renamings(store: LabelStore, memory: Memory) -> list[Renaming]:
    changes = memory.changes(RENAME)
    return [Renaming(*row) for row in store.change(changes[-1]).details["rows"]] if changes else []


def waiting_decisions(store: LabelStore, memory: Memory) -> list[Source]:
    """Returns as one source, if there are any, those that were made since the last fit."""
    settled = {*memory.changes(), *memory.left_out}
    waiting = [change for change in store.changes_of(DECIDED) if change not in settled]
    return [Source(DECIDED, STORED, waiting)] if waiting else []


def _present_name(tag: str, then: dict[str, str], now: dict[str, str]) -> str:
    """A correction follows a tag that it knew by a new name, when `--rename` changes that name."""
    names = {now.get(old, old) for old, new in then.items() if new == tag}
    return (names.pop() or tag) if len(names) == 1 and tag not in now.values() else tag


class StoredLabels:
    """It has the images that have a small copy, or with `every` all that are listed."""

    def __init__(self, store: LabelStore, memory: Memory, every: bool = False) -> None:
        self._store, self._memory, self._packs = store, memory, Packs(store)
        self._changes = {number: store.change(number) for number in memory.changes()}
        self._about = self._changes[memory.changes(ANNOTATIONS)[-1]].details
        sources = memory.of_kind(ANNOTATIONS) + memory.of_kind(ADDED)
        pairs = (pair for source in sources for pair in store.listings(source.changes))
        listings = [pair for pair in progress(pairs, desc="labels") if every or pair[1].picture]
        flags, renamings = memory.flags, stored_renamings(store, memory)
        edits = LabelEdits(renamings, flags.get("min_count", 0), (), flags.get("one_of", ()))
        self._old = self._classes(edits, {tag for _, row in listings for tag, _ in row.labels})
        self._places = {name: index for index, name in enumerate(self._old.names)}
        self.rows = sorted(map(self._row, self._by_image(listings)), key=self._place)
        self._origins: dict[Correction, Change] = dict(self._corrections(renamings))
        edits = dataclasses.replace(edits, corrections=list(self._origins))
        self.editor = editor = Editor(edits, self._old, memory.expands)
        items = [row.item for row in self.rows]
        editor.choose_classes((row.item for row in self.rows if row.split == "train"), None)
        editor.match(lambda names: {name: name for name in names}, items)
        columns = self._about["columns"].items()
        editor.choose_groups({t: [self._places[n] for n in names] for t, names in columns}, items)

    def _classes(self, edits: LabelEdits, tags: set[str]) -> ClassList:
        """Added labels may bring new tags, unless there is a class list."""
        classes = ClassList(**self._about["classes"])
        if not self._about["has_list"]:
            return ClassList(in_order(tags.union(classes.names)), named=classes.named)
        classes = edits.with_old_names(classes, sorted(tags))
        if strange := sorted(tags.difference(classes.names)):
            log.warning("the classes lack these tags of added labels: %s", quoted(strange, 200))
        return classes

    def _by_image(self, listings: list[tuple[int, Listing]]) -> Iterable[list[tuple[int, Listing]]]:
        """In class folders, the files of one picture are one image."""
        found = collections.defaultdict(list)
        for change, row in listings:
            picture = self._packs.find(row.picture) if self._about["merges_copies"] else None
            found[picture.content if picture else (row.name,)].append((change, row))
        return found.values()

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

    def _place(self, row: Row) -> bytes:
        return shuffled_place(row.item.name, self._memory.flags.get("seed", Annotations.seed))

    def _corrections(self, renamings: list[Renaming]) -> Iterator[tuple[Correction, Change]]:
        """Yields them for each image of their photo, from the earliest to the latest."""
        names, now = collections.defaultdict(list), {row.old: row.new for row in renamings}
        for row in self.rows:
            for photo in {listing.photo for _, listing in row.listings}:
                names[photo].append(row.item.name)
        for change in map(self._changes.__getitem__, self._memory.changes(CORRECTIONS, DECIDED)):
            then = change.details.get("renamed", {})
            for each in self._store.decisions(change.id):
                tag = _present_name(each.tag, then, now)
                where = f"{shown(change.origin)} of {change.time}, on {quoted(each.name, 200)}"
                for name in names.get(each.photo, ()):
                    yield Correction(name, tag, each.value, where), change

    def origin(self, row: Row, index: int | None) -> Change:
        """Returns the change that last decided an image's label for a final class, or listed it."""
        if index is None:
            return self._changes[row.listings[0][0]]
        if correction := self.editor.corrected.get(row.item.name, {}).get(index):
            return self._origins[correction]
        parts = {self._old.names[old] for old in self.editor.parts_of(index)}
        naming = (c for c, listing in row.listings if parts.intersection(dict(listing.labels)))
        return self._changes[max(naming, default=row.listings[0][0])]

    def _split(self, rows: list[Row], sizes: dict[int, int]) -> StoredSplit:
        pictures = [row.picture for row in rows if row.picture and row.picture.pack in sizes]
        if len(pictures) < len(rows):
            raise UserError(f"{self._packs.folder} lacks some small copies; fit again to make them")
        classes, tally, digest, records = self.editor.classes, Tally(), xxhash.xxh3_64(), []
        for item, row in zip(self.editor.edited(row.item for row in rows), pictures, strict=True):
            name = item.name.encode(errors="backslashreplace").decode()
            labels = dict(sorted(item.labels.items()))
            records.append(examples.Record(name, b"", 0, 0, labels, item.unlisted, -1, item.group))
            tally.add(records[-1])
            digest.update(ascii((row.fingerprint, labels, item.unlisted)).encode())
        used = collections.Counter(picture.pack for picture in pictures)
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
        has_structure = classes.one_of or self._memory.expands or manifest.most_tags > 1
        manifest.single_label = self._about["single_label"] and not has_structure
        shards = dict(zip(used, itertools.count()))
        index = np.array([(shards[p.pack], p.offset, p.length) for p in pictures], INDEX_TYPE)
        hashes = np.array([(int(p.fingerprint, 16), int(p.key, 16)) for p in pictures], np.uint64)
        fingerprints, keys = np.ascontiguousarray(hashes.T)
        return StoredSplit(self._packs.folder, manifest, index, fingerprints, records, keys)

    def splits(self) -> dict[str, StoredSplit]:
        sizes, parts = self._packs.sizes(), {name: list[Row]() for name in SPLITS}
        for row in self.rows:
            parts[row.split].append(row)
        return {name: self._split(rows, sizes) for name, rows in parts.items() if rows}
