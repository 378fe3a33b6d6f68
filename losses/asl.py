"""Asymmetric loss (Ridnik et al. 2021)."""

import tensorflow as tf

from polytag.losses.bce import known_only


def asl(
    logits: tf.Tensor,
    labels: tf.Tensor,
    gamma_pos: float = 0.0,
    gamma_neg: float = 4.0,
    margin: float = 0.05,
) -> tf.Tensor:
    complement = tf.sigmoid(-logits)
    shifted = tf.maximum(tf.sigmoid(logits) - margin, 0.0)
    if margin:
        negative = -tf.math.log(tf.minimum(complement + margin, 1.0))
    else:
        negative = tf.nn.softplus(logits)
    positive = tf.stop_gradient(complement**gamma_pos) * tf.nn.softplus(-logits)
    negative *= tf.stop_gradient(shifted**gamma_neg)
    return known_only(labels, labels * positive + (1 - labels) * negative)
