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


def quantized_in_pairs(kernel: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Does that to a dense kernel for ONNX Runtime, with finer steps than `TOP_IN_ONNX`.

    Only the sum of two neighbouring rows must be limited, since those are the pairs that it adds.
    """
    peaks = np.maximum(abs(kernel[::2] + kernel[1::2]).max(0), abs(kernel).max(0))
    scales = np.maximum(peaks / TOP_VALUE, np.float32(1e-20))
    return np.round(kernel / scales).astype(np.int8), scales
