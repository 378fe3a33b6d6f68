"""Which bytes of which shards a sequence of windows needs."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from polytag.data_processing.pipeline.order import RECORDS_PER_READ, Window
from polytag.data_processing.records.split import follows
from polytag.data_processing.records.tfrecord import FRAME_BYTES

SHARD, OFFSET, BYTES, RECORDS = range(4)  # The columns of `ReadPlan.reads`.


class ReadPlan(NamedTuple):
    """A block that two windows share is read for the first, which passes the rest on."""

    window: Window
    reads: np.ndarray
    # Each image's place among the records that the reads give; -1 - n for the nth passed on to it.
    places: np.ndarray
    passed_on: np.ndarray  # The places of the records that the next window gets.


def _exact_spans(index: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Runs of neighbours. Long ones are cut evenly, so that the pieces can be read at once."""
    joined = (np.diff(wanted) == 1) & follows(index[wanted])
    run = np.append(0, (~joined).cumsum())
    lengths = np.bincount(run)
    inside = np.arange(len(wanted)) - (lengths.cumsum() - lengths)[run]
    piece = inside * np.maximum(1, lengths // RECORDS_PER_READ)[run] // lengths[run]
    firsts = np.flatnonzero(np.append(True, ~joined | (np.diff(piece) != 0)))
    return wanted[firsts], np.diff(firsts, append=len(wanted))


def _spans(index: np.ndarray, wanted: np.ndarray, blocks: np.ndarray | None) -> tuple[Any, Any]:
    """The first position and the length of each read, for positions in rising order."""
    if blocks is None:
        return _exact_spans(index, wanted)
    numbers = np.unique(np.searchsorted(blocks, wanted, "right") - 1)
    return blocks[numbers], blocks[numbers + 1] - blocks[numbers]


def plan_reads(index: np.ndarray, windows: Iterable[Window]) -> Iterator[ReadPlan]:
    held = np.empty(0, np.int64)
    for window, following in itertools.pairwise(itertools.chain(windows, [None])):
        assert window is not None
        is_held = np.isin(window.positions, held)
        if is_held.all():  # The pipeline needs at least one read for each window.
            is_held[0] = False
        starts, counts = _spans(index, np.unique(window.positions[~is_held]), window.blocks)
        read = np.repeat(starts - (counts.cumsum() - counts), counts) + np.arange(counts.sum())
        places = np.where(
            is_held,
            -1 - np.searchsorted(held, window.positions),
            np.searchsorted(read, window.positions),
        )
        spare = ~np.isin(read, window.positions)
        passed_on = np.flatnonzero(spare & np.isin(read, following.positions if following else []))
        held = read[passed_on]
        first, last = index[starts], index[starts + counts - 1]
        size = last["offset"] + last["length"] + np.uint64(FRAME_BYTES) - first["offset"]
        reads = np.stack(
            [c.astype(np.int64) for c in (first["shard"], first["offset"], size, counts)]
        )
        yield ReadPlan(window, reads.T, places, passed_on)
