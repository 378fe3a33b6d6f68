"""Additive angular margin (Deng et al. 2019), on the logits of a cosine head."""

import math
from dataclasses import dataclass

import tensorflow as tf

from polytag.losses.softmax import Softmax


@dataclass(frozen=True)
class ArcFace(Softmax):
    cosine_scale: float = 64.0
    arcface_margin: float = 0.5
    defaults = {"cosine_scale": 64.0}
    needs_head, trains_bias = "cosine", False

    def __call__(self, logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        cosine, margin = logits / self.cosine_scale, self.arcface_margin
        sine = tf.sqrt(tf.maximum(1 - cosine * cosine, 1e-12))
        widened = cosine * math.cos(margin) - sine * math.sin(margin)
        # Past pi - margin, cos(t + margin) would rise again; the paper's linear penalty takes over.
        penalised = cosine - margin * math.sin(margin)
        true_class = tf.where(cosine > math.cos(math.pi - margin), widened, penalised)
        return super().__call__(
            self.cosine_scale * tf.where(labels > 0, true_class, cosine), labels
        )
