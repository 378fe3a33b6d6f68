"""Additive angular margin (Deng et al. 2019), on the logits of a cosine head."""

import math

import tensorflow as tf

from polytag.losses.softmax import softmax


def arcface(
    logits: tf.Tensor, labels: tf.Tensor, scale: float = 64.0, margin: float = 0.5
) -> tf.Tensor:
    cosine = logits / scale
    sine = tf.sqrt(tf.maximum(1 - cosine * cosine, 1e-12))
    widened = cosine * math.cos(margin) - sine * math.sin(margin)
    # Past pi - margin, cos(t + margin) would rise again; the paper's linear penalty takes over.
    penalised = cosine - margin * math.sin(margin)
    true_class = tf.where(cosine > math.cos(math.pi - margin), widened, penalised)
    return softmax(scale * tf.where(labels > 0, true_class, cosine), labels)
