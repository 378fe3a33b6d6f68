"""Weights as NumPy arrays by name, the values that they start from, and other work on arrays."""

import zlib
from collections.abc import Callable, Sequence

import numpy as np
import xxhash

_HASHED_BYTES = 1 << 24
FOLDS = 5
Arrays = dict[str, np.ndarray]
# A number to fill with, or a function of a random generator and the shape.
Initializer = Callable[[np.random.Generator, Sequence[int]], np.ndarray] | float


def ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return np.where(below > 0, above / np.where(below > 0, below, 1), 0.0)


def as_halves(values: np.ndarray) -> np.ndarray:
    """Returns float16. A value beyond its range becomes the largest, and not infinite."""
    largest = np.finfo(np.float16).max
    return values.clip(-largest, largest).astype(np.float16)


def evenly(rows: np.ndarray, most: int) -> np.ndarray:
    """Returns at most so many of the rows, at equal distances."""
    return rows[:: max(1, -(-len(rows) // max(1, most)))]


def as_folds(hashes: np.ndarray) -> np.ndarray:
    """Returns a fold of cross-validation for each hash. Equal hashes share one."""
    return (hashes % np.uint64(FOLDS)).astype(np.int8)


def initial_value(
    seed: int, name: str, shape: Sequence[int], initializer: Initializer, dtype: str = "float32"
) -> np.ndarray:
    """Depends only on the seed and the name, so that all engines and workers agree."""
    if callable(initializer):
        return initializer(np.random.default_rng([seed, zlib.crc32(name.encode())]), tuple(shape))
    return np.full(shape, initializer, dtype)


def digest_of(arrays: Arrays) -> str:
    """Of the names, types, shapes and values."""
    digest = xxhash.xxh3_128()
    for name, value in sorted(arrays.items()):
        digest.update(ascii((name, value.dtype.str, value.shape)).encode())
        rows = np.atleast_1d(value)
        step = max(1, len(rows) * _HASHED_BYTES // max(1, rows.nbytes))
        for start in range(0, len(rows), step):  # A strided or mapped array is copied in pieces.
            digest.update(np.ascontiguousarray(rows[start : start + step]).ravel().view("u1").data)
    return digest.hexdigest()
