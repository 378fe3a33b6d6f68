"""Writes one split's shards so that any process can do any of them, once.

A shard is done when its receipt is in the work folder. Whoever finds all receipts there writes
the manifest and removes the work folder.
"""

import contextlib
import json
import math
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import xxhash

from polytag.data_processing.conversion.catalog import Item
from polytag.data_processing.conversion.earlier_output import PLAN, REJECTED_HEADER, SHARD_NAME
from polytag.data_processing.images.files import CleanImage, clean_image, read_file
from polytag.data_processing.images.formats import BadImage
from polytag.data_processing.images.pixel_range import Doubt, PixelRange, joined_doubts
from polytag.data_processing.readers.class_lists import ClassList
from polytag.data_processing.records import examples, tfrecord
from polytag.data_processing.records.fingerprints import fingerprint
from polytag.data_processing.records.manifest import (
    FINGERPRINTS,
    INDEX,
    INDEX_TYPE,
    MANIFEST,
    REJECTED,
    WORK_FOLDER,
    Manifest,
    read_manifest,
    write_manifest,
)
from polytag.data_processing.records.split import open_split
from polytag.data_processing.records.tally import Tally
from polytag.support import archives
from polytag.support.buckets import Location, requests_at_a_time
from polytag.support.console import progress
from polytag.support.errors import DamagedError, UserError, working_on
from polytag.support.files import atomic_open, atomic_table, entries, remove_tree, remove_unfinished
from polytag.support.json_formats import JsonFormat
from polytag.support.parallel import parallel_map

# Writing a shard takes time, and the machines of a job array have clocks of their own.
_CLOCK_SLACK_SECONDS = 3600
_RECEIPT = JsonFormat(
    "a receipt", 2, {"lengths": list, "digest": str}, editable=False, scratch=True
)


def default_shard_size(images: int) -> int:
    """Enough shards to occupy many cores. It must not depend on the machine."""
    return min(1024, max(32, math.ceil(images / 64)))


@dataclass(frozen=True)
class ShardJob:
    path: Location
    receipt: Location
    first_index: int
    items: list[Item]
    root: str
    layout: str
    class_num: int
    max_side: int
    pixel_range: PixelRange | None


def as_record(
    item: Item, index: int, root: str, max_side: int, pixel_range: PixelRange | None
) -> tuple[examples.Record, CleanImage]:
    """Reads and checks an item's image. Raises BadImage."""
    path = os.path.join(root, item.name)
    if item.problem:
        raise BadImage(item.problem)
    try:
        data = read_file(path) if item.data is None else item.data
        image = clean_image(data, max_side, pixel_range)
    except MemoryError:
        raise UserError(f"{path}: out of memory; fewer --workers need less") from None
    record = examples.Record(item.name, *image[:3], item.labels, item.unlisted, index, item.group)
    record.taken = image.taken
    return record, image


def write_shard(job: ShardJob) -> int:
    """Returns the number of images handled."""
    tally, lengths, rejected, merged, colour = Tally(), [], [], 0, False
    digest, fingerprints, doubts = xxhash.xxh3_64(), [], []
    with atomic_open(job.path, "wb") as stream:
        for index, item in enumerate(job.items, job.first_index):
            merged += item.listings - 1
            try:
                record, image = as_record(item, index, job.root, job.max_side, job.pixel_range)
            except BadImage as error:
                rejected.append(
                    (item.name.encode(errors="backslashreplace").decode(), str(error), item.where)
                )
                continue
            payload = examples.encode(record, job.layout, job.class_num)
            tfrecord.write_frame(stream, payload)
            lengths.append(len(payload))
            digest.update(payload)
            fingerprints.append(fingerprint(record.image))
            tally.add(record)
            if image.doubt:
                doubts.append((item.name, 1, *image.doubt))
            # Only arrays make a grey data set: a folder of photos may gain colour ones later.
            colour |= not image.grey or item.data is None
    receipt: dict[str, Any] = {
        "lengths": lengths,
        "rejected": rejected,
        "merged": merged,
        "colour": colour,
    }
    receipt |= {"digest": digest.hexdigest(), "tally": vars(tally)}
    if doubts:
        receipt["doubt"] = joined_doubts(doubts)
    _RECEIPT.write(
        job.receipt, receipt | {"fingerprints": np.array(fingerprints, "<u8").tobytes().hex()}
    )
    return len(job.items)


