"""Weights as NumPy arrays by name, and the values that they start from."""

import zlib
from collections.abc import Callable, Sequence

import numpy as np
import xxhash

_HASHED_BYTES = 1 << 24
Arrays = dict[str, np.ndarray]
# A number to fill with, or a function of a random generator and the shape.
Initializer = Callable[[np.random.Generator, Sequence[int]], np.ndarray] | float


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
