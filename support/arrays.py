"""Weights as NumPy arrays by name, and the values that they start from."""

import zlib
from collections.abc import Callable, Sequence

import numpy as np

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
