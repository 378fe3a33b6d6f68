"""Asymmetric loss (Ridnik et al. 2021)."""

from dataclasses import dataclass

import tensorflow as tf

from polytag.losses.base import Loss, known_only


@dataclass(frozen=True)
class Asl(Loss):
    asl_gamma_pos: float = 0.0
    asl_gamma_neg: float = 4.0
    asl_margin: float = 0.05

    def __call__(self, logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        complement = tf.sigmoid(-logits)
        shifted = tf.maximum(tf.sigmoid(logits) - self.asl_margin, 0.0)
        if self.asl_margin:
            negative = -tf.math.log(tf.minimum(complement + self.asl_margin, 1.0))
        else:
            negative = tf.nn.softplus(logits)
        positive = tf.stop_gradient(complement**self.asl_gamma_pos) * tf.nn.softplus(-logits)
        negative *= tf.stop_gradient(shifted**self.asl_gamma_neg)
        return known_only(labels, labels * positive + (1 - labels) * negative)
