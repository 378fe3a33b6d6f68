"""Softmax cross-entropy, for one label per image."""

import tensorflow as tf

from polytag.losses.base import Loss


class Softmax(Loss):
    single_label = True

    def __call__(self, logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        """Unknown classes do not compete, and an image without a positive has no loss."""
        known_logits = tf.where(labels >= 0, logits, -1e9)
        return -tf.maximum(labels, 0.0) * tf.nn.log_softmax(known_logits)
