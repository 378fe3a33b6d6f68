"""Pairs of images that belong together, and the sets that chains of such pairs make."""

from collections.abc import Iterable

import numpy as np

from polytag.data_processing.images.near_duplicates import MAX_DISTANCE, near_copies

Links = tuple[np.ndarray, np.ndarray]  # The positions of one image of each pair, and of the other.


def joined(parts: Iterable[Links]) -> Links:
    left, right = map(np.concatenate, zip(*parts, strict=True))
    return left, right


def connected(count: int, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """For each image, the lowest image that a chain of the pairs links it to."""
    unit = np.arange(count, dtype=np.int32)
    while (unit[left] != unit[right]).any():
        roots = unit[left], unit[right]
        np.minimum.at(unit, np.maximum(*roots), np.minimum(*roots))
        while (unit[unit] != unit).any():
            unit = unit[unit]
    return unit


def equal_keys(keys: np.ndarray, owners: np.ndarray) -> Links:
    order = np.argsort(keys, kind="stable")
    linked = np.flatnonzero(keys[order][1:] == keys[order][:-1])
    return owners[order[linked]], owners[order[linked + 1]]


def copy_pairs(hashes: np.ndarray, farthest: float = MAX_DISTANCE) -> Links:
    """Returns pairs of near-copies. Look-alikes, such as scanned forms, must be closer to count."""
    count, (left, right, distance) = len(hashes), near_copies(hashes)
    left, right, distance = (each[distance <= farthest] for each in (left, right, distance))
    largest = min(max(20, count // 100), count // 2)
    for limit in [*(farthest / 2**halvings for halvings in range(1, 6)), -1]:
        family = connected(count, left, right)
        kept = (np.bincount(family)[family[left]] <= largest) | (distance <= limit)
        left, right, distance = left[kept], right[kept], distance[kept]
    return left, right
