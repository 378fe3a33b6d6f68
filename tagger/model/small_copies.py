"""The small copies of a fit's photos, and the split that joins them with their labels.

The copies lie in packs, which are shards of records without labels. All versions share them, and
the label store has the place of each.
"""

import dataclasses
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from polytag.data_processing.images.small_copy import SmallCopy
from polytag.data_processing.records import examples, tfrecord
from polytag.data_processing.records.examples import Record
from polytag.data_processing.records.fingerprints import fingerprint
from polytag.data_processing.records.manifest import INDEX_TYPE, unlabelled_manifest
from polytag.data_processing.records.scan import SKIP_HINT
from polytag.data_processing.records.split import Split, write_split
from polytag.support.console import progress
from polytag.support.errors import UserError
from polytag.support.files import atomic_open, entries, remove_unfinished
from polytag.support.spool import Spool
from polytag.tagger.model.label_store import LabelStore

COPIES_FOLDER, PACK_NAME = "small_copies", re.compile(r"pack-(\d{6,})\.tfrecords")


def pack_name(number: int) -> str:
    return f"pack-{number:06d}.tfrecords"


class StoredPicture(NamedTuple):
    """A row of the store's `pictures`. The two hashes are in hexadecimal."""

    picture: str  # The digest of its file, and of the settings that it was made with.
    content: str
    fingerprint: str
    key: str  # Of the copy's bytes, for the feature cache.
    pack: int
    offset: int
    length: int


def as_split(folder: Path, pictures: Sequence[StoredPicture]) -> Split:
    """Returns these small copies as images without labels. They are known by their `key`."""
    packs = {pack: at for at, pack in enumerate(dict.fromkeys(each.pack for each in pictures))}
    shards = [{"file": pack_name(pack)} for pack in packs]
    listed = unlabelled_manifest(shards)
    index = np.array([(packs[p.pack], p.offset, p.length) for p in pictures], INDEX_TYPE)
    return Split(folder, listed, index, np.array([int(p.key, 16) for p in pictures], np.uint64))


class Packs:
    def __init__(self, store: LabelStore) -> None:
        self.store, self.folder = store, store.path.parent / COPIES_FOLDER

    def find(self, picture: str) -> StoredPicture | None:
        row = self.store.query("SELECT * FROM pictures WHERE picture = ?", picture).fetchone()
        return row and StoredPicture(*row)

    def sizes(self) -> dict[int, int]:
        """Returns the bytes of each pack that is there whole."""
        listed = self.store.query("SELECT * FROM packs").fetchall()
        found = {name: path.stat().st_size for name, path in entries(self.folder).items()}
        return {pack: size for pack, size in listed if found.get(pack_name(pack)) == size}

    def keep(self, packs: Iterable[int] | None = None) -> None:
        """Removes all others, with what the store says of their pictures. None keeps the whole.

        The transaction keeps it apart from another program's `add`.
        """
        among = "pack NOT IN (SELECT value FROM json_each(?))"
        with self.store.transaction():
            kept = set(self.sizes() if packs is None else packs)
            if len(kept) < self.store.value("SELECT COUNT(*) FROM packs"):
                for table in ("pictures", "packs"):
                    self.store.query(f"DELETE FROM {table} WHERE {among}", str(sorted(kept)))
            remove_unfinished(self.folder)
            for name, path in entries(self.folder).items():
                if (match := PACK_NAME.fullmatch(name)) and int(match[1]) not in kept:
                    path.unlink()

    def add(self, copies: dict[str, SmallCopy]) -> None:
        """Writes a pack of these pictures. Call it within a transaction."""
        stream, number = io.BytesIO(), self.store.insert("packs", None, 0)
        for picture, copy in copies.items():
            record = Record("", copy.data, copy.height, copy.width, taken=copy.taken)
            payload = examples.encode(record, examples.POLYTAG, 0)
            hashes = (f"{each:x}" for each in (copy.fingerprint, fingerprint(copy.data)))
            place = number, stream.tell(), len(payload)
            self.store.insert("pictures", picture, copy.content, *hashes, *place)
            tfrecord.write_frame(stream, payload)
        self.store.insert("packs", number, stream.tell())
        with atomic_open(self.folder / pack_name(number), "wb") as file:
            file.write(stream.getbuffer())


@dataclass
class StoredSplit(Split):
    """Its shards are packs, and its fingerprints those of the photos at their full size."""

    records: Spool[Record] = field(default_factory=Spool)  # They have the labels, and no images.
    keys: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))
    chosen: int = 0  # So many images of the whole split were chosen on the labelling page.
    sampled: np.ndarray | None = None  # A mask of the classes whose unknown labels are due to it.

    def subset(self, positions: np.ndarray) -> "StoredSplit":
        records = self.records.take(positions)
        parts = {"index": self.index[positions], "scanned": self.fingerprints()[positions]}
        return dataclasses.replace(self, records=records, keys=self.keys[positions], **parts)

    def feature_keys(self) -> np.ndarray:
        return self.keys

    def read(self, positions: Iterable[int] | None = None) -> Iterator[Record]:
        chosen = range(len(self)) if positions is None else list(positions)
        try:
            for at, copy in zip(chosen, super().read(chosen), strict=True):
                own = self.records[at]
                labels = {name: getattr(own, name) for name in ("labels", "unlisted", "group")}
                yield dataclasses.replace(copy, name=own.name, **labels)
        except UserError as error:
            raise UserError(f"{error}; delete that file, and fit again") from None

    def read_labels(self, positions: Iterable[int] | None = None) -> Iterator[Record]:
        return iter(self.records if positions is None else map(self.records.__getitem__, positions))

    def explain_failure(self, message: str) -> str:
        return super().explain_failure(message).replace(SKIP_HINT, "delete it, and fit again")

    def as_records(self, path: Path) -> Split:
        """Writes its images with their labels to one shard, from which the trainer can learn."""
        records = progress(self.read(), total=len(self), desc="records")
        written = write_split(path, records, self.manifest)
        return dataclasses.replace(written, scanned=self.fingerprints())
