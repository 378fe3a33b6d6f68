"""From a feature map to logits."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from polytag.models.network import BIAS, KERNEL, Network
from polytag.models.ops import Variables, glorot_uniform


def prior_log_odds(positives: list[int], known: list[int]) -> np.ndarray:
    """The smoothed log-odds of each class: the starting bias of a sigmoid head."""
    present = np.asarray(positives, np.float64) + 1
    absent = np.maximum(np.asarray(known) - np.asarray(positives), 0) + 1
    return np.log(present / absent).astype(np.float32)


def linear(features: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """Acts on the last axis of input of any rank."""
    return (
        tf.matmul(features, kernel)
        if features.shape.rank == 2
        else tf.tensordot(features, kernel, 1)
    )


def csra(feature_map: tf.Tensor, kernel: tf.Tensor, weight: float, temperature: float) -> tf.Tensor:
    """Class-specific residual attention (Zhu and Wu 2021)."""
    _, height, width, channels = feature_map.shape
    scores = linear(tf.reshape(feature_map, [-1, height * width, channels]), kernel)
    attention = tf.nn.softmax(temperature * scores, axis=1)
    return tf.reduce_mean(scores, 1) + weight * tf.reduce_sum(attention * scores, 1)


def apply_head(
    network: Network,
    variables: Variables,
    feature_map: tf.Tensor,
    vary_prototypes: Callable[[tf.Tensor], tf.Tensor] | None = None,
    learn_bias: bool = True,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the logits and the pooled features."""
    kernel = variables(KERNEL, [feature_map.shape[-1], network.class_num], glorot_uniform)
    bias = variables(BIAS, [network.class_num], trainable=learn_bias)
    pooled = tf.reduce_mean(feature_map, [1, 2])
    if network.head == "csra":
        logits = csra(feature_map, kernel, network.csra_lambda, network.csra_temperature)
    elif network.head == "cosine":
        prototypes = tf.math.l2_normalize(kernel, 0)
        if vary_prototypes:
            prototypes = vary_prototypes(prototypes)
        logits = network.cosine_scale * linear(tf.math.l2_normalize(pooled, 1), prototypes)
    else:
        logits = linear(pooled, kernel)
    return logits + bias, pooled
