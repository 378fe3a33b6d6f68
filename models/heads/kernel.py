"""Kernel ridge regression on frozen features, with class names as further evidence.

It is solved in closed form by `--recipe=auto`, and takes no gradient steps. docs/methods.md has
the formulas, which are part of the model folder's format.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import tensorflow as tf

from polytag.models.backbones.base import Features
from polytag.models.context import Context
from polytag.models.heads.base import HEAD, Head
from polytag.models.heads.exemplars import rbf_kernel, soft_log_odds
from polytag.support.arrays import Arrays

CENTRE, SCALE, POINTS, COEFFICIENTS, PRIOR, CALIBRATION = (
    f"{HEAD}regression/{name}"
    for name in ("centre", "scale", "points", "coefficients", "prior", "calibration")
)
NAME_KERNEL, NAME_BIAS, NAME_WEIGHT = (f"{HEAD}names/{n}" for n in ("kernel", "bias", "weight"))


def name_logits(pooled: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
    """The feature begins with the summary that texts are compared with."""
    return tf.matmul(tf.math.l2_normalize(pooled[:, : kernel.shape[0]], 1), kernel) + bias


@dataclass(frozen=True)
class Kernel(Head):
    point_count: int = 0  # The training images that it compares with. With none, names decide.
    name_width: int = 0  # Of the names' vectors; 0 without any.
    needs_positions = False

    @classmethod
    def sizes_in(cls, weights: Arrays) -> Mapping[str, int]:
        return {
            "point_count": len(weights.get(POINTS, ())),
            "name_width": len(weights.get(NAME_KERNEL, ())),
        }

    def __call__(self, features: Features, context: Context) -> tf.Tensor:
        saved = functools.partial(context.variable, trainable=False)
        classes, width = self.class_num, features.pooled.shape[1]
        if self.name_width:
            names = saved(NAME_KERNEL, [self.name_width, classes]), saved(NAME_BIAS, [classes])
            by_name = name_logits(features.pooled, *names)
            if not self.point_count:
                return by_name
        scaled = (features.pooled - saved(CENTRE, [width])) * saved(SCALE, [width])
        alike = rbf_kernel(
            tf.math.l2_normalize(scaled, 1), saved(POINTS, [self.point_count, width])
        )
        estimate = tf.matmul(alike, saved(COEFFICIENTS, [self.point_count, classes]))
        estimate += saved(PRIOR, [classes])
        if self.name_width:
            estimate += saved(NAME_WEIGHT, [classes]) * tf.sigmoid(by_name)
        slope, offset = tf.unstack(saved(CALIBRATION, [2]), 2)
        return slope * soft_log_odds(estimate) + offset
