"""Kernel ridge regression on the training images, as a second opinion beside the head.

A head has one direction per class, which a handful of positives barely determines. This scores
an image by its similarity to each training image instead, in colour and texture as well as content.
"""

import functools
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from polytag.models.backbones.base import Features
from polytag.models.context import Context
from polytag.models.heads.base import FittedHead
from polytag.support.arrays import Arrays

PREFIX = "exemplars/"
CENTRE, SCALE, POINTS, COEFFICIENTS, PRIOR = (
    PREFIX + name for name in ("centre", "scale", "points", "coefficients", "prior")
)
# Part of the model folder's format: saved exemplars are scored with these.
SHARPNESS, SHARE, STEEPNESS, FLOOR = 2.0, 0.8, 60.0, 1e-30
_RIDGE = 0.3


def count(weights: Arrays) -> int:
    return len(weights.get(POINTS, ()))


def without(weights: Arrays) -> Arrays:
    return {name: value for name, value in weights.items() if not name.startswith(PREFIX)}


def rbf_kernel(points: tf.Tensor, others: tf.Tensor) -> tf.Tensor:
    return tf.exp(SHARPNESS * (tf.matmul(points, others, transpose_b=True) - 1))


def _softplus(x: tf.Tensor) -> tf.Tensor:
    """LiteRT computes TensorFlow's as log(1 + exp(x)), which overflows and loses small values."""
    tail = tf.exp(-tf.abs(x))
    series = tail * (1 - tail * (1 / 2 - tail * (1 / 3 - tail / 4)))
    return tf.nn.relu(x) + tf.where(tail < 0.03, series, tf.math.log(1 + tail))


def soft_log_odds(estimate: tf.Tensor) -> tf.Tensor:
    """A regression strays outside 0..1. Soft edges keep the order there; clipping would tie."""
    sides = [_softplus(STEEPNESS * side) + FLOOR for side in (estimate, 1 - estimate)]
    return tf.math.log(sides[0]) - tf.math.log(sides[1])


@dataclass(frozen=True)
class Exemplars(FittedHead):
    count: int = 0  # Of the training images; 0 until they are fitted.

    def describe(self, features: Features) -> tf.Tensor:
        return features.means()

    def fit(self, descriptors: np.ndarray, labels: np.ndarray) -> Arrays:
        centre, scale = descriptors.mean(0), 1 / (descriptors.std(0) + 1e-3)
        prior = labels.mean(0)
        with tf.device("/device:CPU:0"):  # A GPU's reduced precision would spoil the solve.
            points = tf.math.l2_normalize((descriptors - centre) * scale, 1)
            system = rbf_kernel(points, points)
            system = tf.linalg.set_diag(system, tf.linalg.diag_part(system) + _RIDGE)
            coefficients = tf.linalg.cholesky_solve(tf.linalg.cholesky(system), labels - prior)
        found = {POINTS: points.numpy(), COEFFICIENTS: coefficients.numpy()}
        return found | {CENTRE: centre, SCALE: scale, PRIOR: prior}

    def __call__(self, features: Features, context: Context) -> tf.Tensor:
        descriptors, saved = (
            self.describe(features),
            functools.partial(context.variable, trainable=False),
        )
        width = descriptors.shape[1]
        points = tf.math.l2_normalize(
            (descriptors - saved(CENTRE, [width])) * saved(SCALE, [width]), 1
        )
        alike = rbf_kernel(points, saved(POINTS, [self.count, width]))
        estimate = tf.matmul(alike, saved(COEFFICIENTS, [self.count, self.class_num]))
        return soft_log_odds(estimate + saved(PRIOR, [self.class_num]))

    def blend(self, features: Features, context: Context, logits: tf.Tensor) -> tf.Tensor:
        """Mixes its logits with another head's."""
        return SHARE * self(features, context) + (1 - SHARE) * logits