def _touched_since(path: str, moment: float) -> bool:
    try:
        status = archives.status(path)
    except (OSError, ValueError):
        return False  # The conversion's digest covers which files exist.
    return max(status.st_mtime_ns, status.st_ctime_ns) / 1e9 > moment


def has_edited_images(job: ShardJob, fingerprints: Sequence[int]) -> bool:
    """Says whether the files no longer give the `fingerprints` of the job's finished shard.

    They are read only if one has been touched since about the time that the shard was written.
    """
    moment = job.path.stat().st_mtime_ns / 1e9 - _CLOCK_SLACK_SECONDS
    paths = (os.path.join(job.root, item.name) for item in job.items if item.data is None)
    if not any(_touched_since(path, moment) for path in paths):
        return False
    found = []
    for item in job.items:
        with contextlib.suppress(BadImage):
            record, _ = as_record(item, 0, job.root, job.max_side, job.pixel_range)
            found.append(fingerprint(record.image))
    return found != list(fingerprints)


def _is_sound(shard: Location, digest: str) -> bool:
    """Reads a shard to its end. Version 1 has no `digest`, but each record has a checksum."""
    found = xxhash.xxh3_64()
    for frame in tfrecord.read_frames(shard):
        if frame.damage:
            return False
        found.update(frame.payload)
    return digest in ("", found.hexdigest())


def _blocks(stream: IO[bytes]) -> Iterator[bytes]:
    stream.seek(0)
    while block := stream.read(1 << 16):
        yield block


