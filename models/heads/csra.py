"""Class-specific residual attention (Zhu and Wu 2021)."""

from dataclasses import dataclass

import tensorflow as tf

from polytag.models.backbones.base import Features
from polytag.models.context import Context
from polytag.models.heads.linear import Linear
from polytag.models.ops import dense


@dataclass(frozen=True)
class Csra(Linear):
    csra_lambda: float = 0.1
    csra_temperature: float = 1.0
    same_weights_as = "linear"
    needs_positions = True

    def project(self, features: Features, kernel: tf.Tensor, context: Context) -> tf.Tensor:
        _, height, width, channels = features.maps[-1].shape
        scores = dense(tf.reshape(features.maps[-1], [-1, height * width, channels]), kernel)
        attention = tf.nn.softmax(self.csra_temperature * scores, axis=1)
        return tf.reduce_mean(scores, 1) + self.csra_lambda * tf.reduce_sum(attention * scores, 1)
