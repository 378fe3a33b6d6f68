"""Which image comes when. A pure function of the seed, the epoch and the global batch.

An epoch is a table with a row per step and a column (a lane) per place in the global batch.
Blocks of consecutive records are permuted and laid down the lanes, and mixed within windows of a
few rows. A worker owns whole lanes, so it reads little but its own records, and the table is the
same for any number of workers. Any step is found without reading anything.
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import numpy as np

RECORDS_PER_READ = 32
# Fewer blocks in a window would mix badly, and more groups would cut more blocks in two.
_LEAST_BLOCKS_PER_WINDOW, _BLOCKS_PER_GROUP, _MOST_GROUPS = 16, 4, 64
# Where an epoch keeps a smaller share of the images, whole blocks would mostly be waste.
_LEAST_SHARE_FOR_BLOCKS = 0.25


class Window(NamedTuple):
    """Images that are read together, in the order of their delivery."""

    positions: np.ndarray
    valid: np.ndarray  # False for the repeats that fill an epoch's last batch.
    epoch: int
    # The bounds of blocks that are to be read whole. None: only the images themselves are read.
    blocks: np.ndarray | None = None


def _filled(table: np.ndarray, sequence: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Adds a last row with the rest of `sequence`, and repeats that are marked as not valid."""
    full, lanes = table.shape
    if extra := len(sequence) - table.size:
        last = np.concatenate([sequence[-extra:], np.resize(sequence, lanes - extra)])
        table = np.vstack([table, last])
    valid = np.ones(table.shape, bool)
    valid[full:, extra:] = False
    return table, valid


@dataclass(frozen=True)
class Order:
    """Each lane has blocks of its own, which are the shorter the larger the batch is.

    It is the order of data in memory, and of the runs on records that began with it.
    """

    name: ClassVar[str] = "lanes"
    images: int
    batch_size: int
    seed: int
    shuffle_buffer: int

    @property
    def rows_per_window(self) -> int:
        return max(1, self.shuffle_buffer // self.batch_size)

    def tops(self, steps: int) -> list[int]:
        """The first row of each window, in a table of that many."""
        return list(range(0, steps, self.rows_per_window))

    def read_blocks(self, keep: np.ndarray | None) -> np.ndarray | None:
        """`Window.blocks`."""
        return None

    def table(self, epoch: int, keep: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Positions and validity, both [steps, batch]. `keep` masks the images to use."""
        random = np.random.RandomState([self.seed, epoch])  # NumPy keeps this stream stable.
        lanes, depth = self.batch_size, self.rows_per_window
        block = max(1, min(depth // 2, self.images // (16 * lanes)))
        starts = random.permutation(-(-self.images // block)) * block
        sequence = (starts[:, None] + np.arange(block)).ravel()
        sequence = sequence[sequence < self.images]
        if keep is not None:
            sequence = sequence[keep[sequence]]
        full = len(sequence) // lanes
        table = sequence[: full * lanes].reshape(lanes, full).T.copy()
        for top in range(0, full, depth):
            rows = table[top : top + depth]
            rows[:] = np.take_along_axis(rows, random.rand(*rows.shape).argsort(0), 0)
        return _filled(table, sequence)


@dataclass(frozen=True)
class BlockOrder(Order):
    """Groups of lanes share their blocks, so that reads are long whatever the batch is.

    `stretches` has the first position of each stretch of records that follow each other in a file.
    """

    name: ClassVar[str] = "blocks"
    stretches: np.ndarray = field(compare=False)

    @functools.cached_property
    def _bounds(self) -> np.ndarray:
        """Each stretch is cut evenly, into as many blocks as can have the least length."""
        least = min(RECORDS_PER_READ, max(1, self.shuffle_buffer // _LEAST_BLOCKS_PER_WINDOW))
        lengths = np.diff(self.stretches, append=self.images)
        counts = np.maximum(1, lengths // least)
        owner = np.repeat(np.arange(len(counts)), counts)
        number = np.arange(len(owner)) - (counts.cumsum() - counts)[owner]
        starts = self.stretches[owner] + number * lengths[owner] // counts[owner]
        return np.append(starts, self.images)

    @property
    def _groups(self) -> int:
        most = min(_MOST_GROUPS, self.shuffle_buffer // (_BLOCKS_PER_GROUP * RECORDS_PER_READ))
        return max(count for count in range(1, max(1, most) + 1) if self.batch_size % count == 0)

    def tops(self, steps: int) -> list[int]:
        """The windows are equally deep, since a short last one would have few blocks to mix."""
        count = -(-steps // self.rows_per_window)
        return [steps * number // count for number in range(count)]

    def read_blocks(self, keep: np.ndarray | None) -> np.ndarray | None:
        return self._bounds if keep is None or keep.mean() >= _LEAST_SHARE_FOR_BLOCKS else None

    def _sequence(self, random: np.random.RandomState) -> np.ndarray:
        if self.images <= self.shuffle_buffer:
            return random.permutation(self.images)
        blocks = random.permutation(len(self._bounds) - 1)
        starts, lengths = self._bounds[blocks], np.diff(self._bounds)[blocks]
        return np.repeat(starts - (lengths.cumsum() - lengths), lengths) + np.arange(self.images)

    def table(self, epoch: int, keep: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        random = np.random.RandomState([self.seed, epoch])
        sequence, lanes, groups = self._sequence(random), self.batch_size, self._groups
        if keep is not None:
            sequence = sequence[keep[sequence]]
        full, width = len(sequence) // lanes, lanes // groups
        by_group = sequence[: full * lanes].reshape(groups, full * width).copy()
        for top, bottom in itertools.pairwise([*self.tops(-(-len(sequence) // lanes)), full]):
            cells = by_group[:, top * width : bottom * width]
            cells[:] = np.take_along_axis(cells, random.rand(*cells.shape).argsort(1), 1)
        table = by_group.reshape(groups, full, width).swapaxes(0, 1).reshape(full, lanes)
        return _filled(table, sequence)


@dataclass(frozen=True)
class Share:
    """One worker's part of an order, from `skip_steps` into `epoch` onwards, without end."""

    order: Order
    epoch: int = 0
    skip_steps: int = 0
    worker: int = 0
    workers: int = 1
    keep: np.ndarray | None = None

    @property
    def lanes(self) -> slice:
        width = self.order.batch_size // self.workers
        return slice(self.worker * width, (self.worker + 1) * width)

    def windows(self) -> Iterator[Window]:
        skip, blocks = self.skip_steps, self.order.read_blocks(self.keep)
        for epoch in itertools.count(self.epoch):
            table, valid = self.order.table(epoch, self.keep)
            for top, bottom in itertools.pairwise([*self.order.tops(len(table)), len(table)]):
                if bottom > skip:
                    cells = slice(max(top, skip), bottom), self.lanes
                    yield Window(table[cells].ravel(), valid[cells].ravel(), epoch, blocks)
            skip = 0


def in_sequence(positions: np.ndarray, size: int) -> Iterator[Window]:
    """The given images once, in order, as evaluation reads them."""
    for start in range(0, len(positions), size):
        part = positions[start : start + size]
        yield Window(part, np.ones(len(part), bool), 0)
