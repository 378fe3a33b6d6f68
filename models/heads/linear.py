"""A dense layer on the pooled feature."""

from typing import ClassVar

import numpy as np
import tensorflow as tf

from polytag.models.backbones.base import Features
from polytag.models.context import Context
from polytag.models.heads.base import BIAS, KERNEL, Head
from polytag.models.ops import dense, glorot_uniform
from polytag.support.arrays import Arrays


class Linear(Head):
    class_axes = {KERNEL: 1, BIAS: 0}
    needs_positions = False
    # A short run never unlearns the starting noise of a rare class, so fine-tuning divides it.
    noise_divisor: ClassVar[int] = 10

    def project(self, features: Features, kernel: tf.Tensor, context: Context) -> tf.Tensor:
        return dense(features.pooled, kernel)

    def __call__(self, features: Features, context: Context) -> tf.Tensor:
        kernel = context.variable(
            KERNEL, [features.pooled.shape[1], self.class_num], glorot_uniform
        )
        bias = context.variable(BIAS, [self.class_num])
        return self.project(features, kernel, context) + bias

    def starting_weights(self, log_odds: np.ndarray, width: int | None, seed: int) -> Arrays:
        if width is None:
            return {BIAS: log_odds}
        kernel = glorot_uniform(np.random.default_rng(seed), (width, self.class_num))
        return {KERNEL: kernel / self.noise_divisor, BIAS: log_odds}
