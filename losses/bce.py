"""Binary cross-entropy with a weight on positives."""

import tensorflow as tf


def known_only(labels: tf.Tensor, cells: tf.Tensor) -> tf.Tensor:
    return tf.where(labels >= 0, cells, 0.0)


def bce(logits: tf.Tensor, labels: tf.Tensor, pos_weight: float = 1.0) -> tf.Tensor:
    positive, negative = tf.nn.softplus(-logits), tf.nn.softplus(logits)
    return known_only(labels, pos_weight * labels * positive + (1 - labels) * negative)
