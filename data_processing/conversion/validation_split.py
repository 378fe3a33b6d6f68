"""Chooses validation images so that each tag gives its share, and later additions move none.

A unit is a set of images that share a group or show one scene. Each unit has a lot from 0 to 1,
which follows from the seed and its own content, and is held out if that is below the
fraction. Memory is a few bytes per image and tag.
"""

import array
import hashlib
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from polytag.data_processing.conversion.catalog import Item
from polytag.data_processing.images.links import connected, equal_keys, joined
from polytag.data_processing.images.near_duplicates import PERCEPTUAL_HASH
from polytag.data_processing.images.scenes import label_key, scene_links
from polytag.data_processing.records.labels import POSITIVE_FROM
from polytag.support.errors import working_on

# How far the lots alone may miss the wanted size. Correcting it is what can move an image.
_SIZE_TOLERANCE = 0.05
# A class whose fair share is at least this many images gets one, whatever the lots.
_SURE_SHARE = 2


@dataclass
class _Units:
    """Numbered in the order of their lots."""

    of_image: np.ndarray
    lots: np.ndarray
    tags: np.ndarray  # The positives of all images, one image after the other,
    ends: np.ndarray  # and where each image's begin and end.

    def __post_init__(self) -> None:
        self.sizes = np.bincount(self.of_image)
        self._members = np.argsort(self.of_image, kind="stable")
        self._ends = self.sizes.cumsum()

    def positives(self, unit: int) -> list[int]:
        images = self._members[self._ends[unit] - self.sizes[unit] : self._ends[unit]]
        return [t for i in images for t in self.tags[self.ends[i] : self.ends[i + 1]].tolist()]

    def first_with(self, class_num: int) -> np.ndarray:
        """For each class, the first unit that has it."""
        first = np.full(class_num, len(self.lots) - 1, self.of_image.dtype)
        np.minimum.at(first, self.tags, np.repeat(self.of_image, np.diff(self.ends)))
        return first


def _find_units(items: Iterable[Item], seed: int) -> _Units:
    def key(data: bytes) -> int:
        digest = hashlib.blake2b(data, digest_size=8, key=str(seed).encode()).digest()
        return int.from_bytes(digest, "little")

    keys, owners, own_keys = array.array("Q"), array.array("i"), array.array("Q")
    tags, ends, label_keys = array.array("i"), array.array("q", [0]), array.array("q")
    with working_on(tempfile.gettempdir()), tempfile.TemporaryFile() as file:
        for position, item in enumerate(items):
            links = [b"g" + g.encode(errors="surrogatepass") for g in item.group.split("\0") if g]
            links.append(item.digest or b"n" + item.name.encode(errors="surrogatepass"))
            keys.extend(map(key, links))
            owners.extend([position] * len(links))
            own_keys.append(keys[-len(links)])
            tags.extend(index for index, value in item.labels.items() if value >= POSITIVE_FROM)
            label_keys.append(label_key(tags[ends[-1] :]))
            ends.append(len(tags))
            file.write(item.perceptual or bytes(PERCEPTUAL_HASH.itemsize))
        file.flush()
        hashes = np.asarray(np.memmap(file, PERCEPTUAL_HASH, "r"))
        same = equal_keys(np.asarray(keys), np.asarray(owners))
        del keys, owners
        unit = connected(len(hashes), *joined([same, scene_links(hashes, np.asarray(label_keys))]))
        # The largest picture draws for its unit, since the copies that come later are smaller.
        # Of equal ones the keys' low bits decide, which say nothing about the lot.
        order = np.lexsort(
            (np.asarray(own_keys).astype(np.uint32), hashes["bytes"], hashes["pixels"], unit)
        )
    drawing = order[np.diff(unit[order], append=-1) != 0]
    drawing = drawing[np.argsort(np.asarray(own_keys)[drawing], kind="stable")]
    numbers = np.zeros(len(unit), np.int32)
    numbers[unit[drawing]] = np.arange(len(drawing))
    lots = np.asarray(own_keys)[drawing] / 2.0**64
    return _Units(numbers[unit], lots, np.asarray(tags), np.asarray(ends))


def choose_validation(
    items: Iterable[Item], class_num: int, fraction: float, seed: int = 0
) -> np.ndarray:
    """A mask over `items`."""
    units = _find_units(items, seed)
    count, totals = len(units.of_image), np.bincount(units.tags, minlength=class_num)
    in_training, chosen, taken = totals.tolist(), np.zeros(len(units.lots), bool), 0
    target = max(1, round(fraction * count))
    least, most = (target + sign * int(_SIZE_TOLERANCE * target) for sign in (-1, 1))

    def offer(unit: int, any_size: bool = False) -> None:
        """Holds a unit out if it fits, and every class keeps a training image."""
        nonlocal taken
        size = int(units.sizes[unit])
        fits = any_size or taken + size <= most or taken + size / 2 <= target
        if chosen[unit] or not fits or taken + size == count:
            return
        positives = units.positives(unit)
        for tag in positives:
            in_training[tag] -= 1
        if all(in_training[tag] for tag in positives):
            chosen[unit], taken = True, taken + size
            return
        for tag in positives:
            in_training[tag] += 1

    for unit in np.unique(units.first_with(class_num)[totals * fraction >= _SURE_SHARE]):
        offer(unit)
    for unit, lot in enumerate(units.lots):
        if taken >= (most if lot < fraction else least):
            break
        offer(unit)
    if not taken and len(chosen) > 1:  # Any validation set is better than none.
        for unit in np.argsort(units.sizes, kind="stable"):
            offer(unit, any_size=not taken)
        chosen[np.argmin(units.sizes)] |= not taken
    return chosen[units.of_image]
