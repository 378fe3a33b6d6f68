"""Has the teacher score photos, part by part, for as long as it has time and room."""

import dataclasses
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from polytag.data_processing.images.formats import BadImage
from polytag.data_processing.images.small_copy import USUAL_SIDE, CopySettings, small_copy
from polytag.data_processing.records.examples import Record
from polytag.data_processing.records.fingerprints import shared
from polytag.data_processing.records.labels import UNKNOWN
from polytag.data_processing.records.manifest import unlabelled_manifest
from polytag.data_processing.records.split import Split, write_split
from polytag.data_processing.sources.picture import Picture
from polytag.data_processing.sources.pictures import Pictures
from polytag.support.arrays import as_halves, evenly
from polytag.support.console import log, progress
from polytag.support.errors import quoted
from polytag.support.machine_limits import affordable, cores
from polytag.support.parallel import parallel_map
from polytag.tagger.fit.budget import Budget
from polytag.tagger.fit.distillation.teacher import TIME_SHARE, IsLate, Teacher
from polytag.tagger.fit.features import fair_order

_MOST_IMAGES, _MOST_BYTES = 1_000_000, 4 << 30  # The bytes are those of the teacher's outputs.
_FIRST_PART, _LARGEST_PART = 256, 8192
_HELD_OUT_SHARE = 0.3  # Of the time, the most for the held-out photos.


def _never() -> bool:
    return False


class Part(NamedTuple):
    images: Split  # With the fingerprints of the photos at their full size.
    groups: np.ndarray
    logits: np.ndarray
    features: np.ndarray

    def take(self, rows: np.ndarray) -> "Part":
        return Part(self.images.subset(rows), *(each[rows] for each in self[1:]))


class TeacherPass:
    """It keeps small copies of unlabelled photos in `folder`, until `remove_copies`."""

    def __init__(self, teacher: Teacher, folder: Path, budget: Budget) -> None:
        self._teacher, self._folder, about = teacher, folder, teacher.description
        self._start, self._seconds = time.monotonic(), TIME_SHARE * budget.left
        self._known, self._room = teacher.known_photos(), affordable(_MOST_BYTES)
        self._copies = CopySettings(max(USUAL_SIDE, about.preprocessing.size), 0, about.pixel_range)
        self._written: list[Path] = []
        self._has_enough: IsLate = _never
        self.problems: list[str] = []

    def _scored(self, images: Split, fingerprints: np.ndarray, groups: np.ndarray) -> Part:
        rows, *outputs = self._teacher.outputs(images, self._has_enough)
        halves = [as_halves(each) for each in outputs]
        self._room -= sum(each.nbytes for each in halves)
        images = dataclasses.replace(images.subset(rows), scanned=fingerprints[rows])
        return Part(images, groups[rows], *halves)

    def _in_parts(self, order: np.ndarray, title: str, share: float = 1.0) -> Iterator[np.ndarray]:
        """The first parts are small, so that little is read which the teacher has no time for."""
        start, size, deadline = 0, _FIRST_PART, self._start + share * self._seconds
        with progress(total=len(order), desc=title) as bar:
            while start < len(order) and not self._has_enough():
                yield np.sort(part := order[start : start + size])
                start, size = start + len(part), min(2 * size, _LARGEST_PART)
                self._has_enough = lambda: time.monotonic() > deadline or self._room <= 0
                bar.update(len(part))
        if start < len(order):
            log.info("%s: the teacher's time or room ends before all %d", title, len(order))

    def held_out(self, photos: Split, groups: np.ndarray) -> Iterator[Part]:
        """Its first part is never late, and nor is the first to learn from, which follows."""
        for rows in self._in_parts(fair_order(photos), "held-out photos", _HELD_OUT_SHARE):
            images = photos.subset(rows)
            yield self._scored(images, images.fingerprints(), groups[rows])
        self._has_enough = _never

    def own(self, photos: Split) -> Iterator[Part]:
        for rows in self._in_parts(fair_order(photos)[:_MOST_IMAGES], "the teacher's photos"):
            images = photos.subset(rows)
            yield self._scored(images, images.fingerprints(), images.fingerprints())

    def _copy(self, picture: Picture) -> tuple[Record, int] | None:
        try:
            copy = small_copy(picture.content(), self._copies)
        except BadImage as error:
            self.problems.append(f"{quoted(picture.name)}: {error}")
            return None
        record = Record("", copy.data, copy.height, copy.width, unlisted=UNKNOWN, taken=copy.taken)
        return record, copy.fingerprint

    def _new_photos(self, pictures: Iterable[Picture], readers: int) -> tuple[Split, np.ndarray]:
        """Returns the copies of those that have not come before, and the photos' fingerprints."""
        hashes: list[int] = []

        def records() -> Iterator[Record]:
            for record, fingerprint in filter(None, parallel_map(self._copy, pictures, readers)):
                hashes.append(fingerprint)
                yield record

        self._written.append(self._folder / f"part-{len(self._written)}.tfrecords")
        copies = write_split(self._written[-1], records(), unlabelled_manifest())
        firsts = np.sort(np.unique(found := np.array(hashes, np.uint64), return_index=True)[1])
        rows = firsts[~shared(found[firsts], self._known)]
        self._known = np.concatenate([self._known, found[rows]])
        return copies.subset(rows), found[rows]

    def unlabelled(self, pictures: Pictures) -> Iterator[Part]:
        places = set(evenly(np.arange(pictures.total), _MOST_IMAGES).tolist())
        entries = [entry for at, entry in enumerate(pictures.entries()) if at in places]
        # Any beginning of this order is a fair sample.
        order = np.random.default_rng(0).permutation(len(entries))
        for rows in self._in_parts(order, "--images"):
            part = pictures.look_up([entries[at] for at in rows])
            images, fingerprints = self._new_photos(part, max(pictures.readers, cores()))
            if len(images):
                yield self._scored(images, fingerprints, fingerprints)

    def remove_copies(self) -> None:
        for path in self._written:
            path.unlink()
