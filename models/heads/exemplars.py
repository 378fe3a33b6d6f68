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
from polytag.models.heads import distilled
from polytag.models.heads.base import Head
from polytag.models.heads.kernel_ridge import solve_exactly
from polytag.models.ops import softplus
from polytag.support.arrays import Arrays
from polytag.support.vectors import SHARPNESS, Scaling, rbf_kernel

PREFIX = "exemplars/"
CENTRE, SCALE, SUPPORT_VECTORS, COEFFICIENTS, PRIOR = (
    PREFIX + name for name in ("centre", "scale", "points", "coefficients", "prior")
)
# Part of the model folder's format: saved exemplars are scored with these.
SHARE, STEEPNESS, FLOOR = 0.8, 60.0, 1e-30
_RIDGE = 0.3


def count(weights: Arrays) -> int:
    return len(weights.get(SUPPORT_VECTORS, ()))


def are_in(weights: Arrays) -> bool:
    """An export may have them distilled."""
    return PRIOR in weights


def without(weights: Arrays) -> Arrays:
    return {name: value for name, value in weights.items() if not name.startswith(PREFIX)}


def regression(
    features: tf.Tensor, context: Context, prefix: str, sizes: tuple[int, int], classes: int
) -> tf.Tensor:
    """Estimates the labels. `sizes` count the support vectors, or else the distilled units."""
    saved, (count, units) = functools.partial(context.variable, trainable=False), sizes
    width = features.shape[1]
    scaled = (features - saved(f"{prefix}centre", [width])) * saved(f"{prefix}scale", [width])
    vectors = tf.math.l2_normalize(scaled, 1)
    if units:
        estimate = distilled.network(vectors, saved, prefix, units, classes)
    else:
        support = saved(prefix + distilled.SUPPORT_VECTORS, [count, width])
        similarities = tf.exp(SHARPNESS * (tf.matmul(vectors, support, transpose_b=True) - 1))
        estimate = tf.matmul(similarities, saved(prefix + distilled.COEFFICIENTS, [count, classes]))
    return estimate + saved(f"{prefix}prior", [classes])


def soft_log_odds(estimate: tf.Tensor) -> tf.Tensor:
    """A regression strays outside 0..1. Soft edges keep the order there; clipping would tie."""
    sides = [softplus(STEEPNESS * side) + FLOOR for side in (estimate, 1 - estimate)]
    return tf.math.log(sides[0]) - tf.math.log(sides[1])


@dataclass(frozen=True)
class Exemplars(Head):
    count: int = 0  # Of the training images; 0 until they are fitted.
    units: int = 0  # Of the network that takes their place in an export.

    def describe(self, features: Features) -> tf.Tensor:
        return features.means()

    def fit(self, descriptors: np.ndarray, labels: np.ndarray) -> Arrays:
        """`labels` lie in 0..1."""
        scaling, prior = Scaling.of(descriptors), labels.mean(0)
        vectors = scaling.unit_vectors(descriptors)
        coefficients = solve_exactly(rbf_kernel(vectors, vectors), labels - prior, _RIDGE)[0]
        found = {SUPPORT_VECTORS: vectors, COEFFICIENTS: coefficients}
        return found | {CENTRE: scaling.centre, SCALE: scaling.scale, PRIOR: prior}

    def __call__(self, features: Features, context: Context) -> tf.Tensor:
        sizes = self.count, self.units
        return soft_log_odds(
            regression(self.describe(features), context, PREFIX, sizes, self.class_num)
        )

    def blend(self, features: Features, context: Context, logits: tf.Tensor) -> tf.Tensor:
        """Mixes its logits with another head's."""
        return SHARE * self(features, context) + (1 - SHARE) * logits
