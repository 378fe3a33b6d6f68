"""Reads the records in a released fit's folder, which has no other memory of its labels."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from polytag.data_processing.readers.base import Entry, Reader
from polytag.data_processing.readers.class_lists import ClassList
from polytag.data_processing.readers.read_options import ReadOptions
from polytag.data_processing.readers.split_names import SPLITS
from polytag.data_processing.records.split import holds_records, open_split


class _RecordsReader(Reader):
    holds_images = True

    def keeps_splits(self) -> bool:
        return True

    def entries(self) -> Iterator[Entry]:
        for name in (name for name in SPLITS if holds_records(self.path / name)):
            listed = (split := open_split(self.path / name)).manifest
            self.single_label = listed.single_label
            about = listed.class_ids, listed.parents, listed.named, listed.renumbered
            self.classes = ClassList(listed.classes, *about)
            for each in split.read():
                labels = [(listed.classes[index], value) for index, value in each.labels.items()]
                where = str(split.folder)
                yield Entry(
                    each.name, [*labels], where, each.unlisted, each.group, each.image, name
                )


class ReleasedRecords(NamedTuple):
    """It serves as `Annotations.in_memory`."""

    folder: Path

    def open(self, options: ReadOptions) -> tuple[str, Reader]:
        return "records", _RecordsReader(self.folder, options)
