"""Reads a file's header in TensorFlow ops, for a graph that runs without Python."""

from typing import Any

import numpy as np
import tensorflow as tf

_START_OF_SCAN = 0xDA


def refuse_if(condition: tf.Tensor, what: str) -> None:
    """The graph's caller gets an InvalidArgumentError."""
    message = f"this model cannot decode {what}; send an 8-bit RGB JPEG or PNG"
    tf.debugging.Assert(tf.logical_not(condition), [message])


class FileBytes:
    """Reading past its end gives zeros or shorter text, and no error."""

    def __init__(self, data: tf.Tensor) -> None:
        self.data, self.size = data, tf.strings.length(data)

    def text(self, at: Any, length: Any = -1) -> tf.Tensor:
        at = tf.clip_by_value(at, 0, self.size)
        found = tf.strings.substr(self.data, at, tf.zeros_like(at) + length)
        found.set_shape(at.shape)
        return found

    def bytes(self, at: Any, count: int) -> tf.Tensor:
        return tf.io.decode_raw(self.text(at, count), tf.uint8, fixed_length=count)

    def number(self, at: Any, size: int = 1, little_endian: Any = False) -> tf.Tensor:
        """As int32. `at` may be a vector."""
        weights = 256 ** np.arange(size, dtype=np.int32)
        digits = tf.cast(self.bytes(at, size), tf.int32)
        return tf.reduce_sum(digits * tf.where(little_endian, weights, weights[::-1]), -1)

    def has(self, at: Any, *texts: Any) -> tf.Tensor:
        """Whether one of these stands there."""
        return tf.reduce_any([tf.equal(self.text(at, len(text)), text) for text in texts])

    def after_each(self, text: Any) -> tf.Tensor:
        """What follows each occurrence, up to the next."""
        return tf.compat.v1.strings.split([self.data], text).values[1:]

    def contains(self, *texts: Any) -> tf.Tensor:
        return tf.reduce_any([False, *(tf.size(self.after_each(text)) > 0 for text in texts)])


def jpeg_segment(file: FileBytes, kind: int, opening: Any) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns where a JPEG's header ends, and its first such segment, which may be empty.

    It walks the segments, since an embedded preview may have some of its own.
    """

    def goes_on(at: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
        return (at < file.size) & tf.not_equal(file.number(at, 2), 0xFF00 + _START_OF_SCAN)

    def step(at: tf.Tensor, found: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        marker, length = file.number(at, 2) - 0xFF00, file.number(at + 2, 2)
        is_segment = (marker >= 0xC0) & (marker < 0xFF) & ((marker < 0xD0) | (marker > 0xD9))
        is_wanted = tf.equal(marker, kind) & file.has(at + 4, opening) & tf.equal(found, b"")
        found = tf.where(is_wanted, file.text(at + 4, length - 2), found)
        return at + tf.where(is_segment, 2 + length, 1), found

    end, found = tf.while_loop(goes_on, step, [tf.constant(2), tf.constant(b"")])
    return end, found
