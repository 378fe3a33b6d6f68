"""What passes between the host and a device in each step: one small vector each way.

A copy to the host makes it wait until the device has caught up, and the device then idles until
more work is queued. So whatever only depends on the step's number is computed on the host.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

HOST = "/device:CPU:0"
# Workers compare their steps modulo this, which float32 can sum exactly.
STEP_MODULUS = 4096


class Request(NamedTuple):
    """What a worker tells its next step. The votes come back summed over all replicas."""

    step: int  # The updates made before it.
    stop_vote: bool = False
    signal_vote: bool = False  # The stop is due to SIGTERM or Ctrl-C.
    lockstep_vote: bool = False  # Some hook must see each step before the next one starts.
    summarise: bool = False

    def vector(self) -> np.ndarray:
        return np.array(self[:-1], np.int64)


REQUEST_SPEC = tf.TensorSpec([len(Request._fields) - 1], tf.int64)


def read_request(vector: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The step, and the request as float32 values that replicas can sum."""
    with tf.device(HOST):
        return vector[0], tf.cast(vector % STEP_MODULUS, tf.float32)


def with_shape(tensor: tf.Tensor, shape: Any) -> tf.Tensor:
    """`tf.ensure_shape` would check a boolean tensor on the host."""
    known = tf.identity(tensor)
    known.set_shape(shape)
    return known


def _fits(spec: tf.TensorSpec) -> bool:
    return spec.shape.is_fully_defined() and spec.dtype.is_numeric


class Packing:
    """Puts a nest of tensors into one vector. float64 holds every float32 and every position.

    A tensor that is no number, or whose shape varies, travels by itself.
    """

    def __init__(self, nest: Any) -> None:
        self._specs = tf.nest.map_structure(tf.TensorSpec.from_tensor, nest)

    def pack(self, nest: Any) -> list[tf.Tensor]:
        pairs = list(zip(tf.nest.flatten(self._specs), tf.nest.flatten(nest), strict=True))
        parts = [tf.reshape(tf.cast(x, tf.float64), [-1]) for spec, x in pairs if _fits(spec)]
        loose = [x for spec, x in pairs if not _fits(spec)]
        return [tf.concat(parts, 0), *loose] if parts else loose

    def unpack(self, arrays: list[np.ndarray]) -> Any:
        specs, values, start = tf.nest.flatten(self._specs), [], 0
        loose = iter(arrays[1:] if any(map(_fits, specs)) else arrays)
        for spec in specs:
            if _fits(spec):
                part = arrays[0][start : (start := start + math.prod(spec.shape))]
                values.append(part.reshape(spec.shape).astype(spec.dtype.as_numpy_dtype))
            else:
                values.append(next(loose))
        return tf.nest.pack_sequence_as(self._specs, values)
