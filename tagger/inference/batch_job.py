"""Runs a tagger over any number of pictures: in parts, shared among tasks, and resumably."""

import collections
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from polytag.data_processing.conversion.shard_writer import default_shard_size
from polytag.data_processing.sources.pictures import Picture, Pictures
from polytag.support.console import log, progress
from polytag.tagger.inference.batches import Batches, Predicted
from polytag.tagger.inference.result_pieces import Note, Pieces, sound_note
from polytag.tagger.inference.runtime import Runtime

_PART_MULTIPLE = 32  # The default batch, so that parts do not end in a short one.


@dataclass
class BatchJob:
    """`encode` turns a batch into its bytes of the result."""

    runtime: Runtime
    batches: Batches
    pictures: Pictures
    encode: Callable[[Predicted], bytes]

    def __post_init__(self) -> None:
        # It must not depend on the machine or the number of tasks.
        size = default_shard_size(self.pictures.total)
        self._part_size = _PART_MULTIPLE * math.ceil(size / _PART_MULTIPLE)
        self._failures: dict[int, list[tuple[str, str]]] = collections.defaultdict(list)

    def _batches(self, pictures: Iterable[Picture]) -> Iterator[Predicted]:
        def note(picture: Picture, reason: str) -> None:
            self._failures[picture.part].append((picture.name, reason))

        return replace(self.batches, unreadable=note).predict(self.runtime, pictures)

    def _unreadable(self, part: int) -> list[tuple[str, str]]:
        return self._failures.pop(part, [])

    def straight(self) -> Iterator[bytes | Note]:
        """Yields the whole result as it is made, for a pipe."""
        with progress(total=self.pictures.total, desc="images") as bar:
            for batch in self._batches(self.pictures):
                yield self.encode(batch)
                yield Note(len(batch.pictures), self._unreadable(0))
                bar.update(len(batch.pictures))
        yield Note(0, self._unreadable(0))

    def make_pieces(self, pieces: Pieces, task: int, tasks: int) -> dict[int, Path]:
        """Makes those of this task's pieces that are missing. Returns all of its own, by number."""
        size, total = self._part_size, self.pictures.total
        share = sum(min(size, total - start) for start in range(task * size, total, tasks * size))
        own: dict[int, Path] = {}
        begun: collections.deque[tuple[int, int]] = collections.deque()  # Numbers and sizes.
        kept = 0

        def missing() -> Iterator[Picture]:
            nonlocal kept
            for number, part in enumerate(self.pictures.in_parts(size)):
                if number % tasks != task:
                    continue
                own[number] = pieces.path(number, self.pictures.stamp(part))
                if sound_note(own[number]):
                    kept += len(part)
                    bar.update(len(part))
                else:
                    begun.append((number, len(part)))
                    yield from (replace(each, part=number) for each in self.pictures.look_up(part))

        def finish(number: int, count: int, batches: Iterable[Predicted]) -> None:
            def note() -> Note:
                return Note(count - len(unreadable := self._unreadable(number)), unreadable)

            pieces.write(own[number], map(self.encode, batches), note)
            bar.update(count)

        with progress(total=share, desc="images") as bar:
            by_part = itertools.groupby(self._batches(missing()), lambda b: b.pictures[0].part)
            for number, batches in by_part:
                while begun[0][0] != number:  # None of its pictures could be read.
                    finish(*begun.popleft(), ())
                finish(*begun.popleft(), batches)
            while begun:
                finish(*begun.popleft(), ())
        if kept:
            log.info("%d of the %d images were done already", kept, share)
        return own

    def all_pieces(self, pieces: Pieces, own: dict[int, Path]) -> list[Path] | None:
        """Returns all pieces in their order, or None while other tasks are at work."""
        count = math.ceil(self.pictures.total / self._part_size)
        if len(own) >= count:
            return list(own.values())
        if len(list(pieces.folder.glob("[0-9]*-*"))) < count:
            return None
        paths = []
        for number, part in enumerate(self.pictures.in_parts(self._part_size)):
            paths.append(own.get(number) or pieces.path(number, self.pictures.stamp(part)))
            if not paths[-1].exists():
                return None
        return paths
