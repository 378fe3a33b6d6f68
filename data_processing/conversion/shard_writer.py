"""Writes one split's shards so that any process can do any of them, once.

A shard is done when its receipt is in the work folder. Whoever finds all receipts there writes
the manifest and removes the work folder.
"""

import json
import math
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from polytag.data_processing.conversion.catalog import Item
from polytag.data_processing.image_files import BadImage, clean_image, read_file
from polytag.data_processing.readers.class_lists import ClassList
from polytag.data_processing.records import examples, tfrecord
from polytag.data_processing.records.manifest import (
    INDEX,
    INDEX_TYPE,
    MANIFEST,
    REJECTED,
    WORK_FOLDER,
    Manifest,
    read_manifest,
    write_manifest,
)
from polytag.data_processing.records.split import shard_files
from polytag.data_processing.records.tally import Tally
from polytag.support.errors import UserError
from polytag.support.files import PARTIAL, atomic_open, atomic_table, write_json


def default_shard_size(images: int) -> int:
    """Enough shards to occupy many cores. It must not depend on the machine."""
    return min(1024, max(32, math.ceil(images / 64)))


@dataclass(frozen=True)
class ShardJob:
    path: Path
    receipt: Path
    first_index: int
    items: list[Item]
    root: str
    layout: str
    class_num: int
    max_side: int


def write_shard(job: ShardJob) -> int:
    """Returns the number of images handled."""
    tally, lengths, rejected, merged, colour = Tally(), [], [], 0, False
    with atomic_open(job.path, "wb") as stream:
        for index, item in enumerate(job.items, job.first_index):
            merged += item.listings - 1
            try:
                data = (
                    read_file(os.path.join(job.root, item.name)) if item.data is None else item.data
                )
                image = clean_image(data, job.max_side)
            except BadImage as error:
                rejected.append(
                    (item.name.encode(errors="backslashreplace").decode(), str(error), item.where)
                )
                continue
            record = examples.Record(item.name, *image[:3], item.labels, item.unlisted, index)
            payload = examples.encode(record, job.layout, job.class_num)
            tfrecord.write_frame(stream, payload)
            lengths.append(len(payload))
            tally.add(record)
            # Only arrays make a grey data set: a folder of photos may gain colour ones later.
            colour |= not image.grey or item.data is None
    receipt = {"lengths": lengths, "rejected": rejected, "merged": merged, "colour": colour}
    with atomic_open(job.receipt) as stream:
        json.dump(receipt | {"tally": vars(tally)}, stream)
    return len(job.items)


@dataclass
class SplitWriter:
    folder: Path
    images: int
    shard_size: int
    source: str

    @property
    def work(self) -> Path:
        return self.folder / WORK_FOLDER

    @property
    def shards(self) -> int:
        return math.ceil(self.images / self.shard_size)

    def shard(self, number: int) -> Path:
        return self.folder / f"part-{number:05d}-of-{self.shards:05d}.tfrecords"

    def receipt(self, number: int) -> Path:
        return self.work / f"{number}.json"

    def is_done(self, number: int) -> bool:
        return self.receipt(number).exists() and self.shard(number).exists()

    def is_complete(self) -> bool:
        try:
            manifest = read_manifest(self.folder)
            sizes = [
                (self.folder / s["file"]).stat().st_size == s["bytes"] for s in manifest.shards
            ]
        except (OSError, UserError):
            return False
        return manifest.source == self.source and all(sizes)

    def _planned_source(self) -> str | None:
        plan = self.work / "plan.json"
        return json.loads(plan.read_text())["source"] if plan.exists() else None

    def _own_files(self) -> list[Path]:
        named = [self.folder / name for name in (MANIFEST, INDEX, REJECTED)]
        return [path for path in named if path.exists()] + shard_files(self.folder)

    def check(self, overwrite: bool) -> None:
        if self.folder.exists() and not self.folder.is_dir():
            raise UserError(f"{self.folder} is a file, not a folder")
        if overwrite or not self.folder.exists() or self.is_complete():
            return
        planned = self._planned_source()
        if planned not in (None, self.source):
            raise UserError(
                f"{self.folder} holds an unfinished conversion of other input or with other "
                "flags; --overwrite starts again"
            )
        if planned is None and self._own_files() and not self.is_complete():
            raise UserError(f"{self.folder} already holds records; --overwrite replaces them")

    def begin(self, overwrite: bool) -> None:
        if overwrite and self.folder.exists() and self._planned_source() != self.source:
            self.work.mkdir(exist_ok=True)  # Marks the folder unfinished while it is cleared.
            for path in (*self._own_files(), *self.work.iterdir()):
                path.unlink()
        if not self.is_complete():
            write_json(self.work / "plan.json", {"source": self.source})

    def _receipts(self) -> Any:
        return (json.loads(self.receipt(n).read_text()) for n in range(self.shards))

    def write_rejected(self) -> tuple[int, str]:
        """Returns the number of rejected images and the first one's reason."""
        count, example = 0, ""
        with atomic_table(
            self.folder / REJECTED, "name", "reason", "listed_at", tabs=True
        ) as write:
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

    def finish(self, classes: ClassList, layout: str, single_label: bool) -> None:
        tally, shards, colour = Tally(), [], False
        counts = dict.fromkeys(("kept", "merged", "rejected"), 0)
        index = np.zeros(self.images, INDEX_TYPE)
        for number, receipt in enumerate(self._receipts()):
            lengths = np.array(receipt["lengths"], np.int64)
            framed = lengths + tfrecord.FRAME_BYTES
            rows = index[counts["kept"] : counts["kept"] + len(lengths)]
            rows["shard"], rows["offset"], rows["length"] = (
                number,
                framed.cumsum() - framed,
                lengths,
            )
            shards.append(
                {"file": self.shard(number).name, "images": len(rows), "bytes": int(framed.sum())}
            )
            tally.merge(Tally.from_json(receipt["tally"]))
            colour |= receipt["colour"]
            counts["kept"] += len(rows)
            counts["merged"] += receipt["merged"]
            counts["rejected"] += len(receipt["rejected"])
        manifest = Manifest(
            layout,
            classes.names,
            shards,
            channels=3 if colour else 1,
            single_label=single_label,
            named=classes.named,
            class_ids=classes.ids,
            parents=classes.parents,
            counts={"listed": sum(counts.values())} | counts,
            source=self.source,
            **tally.manifest_fields(len(classes.names)),
        )
        write_manifest(self.folder, manifest, index[: counts["kept"]])

    def tidy(self) -> None:
        """After the manifest is written: removes the work folder and what killed runs left."""
        shutil.rmtree(self.work, ignore_errors=True)
        for path in self.folder.glob(f".*{PARTIAL}"):
            path.unlink(missing_ok=True)
