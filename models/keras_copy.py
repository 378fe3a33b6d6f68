"""The ResNets and their heads in stock Keras layers, for a `.keras` file that needs no polytag."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from polytag.models.backbones.resnet import ResNet
from polytag.models.heads import distilled, exemplars
from polytag.models.heads.base import BIAS, KERNEL, Head
from polytag.models.heads.cosine import Cosine
from polytag.models.heads.csra import Csra
from polytag.models.heads.linear import Linear
from polytag.models.ops import BATCH_NORM_VARIABLES
from polytag.support.arrays import Arrays

KERAS_HEADS = (Linear, Csra, Cosine)


def _with_weights(layer: Any, x: Any, weights: list[np.ndarray]) -> Any:
    y = layer(x)
    layer.set_weights(weights)
    return y


class _KerasLayers:
    def __init__(self, weights: Arrays, epsilon: float) -> None:
        self._weights, self._epsilon = weights, epsilon

    def conv(self, x: Any, name: str, filters: int, size: int, stride: int = 1) -> Any:
        if stride > 1 and size > 1:
            x = keras.layers.ZeroPadding2D((size - 1) // 2)(x)
        padding = "same" if stride == 1 else "valid"
        layer = keras.layers.Conv2D(
            filters,
            size,
            stride,
            padding,
            use_bias=False,
            kernel_initializer="zeros",
            name=name.replace("/", "."),
        )
        return _with_weights(layer, x, [self._weights[f"{name}/kernel"]])

    def norm(self, x: Any, name: str) -> Any:
        layer = keras.layers.BatchNormalization(epsilon=self._epsilon, name=name.replace("/", "."))
        return _with_weights(layer, x, [self._weights[f"{name}/{n}"] for n in BATCH_NORM_VARIABLES])

    def conv_norm(
        self, x: Any, conv: str, norm: str, filters: int, size: int, stride: int = 1
    ) -> Any:
        return self.norm(self.conv(x, conv, filters, size, stride), norm)

    def relu(self, x: Any) -> Any:
        return keras.layers.ReLU()(x)

    def add(self, x: Any, shortcut: Any) -> Any:
        return keras.layers.Add()([x, shortcut])

    def max_pool(self, x: Any) -> Any:
        return keras.layers.MaxPooling2D(3, 2)(keras.layers.ZeroPadding2D(1)(x))


def _logits(head: Head, weights: Arrays, maps: Any, pooled: Any) -> Any:
    layers, kernel = keras.layers, weights[KERNEL]
    if isinstance(head, Cosine):
        kernel = head.cosine_scale * tf.math.l2_normalize(kernel, 0).numpy()
        pooled = layers.UnitNormalization()(pooled)
    logits = _with_weights(layers.Dense(head.class_num), pooled, [kernel, weights[BIAS]])
    if not isinstance(head, Csra):
        return logits
    positions = layers.Reshape((maps.shape[1] * maps.shape[2], maps.shape[3]))(maps)
    scores = _with_weights(layers.Dense(head.class_num, use_bias=False), positions, [kernel])
    attention = layers.Softmax(axis=1)(layers.Rescaling(head.csra_temperature)(scores))
    mean = layers.GlobalAveragePooling1D()(layers.Multiply()([attention, scores]))
    return layers.Add()([logits, layers.Rescaling(head.csra_lambda * positions.shape[1])(mean)])


def _blended(weights: Arrays, maps: list[Any], logits: Any) -> Any:
    """`Exemplars.blend`."""
    layers, log = keras.layers, keras.ops.log if hasattr(keras, "ops") else tf.math.log
    scale = weights[exemplars.SCALE]
    x = layers.Concatenate()([layers.GlobalAveragePooling2D()(each) for each in maps])
    x = layers.Rescaling(scale.tolist(), (-weights[exemplars.CENTRE] * scale).tolist())(x)
    x, prefix = layers.UnitNormalization()(x), exemplars.PREFIX
    if units := distilled.hidden_units(weights, prefix):
        hidden = [
            weights[prefix + name] for name in (distilled.HIDDEN_KERNEL, distilled.HIDDEN_BIAS)
        ]
        x = _with_weights(layers.Dense(units, "relu"), x, hidden)
        output = weights[prefix + distilled.OUTPUT_KERNEL]
    else:
        points, sharpness = weights[exemplars.SUPPORT_VECTORS], exemplars.SHARPNESS
        hidden = [sharpness * points.T, np.full(len(points), -sharpness)]
        x = _with_weights(layers.Dense(len(points), "exponential"), x, hidden)
        output = weights[exemplars.COEFFICIENTS]
    estimate = _with_weights(layers.Dense(logits.shape[1]), x, [output, weights[exemplars.PRIOR]])
    steep = exemplars.STEEPNESS
    parts = [layers.Rescaling(1 - exemplars.SHARE)(logits)]
    for sign, offset in ((1, 0), (-1, steep)):
        side = layers.Activation("softplus")(layers.Rescaling(sign * steep, offset)(estimate))
        side = log(layers.Rescaling(1, exemplars.FLOOR)(side))
        parts.append(layers.Rescaling(sign * exemplars.SHARE)(side))
    return layers.Add()(parts)


def keras_model(backbone: ResNet, head: Head, weights: Arrays, size: int, softmax: bool) -> Any:
    """Takes pixels in 0..255, already a square of `size`; gives {"scores", "features"}."""
    pixels = keras.Input((size, size, backbone.image_channels), name="pixels")
    scale, offset = backbone.pixel_transform()
    x = keras.layers.Rescaling(scale.tolist(), offset.tolist())(pixels)
    maps = backbone.stages(_KerasLayers(weights, backbone.batch_norm_epsilon), x)
    pooled = keras.layers.GlobalAveragePooling2D(name="features")(maps[-1])
    activation = keras.layers.Activation("softmax" if softmax else "sigmoid", name="scores")
    logits = _logits(head, weights, maps[-1], pooled)
    scores = activation(_blended(weights, maps, logits) if exemplars.are_in(weights) else logits)
    return keras.Model(pixels, {"scores": scores, "features": pooled}, name="polytag")
