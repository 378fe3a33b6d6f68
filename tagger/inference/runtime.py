"""The interface of whatever runs a network."""

from typing import NamedTuple, Protocol

import numpy as np


class Outputs(NamedTuple):
    """Each has a row per image, or per box."""

    scores: np.ndarray
    features: np.ndarray
    logits: np.ndarray | None = None  # An export has none.


class Runtime(Protocol):
    batch_size: int  # A larger batch would only cost memory.
    concurrency: int  # The number of batches that it gains from being given at a time.

    def __call__(self, pixels: np.ndarray, **regions: np.ndarray) -> Outputs:
        """Takes preprocessed uint8 images. Any thread may call it at any time."""
