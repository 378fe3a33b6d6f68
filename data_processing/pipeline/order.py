"""Which image comes when. A pure function of the seed, the epoch and the global batch.

An epoch is a table with a row per step and a column (a lane) per place in the global batch.
Blocks of consecutive records are permuted and laid down the lanes, and each lane is mixed
within windows of a few rows. A worker owns whole lanes, so it reads only its own records, and
the table is the same for any number of workers. Any step is found without reading anything.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Window(NamedTuple):
    """Images that are read together, in the order of their delivery."""

    positions: np.ndarray
    valid: np.ndarray  # False for the repeats that fill an epoch's last batch.
    epoch: int


@dataclass(frozen=True)
class Order:
    images: int
    batch_size: int
    seed: int
    shuffle_buffer: int

    @property
    def rows_per_window(self) -> int:
        return max(1, self.shuffle_buffer // self.batch_size)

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
        full, extra = divmod(len(sequence), lanes)
        table = sequence[: full * lanes].reshape(lanes, full).T.copy()
        for top in range(0, full, depth):
            rows = table[top : top + depth]
            rows[:] = np.take_along_axis(rows, random.rand(*rows.shape).argsort(0), 0)
        if extra:
            last = np.concatenate([sequence[-extra:], np.resize(sequence, lanes - extra)])
            table = np.vstack([table, last])
        valid = np.ones(table.shape, bool)
        valid[full:, extra:] = False
        return table, valid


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
        skip, depth = self.skip_steps, self.order.rows_per_window
        for epoch in itertools.count(self.epoch):
            table, valid = self.order.table(epoch, self.keep)
            for top in range(skip - skip % depth, len(table), depth):
                cells = slice(max(top, skip), top + depth), self.lanes
                yield Window(table[cells].ravel(), valid[cells].ravel(), epoch)
            skip = 0


def in_sequence(positions: np.ndarray, size: int = 512) -> Iterator[Window]:
    """The given images once, in order, as evaluation reads them."""
    for start in range(0, len(positions), size):
        part = positions[start : start + size]
        yield Window(part, np.ones(len(part), bool), 0)
