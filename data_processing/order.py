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
    def _rows_per_window(self) -> int:
        return max(1, self.shuffle_buffer // self.batch_size)

    def table(self, epoch: int, keep: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Positions and validity, both [steps, batch]. `keep` masks the images to use."""
        random = np.random.RandomState([self.seed, epoch])  # NumPy keeps this stream stable.
        lanes, depth = self.batch_size, self._rows_per_window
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

    def windows(
        self,
        epoch: int,
        skip_steps: int,
        worker: int = 0,
        workers: int = 1,
        keep: np.ndarray | None = None,
    ) -> Iterator[Window]:
        """One worker's share, from `skip_steps` into `epoch` onwards, without end."""
        share, depth = self.batch_size // workers, self._rows_per_window
        lanes = slice(worker * share, (worker + 1) * share)
        for current in itertools.count(epoch):
            table, valid = self.table(current, keep)
            for top in range(skip_steps - skip_steps % depth, len(table), depth):
                rows = slice(max(top, skip_steps), top + depth)
                yield Window(table[rows, lanes].ravel(), valid[rows, lanes].ravel(), current)
            skip_steps = 0


def in_sequence(positions: np.ndarray, size: int = 512) -> Iterator[Window]:
    """The given images once, in order, as evaluation reads them."""
    for start in range(0, len(positions), size):
        part = positions[start : start + size]
        yield Window(part, np.ones(len(part), bool), 0)
