"""Quantizes a kernel to int8, symmetrically and with a scale for each output channel."""

import numpy as np

SMALLEST_KERNEL = 1024  # In weights. LiteRT leaves smaller ones as floats.
TOP_VALUE = 127
# ONNX Runtime adds pairs of products in 16 bits on x86 CPUs without VNNI. With 255 for both inputs,
# higher values would overflow there. Unsigned kernels would not, but run slower than floats.
TOP_IN_ONNX = 64


def quantized(kernel: np.ndarray, axis: int, top: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the quantized values, which reach `top`, and a scale for each place along `axis`."""
    others = tuple(each for each in range(kernel.ndim) if each != axis)
    scales = np.maximum(abs(kernel).max(others, keepdims=True) / top, np.float32(1e-20))
    return np.round(kernel / scales).astype(np.int8), scales.reshape(-1)
