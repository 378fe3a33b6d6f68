"""What a runtime provides."""

from typing import Protocol

import numpy as np


class Runtime(Protocol):
    batch_size: int  # A larger batch would only cost memory.
    concurrency: int  # The batches that it gains from being given at a time.

    def __call__(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The scores and the features of uint8 squares. Any thread may call it at any time."""