@dataclass
class SplitWriter:
    folder: Location
    images: int
    shard_size: int
    source: str

    @property
    def work(self) -> Location:
        return self.folder / WORK_FOLDER

    @property
    def shards(self) -> int:
        return math.ceil(self.images / self.shard_size)

    def shard(self, number: int) -> Location:
        return self.folder / f"part-{number:05d}-of-{self.shards:05d}.tfrecords"

    def receipt(self, number: int) -> Location:
        return self.work / f"{number}.json"

    def _read_receipt(self, number: int) -> dict[str, Any]:
        return _RECEIPT.read(self.receipt(number))

    def fingerprints(self, numbers: Iterable[int]) -> Iterator[list[int]]:
        """Yields those of each of these finished shards."""
        if self.is_complete():
            split = open_split(self.folder)
            sizes = [shard["images"] for shard in split.manifest.shards]
            parts = np.split(split.fingerprints(), np.cumsum(sizes))
            return (parts[number].tolist() for number in numbers)
        stored = (self._read_receipt(number)["fingerprints"] for number in numbers)
        return (np.frombuffer(bytes.fromhex(digits), "<u8").tolist() for digits in stored)

    def _is_done(self, number: int, verify: bool) -> bool:
        try:
            receipt, size = self._read_receipt(number), self.shard(number).stat().st_size
        except (FileNotFoundError, UserError):
            return False
        whole = size == sum(receipt["lengths"]) + tfrecord.FRAME_BYTES * len(receipt["lengths"])
        return whole and (not verify or _is_sound(self.shard(number), receipt["digest"]))

    def are_done(self, numbers: Sequence[int], verify: bool = False) -> Iterator[bool]:
        """With `verify`, a shard on a disk is read: it may have lain there for a long time."""
        receipts, verify = entries(self.work), verify and isinstance(self.folder, Path)
        return parallel_map(
            lambda number: self.receipt(number).name in receipts and self._is_done(number, verify),
            numbers,
            requests_at_a_time(self.folder),
        )

    def is_complete(self) -> bool:
        try:
            return read_manifest(self.folder).source == self.source
        except (OSError, UserError):
            return False

    def verify(self, shards: range) -> None:
        """Raises UserError if a complete split, or one of these shards of it, has been damaged."""
        split = open_split(self.folder)
        digests, files = split.manifest.shard_digests, split.files
        if digests:
            split.fingerprints()
        if not isinstance(self.folder, Path):  # A bucket keeps checksums of its own.
            return
        for number in progress(shards, desc="verifying", unit="shard"):
            if not _is_sound(files[number], digests[number] if digests else ""):
                cause = "its records do not match their checksums"
                raise DamagedError(files[number], cause, "convert again with --overwrite")

    def is_planned(self) -> bool:
        """Whether the folder holds this conversion, unfinished."""
        try:
            return self.source.encode() in (self.folder / PLAN).read_bytes()
        except FileNotFoundError:
            return False

    def begin(self) -> None:
        if not self.is_complete():
            if (self.folder / PLAN).exists() and not self.is_planned():
                remove_tree(self.work)  # Another conversion that got no further than its plan.
            with atomic_open(self.folder / PLAN) as stream:
                json.dump({"source": self.source}, stream)

    def _receipts(self) -> Iterator[dict[str, Any]]:
        return parallel_map(self._read_receipt, range(self.shards), requests_at_a_time(self.folder))

    def write_rejected(self) -> tuple[int, str]:
        """Returns the number of rejected images and the first one's reason."""
        count, example = 0, ""
        with atomic_table(self.folder / REJECTED, *REJECTED_HEADER, tabs=True) as write:
            for receipt in self._receipts():
                for row in receipt["rejected"]:
                    write(*row)
                    count, example = count + 1, example or f"{row[0]}: {row[1]}"
        return count, example

    def forget_rejections(self) -> None:
        """So that the next run tries those images again, once the user has mended them."""
        for number, receipt in enumerate(self._receipts()):
            if receipt["rejected"]:
                self.receipt(number).unlink()

    def finish(
        self, classes: ClassList, layout: str, single_label: bool, pixel_range: PixelRange | None
    ) -> list[Doubt]:
        """Writes the manifest, and returns the shards' doubts."""
        with (
            working_on(tempfile.gettempdir()),
            tempfile.TemporaryFile() as index,
            tempfile.TemporaryFile() as fingerprints,
        ):
            manifest, doubts = self._summed(classes, layout, index, fingerprints)
            # A correction may have given an image a second label.
            manifest.single_label = single_label and manifest.most_tags < 2
            manifest.pixel_range = pixel_range
            write_manifest(self.folder, manifest, _blocks(index), _blocks(fingerprints))
        return doubts

    def _summed(
        self, classes: ClassList, layout: str, index: IO[bytes], fingerprints: IO[bytes]
    ) -> tuple[Manifest, list[Doubt]]:
        """Adds up the receipts. What they have for each image goes to the two files."""
        tally, shards, colour, doubts, digests = Tally(), [], False, [], []
        counts = dict.fromkeys(("kept", "merged", "rejected"), 0)
        for number, receipt in enumerate(self._receipts()):
            lengths = np.array(receipt["lengths"], np.int64)
            framed, rows = lengths + tfrecord.FRAME_BYTES, np.zeros(len(lengths), INDEX_TYPE)
            rows["shard"], rows["length"] = number, lengths
            rows["offset"] = framed.cumsum() - framed
            index.write(rows.tobytes())
            shards.append(
                {"file": self.shard(number).name, "images": len(rows), "bytes": int(framed.sum())}
            )
            tally.merge(Tally.from_json(receipt["tally"]))
            fingerprints.write(bytes.fromhex(receipt["fingerprints"]))
            digests.append(receipt["digest"])
            colour |= receipt["colour"]
            doubts += [receipt["doubt"]] if "doubt" in receipt else []
            counts["kept"] += len(rows)
            counts["merged"] += receipt["merged"]
            counts["rejected"] += len(receipt["rejected"])
        manifest = Manifest(
            layout,
            classes.names,
            shards,
            channels=3 if colour else 1,
            named=classes.named,
            renumbered=classes.renumbered,
            class_ids=classes.ids,
            parents=classes.parents,
            one_of=classes.one_of,
            counts={"listed": sum(counts.values())} | counts,
            source=self.source,
            shard_digests=digests,
            **tally.manifest_fields(len(classes.names)),
        )
        return manifest, doubts

    def tidy(self) -> None:
        """After the manifest is written: removes the work folder and what killed runs left."""
        remove_tree(self.work)
        remove_unfinished(
            self.folder, "|".join((SHARD_NAME, MANIFEST, INDEX, FINGERPRINTS, REJECTED))
        )
