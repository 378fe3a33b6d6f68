"""A hidden layer on the standardised means of all maps.

The early maps tell colours and textures, which a small backbone's own feature has dropped. With
dropout it ranks rare tags about as well as a kernel regression does, and needs no row per image.
"""

import numpy as np
import tensorflow as tf

from polytag.models.backbones.base import Features
from polytag.models.context import Context
from polytag.models.heads.base import HEAD, Head
from polytag.models.ops import glorot_uniform, per_channel
from polytag.support.arrays import Arrays

_PREFIX = f"{HEAD}mlp/"
CENTRE, SCALE, HIDDEN_KERNEL, HIDDEN_BIAS, OUTPUT_KERNEL, OUTPUT_BIAS = (
    _PREFIX + name
    for name in ("centre", "scale", "hidden/kernel", "hidden/bias", "output/kernel", "output/bias")
)
_VARIANCE = f"{_PREFIX}variance"
UNITS = 1024
_DROPOUT = 0.4
# Of its map's mean deviation, a channel gets this share more, so that a silent one is not blown up.
_FLOOR = 0.1


def _scales(variance: tf.Tensor, widths: list[int]) -> tf.Tensor:
    """A narrow map counts for more than its few channels would."""
    parts = zip(tf.split(tf.sqrt(variance), widths), widths, strict=True)
    return tf.concat(
        [
            float(np.mean(widths) / width) ** 0.25 / (own + _FLOOR * tf.reduce_mean(own) + 1e-3)
            for own, width in parts
        ],
        0,
    )


class Mlp(Head):
    class_axes = {OUTPUT_KERNEL: 1, OUTPUT_BIAS: 0}
    needs_positions = False
    training_only = (_VARIANCE,)

    def _standardised(self, features: Features, context: Context) -> tf.Tensor:
        """It uses moving statistics in training too, so any size of batch works."""
        means, widths = features.means(), [each.shape[3] for each in features.maps]
        centre = context.variable(CENTRE, means.shape[1:], trainable=False)
        scale = context.variable(SCALE, means.shape[1:], 1.0, trainable=False)
        if context.training:
            variance = context.variable(_VARIANCE, means.shape[1:], 1.0, trainable=False)
            offsets, share = tf.stop_gradient(means) - centre, 1 - context.norm_momentum
            variance = variance + share * (tf.reduce_mean(tf.square(offsets), 0) - variance)
            context.statistics[CENTRE] = centre + share * tf.reduce_mean(offsets, 0)
            context.statistics[_VARIANCE] = variance
            context.statistics[SCALE] = _scales(variance, widths)
        if not context.portable:
            return (means - centre) * scale
        # In eight bits, the maps' means could not share one range before they are standardised.
        earlier = [tf.reduce_mean(each, [1, 2], keepdims=True) for each in features.maps[:-1]]
        cells = [*earlier, tf.reshape(features.pooled, [-1, 1, 1, widths[-1]])]
        parts = zip(cells, tf.split(scale, widths), tf.split(-centre * scale, widths), strict=True)
        return tf.reshape(tf.concat([per_channel(*part) for part in parts], 3), [-1, sum(widths)])

    def hidden(self, features: Features, context: Context) -> tf.Tensor:
        inputs = context.dropout(self._standardised(features, context), _DROPOUT, CENTRE)
        kernel = context.variable(HIDDEN_KERNEL, [inputs.shape[1], UNITS], glorot_uniform)
        return tf.nn.relu(tf.matmul(inputs, kernel) + context.variable(HIDDEN_BIAS, [UNITS]))

    def output(self, hidden: tf.Tensor, context: Context) -> tf.Tensor:
        kernel = context.variable(OUTPUT_KERNEL, [UNITS, self.class_num])
        return tf.matmul(hidden, kernel) + context.variable(
            OUTPUT_BIAS, [self.class_num], decay=False
        )

    def __call__(self, features: Features, context: Context) -> tf.Tensor:
        return self.output(self.hidden(features, context), context)

    def starting_weights(self, log_odds: np.ndarray, width: int | None, seed: int) -> Arrays:
        return {OUTPUT_BIAS: log_odds}
