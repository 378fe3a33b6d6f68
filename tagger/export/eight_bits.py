"""How a kernel is held in eight bits: even levels around zero, for each output."""

import numpy as np

SMALLEST_KERNEL = 1024  # In weights. LiteRT leaves smaller ones as floats.
TOP_LEVEL = 127
# ONNX Runtime adds pairs of products in 16 bits on x86 CPUs without VNNI. With 255 for both inputs,
# higher levels would overflow there. Unsigned kernels would not, but run slower than floats.
TOP_LEVEL_IN_ONNX_BACKBONE = 64


def quantized(kernel: np.ndarray, axis: int, top: int) -> tuple[np.ndarray, np.ndarray]:
    """The int8 levels up to `top`, and the step between them for each place along `axis`."""
    others = tuple(each for each in range(kernel.ndim) if each != axis)
    steps = np.maximum(abs(kernel).max(others, keepdims=True) / top, np.float32(1e-20))
    return np.round(kernel / steps).astype(np.int8), steps.reshape(-1)
