"""ML-Images' adaptive class coefficients. They multiply weighted cross-entropy (`bce.py`)."""

import math
from typing import NamedTuple

import tensorflow as tf

POS_COUNT, NEG_COUNT = "loss/pos_count", "loss/neg_count"


class AdaptiveStep(NamedTuple):
    """Vectors over the classes. The counters are those after this step."""

    pos_count: tf.Tensor
    neg_count: tf.Tensor
    drawn: tf.Tensor
    pos_coef: tf.Tensor
    neg_coef: tf.Tensor
    loss_coef: tf.Tensor


def draw_negatives(class_num: int, neg_select: float, seed: int, step: tf.Tensor) -> tf.Tensor:
    """The absent classes that take part in this step; the same on every replica."""
    key = tf.stack([tf.constant(seed + (1 << 41), tf.int64), step])
    return tf.random.stateless_uniform([class_num], key, alg="philox") < neg_select


def _log10(values: tf.Tensor) -> tf.Tensor:
    return tf.math.log(values) / math.log(10)


def adapt(
    pos_count: tf.Tensor, neg_count: tf.Tensor, present: tf.Tensor, drawn: tf.Tensor
) -> AdaptiveStep:
    """`present` marks the classes with a confident positive in the global batch."""
    chosen = tf.cast(drawn, tf.float32)
    pos_count = tf.where(present, pos_count + 1, 0.0)
    neg_count = tf.where(present, 0.0, neg_count + chosen)
    pos_coef = tf.where(present, tf.maximum(0.01, _log10(10 / (0.01 + pos_count))), 0.0)
    fading = _log10(10 / (8 + neg_count))
    neg_coef = tf.where(present, 0.0, chosen * tf.where(fading > 0.01, fading, 0.001))
    return AdaptiveStep(pos_count, neg_count, chosen, pos_coef, neg_coef, pos_coef + neg_coef)
