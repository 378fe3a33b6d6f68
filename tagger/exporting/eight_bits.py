"""How a kernel is held in eight bits: 255 even levels around zero, for each output."""

import numpy as np

SMALLEST_KERNEL = 1024  # In weights. LiteRT leaves smaller ones as floats.


def quantized(kernel: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """The int8 levels, and the step between them for each place along `axis`."""
    others = tuple(each for each in range(kernel.ndim) if each != axis)
    steps = np.maximum(abs(kernel).max(others, keepdims=True) / 127, np.float32(1e-20))
    return np.round(kernel / steps).astype(np.int8), steps.reshape(-1)
