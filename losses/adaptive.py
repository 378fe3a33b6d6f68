"""ML-Images' loss: weighted cross-entropy, times a coefficient per class that adapts each step."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from polytag.losses.bce import Bce
from polytag.models.context import Context

POS_COUNT, NEG_COUNT = "loss/pos_count", "loss/neg_count"


def _log10(values: tf.Tensor) -> tf.Tensor:
    return tf.math.log(values) / math.log(10)


@dataclass(frozen=True)
class Adaptive(Bce):
    mask_thres: float = 0.7
    neg_select: float = 0.3
    defaults = {"pos_weight": 12.0}

    def statistics(self, labels: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"present": tf.cast(tf.reduce_max(labels, 0) >= self.mask_thres, tf.float32)}

    def draw_negatives(self, class_num: int, context: Context) -> tf.Tensor:
        """The absent classes that take part in this step; the same on every replica."""
        key = context.step_key(context.seed + (1 << 41))
        return tf.random.stateless_uniform([class_num], key, alg="philox") < self.neg_select

    def in_training(self, cells: tf.Tensor, summed: Any, context: Context) -> tf.Tensor:
        """The coefficients come from the counters as they are after this step."""
        present, class_num = summed["present"] > 0, cells.shape[1]
        pos, neg = (
            context.variable(n, [class_num], trainable=False) for n in (POS_COUNT, NEG_COUNT)
        )
        drawn = tf.cast(self.draw_negatives(class_num, context), tf.float32)
        pos, neg = tf.where(present, pos + 1, 0.0), tf.where(present, 0.0, neg + drawn)
        pos_coef = tf.where(present, tf.maximum(0.01, _log10(10 / (0.01 + pos))), 0.0)
        fading = _log10(10 / (8 + neg))
        neg_coef = tf.where(present, 0.0, drawn * tf.where(fading > 0.01, fading, 0.001))
        coef = pos_coef + neg_coef
        context.updates |= {POS_COUNT: pos, NEG_COUNT: neg}
        context.summaries |= {"pos_count": pos, "neg_count": neg, "drawn": drawn}
        context.summaries |= {"pos_coef": pos_coef, "neg_coef": neg_coef, "loss_coef": coef}
        return cells * coef

    def misgiving(self, frequencies: np.ndarray, batch_size: int) -> str:
        # A coefficient reaches its floor after ten batches in a row with a positive.
        if np.mean((1 - (1 - frequencies) ** batch_size) ** 10) <= 0.5:
            return ""
        return (
            "most classes are in nearly every batch, and the adaptive loss weighs such classes "
            "by 0.01, so training will be slow"
        )
