"""Convolutions as matrix products, for training in float32 on a CPU.

oneDNN's own convolutions are slower where a stride or a small map leaves it short rows to work on,
and without AVX-512 its gradient for a map of 2 x 2 or less is a plain loop, 60 times slower.
Winograd's method (Lavin and Gray, 2016) also saves three quarters of a 3 x 3 kernel's products.
The choice depends on the shapes alone, never on a timing, so a resumed run rounds as it did before.
"""

import numpy as np
import tensorflow as tf

_TILE = 4  # The side of the square of outputs that Winograd's method computes together.
_POINTS = (0.0, 1.0, -1.0, 0.5, -2.0)  # With infinity, those that round least in float32.
_FEW_CHANNELS = 16  # Below this, moving the pixels takes longer than multiplying them.
# A strided 3 x 3 kernel on a large map needs this many for that. A MobileNet's first have fewer.
_MANY_CHANNELS, _LARGE_MAP = 64, 32


def _values_at_points(terms: int) -> np.ndarray:
    """Maps a polynomial's coefficients to its values at the points; at infinity, to the last."""
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


def _along_both_sides(matrix: np.ndarray) -> np.ndarray:
    return np.kron(matrix, matrix).astype(np.float32)


_FROM_INPUT = _along_both_sides(np.linalg.inv(_values_at_points(_TILE + 2)).T)
_FROM_KERNEL = _along_both_sides(_values_at_points(3))
_TO_OUTPUT = _along_both_sides(_values_at_points(_TILE).T)


def _patches(x: tf.Tensor, size: int, stride: int, margin: int) -> tuple[tf.Tensor, tf.Tensor]:
    """The zero-padded pixels as rows, and the rows [image, down, across, size²] of each patch."""
    batch, height, width, channels = x.shape
    tops, lefts = np.arange(0, height, stride), np.arange(0, width, stride)
    below = max(0, tops[-1] + size - margin - height)
    beside = max(0, lefts[-1] + size - margin - width)
    if margin:
        x = tf.pad(x, [[0, 0], [margin, below], [margin, beside], [0, 0]])
    height, width = x.shape[1:3]
    corners = np.add.outer(tops * width, lefts)
    within = np.add.outer(np.arange(size) * width, np.arange(size)).ravel()
    images = tf.reshape(tf.range(batch) * (height * width), [batch, 1, 1, 1])
    return tf.reshape(x, [-1, channels]), images + np.add.outer(corners, within).astype(np.int32)


def _by_patches(x: tf.Tensor, kernel: tf.Tensor, stride: int) -> tf.Tensor:
    size, _, channels, filters = kernel.shape
    pixels, rows = _patches(x, size, stride, size // 2)
    if (size, stride) != (1, 1):
        pixels = tf.reshape(tf.gather(pixels, tf.reshape(rows, [-1])), [-1, size * size * channels])
    products = tf.matmul(pixels, tf.reshape(kernel, [-1, filters]))
    return tf.reshape(products, [*rows.shape[:3], filters])


def _by_winograd(x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    def transformed(matrix: np.ndarray, values: tf.Tensor, width: int) -> tf.Tensor:
        product = tf.matmul(matrix, tf.reshape(values, [matrix.shape[1], -1]))
        return tf.reshape(product, [len(matrix), -1, width])

    (batch, height, width, channels), filters = x.shape, kernel.shape[3]
    pixels, rows = _patches(x, _TILE + 2, _TILE, 1)
    tiles = tf.gather(pixels, tf.reshape(tf.transpose(rows, [3, 0, 1, 2]), [-1]))
    products = tf.matmul(
        transformed(_FROM_INPUT, tiles, channels), transformed(_FROM_KERNEL, kernel, filters)
    )
    outputs = tf.reshape(transformed(_TO_OUTPUT, products, filters), [-1, filters])
    # They lie by place within the tile, then by image and tile. Tiles may overhang the map.
    down, across = rows.shape[1:3]
    places = tf.reshape(tf.range(outputs.shape[0]), [_TILE, _TILE, batch, down, across])
    places = tf.reshape(tf.transpose(places, [2, 3, 0, 4, 1]), [batch, down * _TILE, -1])
    in_order = tf.gather(outputs, tf.reshape(places[:, :height, :width], [-1]))
    return tf.reshape(in_order, [batch, height, width, filters])


def has_no_gpu() -> bool:
    return not tf.config.get_visible_devices("GPU")


def convolve(x: tf.Tensor, kernel: tf.Tensor, stride: int) -> tf.Tensor | None:
    """Channels last, padded by half the kernel. None where the library's convolution is as fast."""
    size, _, channels, _ = kernel.shape
    if x.dtype != tf.float32 or not x.shape.is_fully_defined() or channels < _FEW_CHANNELS:
        return None
    if size == 3 and stride == 1 and min(x.shape[1:3]) >= _TILE:
        return _by_winograd(x, kernel)
    is_wide_and_thin = size == 3 and channels < _MANY_CHANNELS and x.shape[1] >= _LARGE_MAP
    return _by_patches(x, kernel, stride) if size in (1, 3) and not is_wide_and_thin else None
