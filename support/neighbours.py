"""Finds each vector's nearest neighbours: exactly among few, and in time n log n among many."""

from collections.abc import Callable, Iterator

import numpy as np

Rows = Callable[[np.ndarray], np.ndarray]  # Gives the float32 vectors at these positions.
_BLOCK, _ROWS_AT_A_TIME, _TREES = 8192, 1024, 2


def _parts(positions: np.ndarray) -> list[np.ndarray]:
    return np.array_split(positions, -(-len(positions) // _ROWS_AT_A_TIME))


def _blocks(
    rows: Rows, positions: np.ndarray, random: np.random.RandomState
) -> Iterator[np.ndarray]:
    """Halves the positions along the line between two of them, until few are left together."""
    if len(positions) <= _BLOCK:
        yield positions
        return
    direction = np.subtract(*rows(random.choice(positions, 2)))
    heights = np.concatenate([rows(part) @ direction for part in _parts(positions)])
    for half in np.array_split(positions[np.argsort(heights, kind="stable")], 2):
        yield from _blocks(rows, np.sort(half), random)


def nearest(rows: Rows, count: int, most: int) -> Iterator[tuple[np.ndarray, ...]]:
    """Yields positions, their `most` neighbours from the nearest on, and the squared distances.

    In a large set, each position comes twice. Vectors of small whole numbers give the same result
    on every machine.
    """
    random = np.random.RandomState(0)
    for _ in range(_TREES if count > _BLOCK else int(count > 1)):
        for block in _blocks(rows, np.arange(count), random):
            vectors, kept = rows(block), min(most, len(block) - 1)
            lengths = np.square(vectors).sum(1)
            for own in _parts(np.arange(len(block))):
                distances = (lengths - 2 * vectors[own] @ vectors.T + lengths[own, None]).clip(0)
                distances[np.arange(len(own)), own] = np.inf
                # Such floats sort as their bits do. The place in the low bits decides a tie.
                keys = distances.view(np.int32).astype(np.int64) << 32 | np.arange(len(block))
                found = np.sort(np.partition(keys, kept, 1)[:, :kept]) & 0xFFFFFFFF
                yield block[own], block[found], np.take_along_axis(distances, found, 1)
