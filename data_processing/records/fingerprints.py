"""A number per image that is the same for the same bytes, and what it tells about sets of them."""

from collections.abc import Iterator

import numpy as np
import xxhash

_CHUNK, _SAMPLED = 1 << 20, 256


def fingerprint(image: bytes) -> int:
    return xxhash.xxh3_64_intdigest(image)


def _chunks(values: np.ndarray) -> Iterator[np.ndarray]:
    return (values[start : start + _CHUNK] for start in range(0, len(values), _CHUNK))


def _among(values: np.ndarray, rising: np.ndarray) -> np.ndarray:
    """`np.isin` in a byte per value, where that takes about thirty."""
    if not len(rising):
        return np.zeros(len(values), bool)
    parts = (
        rising.take(rising.searchsorted(part), mode="clip") == part for part in _chunks(values)
    )
    return np.concatenate([np.zeros(0, bool), *parts])


def shared(own: np.ndarray, other: np.ndarray) -> np.ndarray:
    """A mask of the images in `own` that are also in `other`."""
    return _among(own, np.sort(other))


def duplicates(images: np.ndarray, most: int) -> tuple[int, list[tuple[int, int]]]:
    """How many images repeat an earlier one, and for the first `most` both positions."""
    rising = np.sort(images)
    repeats = rising[1:][rising[1:] == rising[:-1]]
    del rising
    first: dict[int, int] = {}
    pairs: list[tuple[int, int]] = []
    for position in map(int, np.flatnonzero(_among(images, repeats))):
        if (earlier := first.setdefault(int(images[position]), position)) != position:
            pairs.append((position, earlier))
        if len(pairs) == most:
            break
    return len(repeats), pairs


def sample(images: np.ndarray) -> str:
    """A short text by which the set is known again, even after images came or went.

    It holds the set's size and its lowest fingerprints, which are a fair sample of it.
    """
    return f"{len(images)}:{np.sort(images)[:_SAMPLED].astype('<u8').tobytes().hex()}"


def share_in_sample(images: np.ndarray, sampled: str) -> float:
    """Estimates the share of `images` that were in the set that `sample` described."""
    size, _, digits = sampled.partition(":")
    try:
        lowest = np.frombuffer(bytes.fromhex(digits), "<u8")
        return float(_among(images, lowest).mean()) * int(size) / max(1, len(lowest))
    except ValueError:  # It describes arrays or a dataset.
        return 0.0
