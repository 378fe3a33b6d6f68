"""Kernel ridge regression on the training images, as a second opinion beside the head.

A head has one direction per class, which a handful of positives barely determines. This scores
an image by its likeness to each training image instead, in colour and texture as well as content.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from polytag.models.ops import Variables

PREFIX = "exemplars/"
CENTRE, SCALE, POINTS, COEFFICIENTS, PRIOR = (
    PREFIX + name for name in ("centre", "scale", "points", "coefficients", "prior")
)
# Part of the model folder's format: saved exemplars are scored with these.
SHARPNESS, SHARE, STEEPNESS, FLOOR = 2.0, 0.8, 60.0, 1e-30
_RIDGE = 0.3


def count(weights: Mapping[str, np.ndarray]) -> int:
    return len(weights.get(POINTS, ()))


def without(weights: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name: value for name, value in weights.items() if not name.startswith(PREFIX)}


def describe(maps: Sequence[tf.Tensor]) -> tf.Tensor:
    """The channel means of the stem and of every stage."""
    return tf.concat([tf.reduce_mean(each, [1, 2]) for each in maps], 1)


def _likeness(points: tf.Tensor, others: tf.Tensor) -> tf.Tensor:
    return tf.exp(SHARPNESS * (tf.matmul(points, others, transpose_b=True) - 1))


def fit(descriptors: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
    """Returns the exemplars' weights. `labels` lie in 0..1."""
    centre, scale = descriptors.mean(0), 1 / (descriptors.std(0) + 1e-3)
    prior = labels.mean(0)
    with tf.device("/device:CPU:0"):  # A GPU's reduced-precision products would spoil the solve.
        points = tf.math.l2_normalize((descriptors - centre) * scale, 1)
        system = _likeness(points, points)
        system = tf.linalg.set_diag(system, tf.linalg.diag_part(system) + _RIDGE)
        coefficients = tf.linalg.cholesky_solve(tf.linalg.cholesky(system), labels - prior)
    found = {POINTS: points.numpy(), COEFFICIENTS: coefficients.numpy()}
    return found | {CENTRE: centre, SCALE: scale, PRIOR: prior}


def blend(variables: Variables, size: int, descriptors: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """The head's `logits`, mixed with those from `size` exemplars."""
    width, classes = descriptors.shape[1], logits.shape[1]
    centre, scale = (variables(name, [width], trainable=False) for name in (CENTRE, SCALE))
    points = tf.math.l2_normalize((descriptors - centre) * scale, 1)
    likeness = _likeness(points, variables(POINTS, [size, width], trainable=False))
    estimate = tf.matmul(likeness, variables(COEFFICIENTS, [size, classes], trainable=False))
    estimate += variables(PRIOR, [classes], trainable=False)
    # A regression strays outside 0..1. Soft edges keep the order there, where clipping would tie.
    present, absent = (
        tf.math.log(tf.nn.softplus(STEEPNESS * side) + FLOOR) for side in (estimate, 1 - estimate)
    )
    return SHARE * (present - absent) + (1 - SHARE) * logits
