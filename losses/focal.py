"""Focal loss (Lin et al. 2017)."""

from dataclasses import dataclass

import tensorflow as tf

from polytag.losses.bce import Bce


@dataclass(frozen=True)
class Focal(Bce):
    focal_gamma: float = 2.0

    def __call__(self, logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        """Cross-entropy times (1 - p_true)^gamma, where p_true = y p + (1 - y)(1 - p)."""
        targets = tf.maximum(labels, 0.0)
        wrong = targets * tf.sigmoid(-logits) + (1 - targets) * tf.sigmoid(logits)
        # The floor keeps the gradient of a power below 1 finite.
        return tf.maximum(wrong, 1e-20) ** self.focal_gamma * super().__call__(logits, labels)
