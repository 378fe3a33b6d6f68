"""Binary cross-entropy with a weight on positives."""

from dataclasses import dataclass

import tensorflow as tf

from polytag.losses.base import Loss, known_only


@dataclass(frozen=True)
class Bce(Loss):
    pos_weight: float = 1.0

    def __call__(self, logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        positive, negative = tf.nn.softplus(-logits), tf.nn.softplus(logits)
        return known_only(labels, self.pos_weight * labels * positive + (1 - labels) * negative)
