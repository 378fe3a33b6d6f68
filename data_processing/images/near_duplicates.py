"""Finds resized and re-encoded copies by their thumbnails, in time that grows as n log n.

Each thumbnail gets 64 bits, which say on which side of 64 planes it lies. Copies share nearly all
of them, so sorting by the bits, taken in several orders, makes copies neighbours at least once.
Neighbours are then compared by their thumbnails.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image

from polytag.data_processing.images.files import thumbnail
from polytag.data_processing.images.pixel_range import PixelRange
from polytag.support.console import progress

_SIDE, _COLOUR_SIDE = 12, 4
_GREY = _SIDE * _SIDE
_THUMBNAIL_SIDE, DETAIL_SIDE, _COLOUR_LEVELS, _GREY_LEVELS = 48, 20, 6, 32
PERCEPTUAL_HASH = np.dtype(
    [
        ("cells", "u1", _GREY + 3 * _COLOUR_SIDE**2),  # Brightness finely, and colour coarsely.
        ("detail", "u1", DETAIL_SIDE**2),
        ("colours", "u1", _COLOUR_LEVELS**3 + _GREY_LEVELS),  # The roots of two histograms.
        ("pixels", "<u4"),
        ("bytes", "<u4"),
        ("taken", "<i8"),
    ]
)
# Copies differ by at most this share of their contrast, to which the floor's grey levels are added.
MAX_DISTANCE, _CONTRAST_FLOOR = 0.2, 8
_ORDERS, _NEIGHBOURS, _MAX_DIFFERING_BITS, _CHUNK = 24, 4, 12, 1 << 16
_BITS_IN_BYTE = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1)


class Pairs(NamedTuple):
    left: np.ndarray
    right: np.ndarray
    distance: np.ndarray

    @classmethod
    def joined(cls, parts: "list[Pairs]") -> "Pairs":
        none = np.zeros(0, int), np.zeros(0, int), np.zeros(0)
        return cls(*map(np.concatenate, zip(none, *parts, strict=True)))


def _colours(picture: Image.Image, grey: Image.Image) -> np.ndarray:
    levels = np.asarray(picture, np.int32).reshape(-1, 3) * _COLOUR_LEVELS // 256
    coloured = np.bincount(levels @ _COLOUR_LEVELS ** np.arange(3), minlength=_COLOUR_LEVELS**3)
    counts = np.append(2 * coloured, np.reshape(grey.histogram(), (_GREY_LEVELS, -1)).sum(1))
    return 255 * np.sqrt(counts / (2 * len(levels)))


def perceptual_hash(data: bytes, pixel_range: PixelRange | None = None) -> bytes:
    """Returns a `PERCEPTUAL_HASH`. A bad picture gets zeros, which are linked with nothing."""
    if (found := thumbnail(data, _THUMBNAIL_SIDE, pixel_range)) is None:
        return bytes(PERCEPTUAL_HASH.itemsize)
    picture, pixels, taken = found
    small, grey = picture.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR), picture.convert("L")
    cells = small.convert("L").tobytes() + small.reduce(_SIDE // _COLOUR_SIDE).tobytes()
    detail = np.asarray(grey.resize((DETAIL_SIDE, DETAIL_SIDE), Image.Resampling.BILINEAR)).ravel()
    fields = np.frombuffer(cells, np.uint8), detail, _colours(picture, grey)
    return np.array((*fields, pixels, len(data), taken), PERCEPTUAL_HASH).tobytes()


def _chunks(count: int) -> Iterator[slice]:
    return (slice(start, start + _CHUNK) for start in range(0, count, _CHUNK))


def _planes() -> np.ndarray:
    """Whole numbers, so that every machine of a job array computes the same bits.

    A plane weighs differences between cells three apart, which vary more from photo to photo than
    the cells do: most photos are bright above and dark below.
    """
    signs = np.random.RandomState(0).choice([-1, 1], (64, _SIDE, _SIDE))
    planes = 2 * signs - np.roll(signs, 3, 1) - np.roll(signs, 3, 2)
    return planes.reshape(64, _GREY).T.astype(np.float32)


def _codes(hashes: np.ndarray) -> np.ndarray:
    codes, planes = np.empty((len(hashes), 8), np.uint8), _planes()
    for rows in _chunks(len(hashes)):
        # Off-centre planes give a flat picture bits that noise does not flip.
        sides = hashes["cells"][rows, :_GREY].astype(np.float32) @ planes > 8 * planes[0]
        codes[rows] = np.packbits(sides, axis=1)
    return codes


def _reordered(codes: np.ndarray, number: int) -> np.ndarray:
    """The codes as numbers, with their bits in the order of that number."""
    places = np.uint64(1) << np.random.RandomState(number).permutation(64).astype(np.uint64)
    tables = places.reshape(8, 8) @ _BITS_IN_BYTE.T
    keys = np.zeros(len(codes), np.uint64)
    for rows in _chunks(len(codes)):
        for table, column in zip(tables, codes[rows].T, strict=True):
            keys[rows] |= table[column]
    return keys


def _bits_set(values: np.ndarray) -> np.ndarray:
    per_byte = _BITS_IN_BYTE.sum(1, np.uint8)[values.view(np.uint8)]
    return (per_byte.view(np.uint64) * np.uint64(0x0101010101010101)) >> np.uint64(56)


def distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Between rows of cells: the root mean square difference, over the lower contrast."""
    first, second = first.astype(np.float64), second.astype(np.float64)
    contrast = np.minimum(first[:, :_GREY].std(1), second[:, :_GREY].std(1))
    return np.sqrt(np.square(first - second).mean(1)) / (contrast + _CONTRAST_FLOOR)


def _neighbours(codes: np.ndarray, number: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    keys = _reordered(codes, number)
    order = np.argsort(keys, kind="stable")
    keys = keys[order]
    for gap in range(1, _NEIGHBOURS + 1):
        for rows in _chunks(len(keys) - gap):
            close = _bits_set(keys[gap:][rows] ^ keys[:-gap][rows]) <= _MAX_DIFFERING_BITS
            yield order[gap:][rows][close], order[:-gap][rows][close]


def near_copies(hashes: np.ndarray) -> Pairs:
    """Returns enough pairs of positions to link all copies of a picture, but not every pair."""
    codes, count = _codes(hashes), len(hashes)
    linked = np.zeros(0, np.int64)  # As lower position x count + higher position.
    for number in progress(range(_ORDERS), desc="comparing", unit="pass"):
        found = [linked]
        for one, other in _neighbours(codes, number):
            first, second = hashes[one], hashes[other]
            alike = distances(first["cells"], second["cells"]) <= MAX_DISTANCE
            alike &= (first["pixels"] > 0) & (second["pixels"] > 0)
            found.append((np.minimum(one, other) * count + np.maximum(one, other))[alike])
        linked = np.unique(np.concatenate(found))
    left, right = np.divmod(linked, max(1, count))
    cells = hashes["cells"]
    apart = (distances(cells[left[rows]], cells[right[rows]]) for rows in _chunks(len(left)))
    return Pairs(left, right, np.concatenate([np.zeros(0), *apart]))
