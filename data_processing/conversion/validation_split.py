"""Chooses validation images: whole units, with rare classes on both sides where possible.

A unit is a set of images linked by identical bytes or by a shared group. Everything here is
arrays of a few bytes per image and tag.
"""

import array
import hashlib
from collections.abc import Iterable

import numpy as np

from polytag.data_processing.conversion.catalog import Item
from polytag.data_processing.records.examples import POSITIVE_FROM


def _key(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")


def _units(count: int, keys: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """For each image, the lowest image that a chain of shared keys links it to."""
    order = np.argsort(keys, kind="stable")
    linked = np.flatnonzero(keys[order][1:] == keys[order][:-1])
    left, right = owners[order[linked]], owners[order[linked + 1]]
    unit = np.arange(count, dtype=np.int32)
    while (unit[left] != unit[right]).any():
        roots = unit[left], unit[right]
        np.minimum.at(unit, np.maximum(*roots), np.minimum(*roots))
        while (unit[unit] != unit).any():
            unit = unit[unit]
    return unit


def choose_validation(items: Iterable[Item], class_num: int, fraction: float) -> np.ndarray:
    """A mask over `items`, which arrive in seeded random order."""
    keys, owners = array.array("Q"), array.array("i")
    tags, ends = array.array("i"), array.array("q", [0])
    for position, item in enumerate(items):
        links = [b"g" + g.encode(errors="surrogatepass") for g in item.group.split("\0") if g]
        for link in [*links, item.digest] if item.digest else links:
            keys.append(_key(link))
            owners.append(position)
        tags.extend(index for index, value in item.labels.items() if value >= POSITIVE_FROM)
        ends.append(len(tags))
    count = len(ends) - 1
    unit = _units(count, np.frombuffer(keys, np.uint64), np.frombuffer(owners, np.int32))
    del keys, owners
    members = np.argsort(unit, kind="stable").astype(np.int32)
    bounds = np.append(np.flatnonzero(np.diff(unit[members], prepend=-1)), count)

    def classes_of(number: int) -> set[int]:
        images = members[bounds[number] : bounds[number + 1]].tolist()
        return {tag for image in images for tag in tags[ends[image] : ends[image + 1]]}

    # Numbered by their lowest image, large units would come first; their sizes must not matter.
    order = np.random.RandomState(int(unit.sum()) % 2**32).permutation(len(bounds) - 1)
    in_training, in_validation = [0] * class_num, [0] * class_num
    for number in order:
        for tag in classes_of(number):
            in_training[tag] += 1
    totals = list(in_training)
    rarity = np.fromiter(
        (min((totals[t] for t in classes_of(n) if totals[t] > 1), default=count) for n in order),
        np.int32,
    )
    chosen, taken, target = np.zeros(count, bool), 0, max(1, round(fraction * count))

    def offer(number: int, only_if_new: bool, keep_classes: bool) -> None:
        nonlocal taken
        images, found = members[bounds[number] : bounds[number + 1]], classes_of(number)
        overshoots = taken and taken + len(images) / 2 > target
        if chosen[images[0]] or overshoots or taken + len(images) == count:
            return
        if keep_classes and any(in_training[tag] == 1 for tag in found):
            return
        if only_if_new and all(in_validation[tag] for tag in found):
            return
        chosen[images], taken = True, taken + len(images)
        for tag in found:
            in_training[tag] -= 1
            in_validation[tag] += 1

    # First one unit for each class, rarest first; then any. A class loses its last training
    # unit only if there would be no validation set otherwise.
    for number in order[np.argsort(rarity, kind="stable")]:
        if taken < target:
            offer(number, only_if_new=True, keep_classes=True)
    for number in order:
        if taken < target:
            offer(number, only_if_new=False, keep_classes=True)
    for number in order:
        if not taken:
            offer(number, only_if_new=False, keep_classes=False)
    return chosen
