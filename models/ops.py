"""Initializers and layers, as TensorFlow ops on a context's variables."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from polytag.models import cpu_convolutions
from polytag.models.context import Context

BATCH_NORM_VARIABLES = ("gamma", "beta", "moving_mean", "moving_variance")
DEPTHWISE = 0  # As a number of filters: one for each channel, which sees only that channel.


def variance_scaling(random: np.random.Generator, shape: Sequence[int]) -> np.ndarray:
    """A normal truncated at two deviations, with variance 1 / fan-in."""
    values = random.standard_normal(int(np.prod(shape)), np.float32)
    outside = np.flatnonzero(np.abs(values) > 2)
    while len(outside):
        values[outside] = random.standard_normal(len(outside), np.float32)
        outside = outside[np.abs(values[outside]) > 2]
    deviation_after_truncation = 0.87962566
    return values.reshape(shape) / float(deviation_after_truncation * np.prod(shape[:-1]) ** 0.5)


def glorot_uniform(random: np.random.Generator, shape: Sequence[int]) -> np.ndarray:
    return (random.random(tuple(shape), np.float32) * 2 - 1) * (6 / sum(shape)) ** 0.5


def dense(features: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """Acts on the last axis of input of any rank."""
    if features.shape.rank == 2:
        return tf.matmul(features, kernel)
    return tf.tensordot(features, kernel, 1)


class ConvLayers:
    """Convolution and batch norm in the context's layout. Frozen norms use moving statistics."""

    def __init__(self, context: Context, epsilon: float) -> None:
        self.context, self.epsilon, self.data_format = context, epsilon, context.data_format
        self._channel_axis = 3 if context.data_format == "NHWC" else 1

    def _uses_batch(self, norm: str) -> bool:
        frozen = self.context.frozen_norm or self.context.is_frozen(f"{norm}/gamma")
        return self.context.training and not frozen

    def _pad(self, x: tf.Tensor, amount: int) -> tf.Tensor:
        paddings = [[0, 0], [amount, amount], [amount, amount]]
        paddings.insert(self._channel_axis, [0, 0])
        return tf.pad(x, paddings) if amount else x

    def _kernel(self, x: tf.Tensor, name: str, filters: int, size: int) -> tf.Variable:
        channels = x.shape[self._channel_axis]
        shape = (
            [size, size, 1, channels] if filters == DEPTHWISE else [size, size, channels, filters]
        )
        return self.context.variable(f"{name}/kernel", shape, variance_scaling)

    def _depthwise(self, x: tf.Tensor, kernel: tf.Tensor, stride: int) -> tf.Tensor:
        size, strides = kernel.shape[0], [1, stride, stride]
        strides.insert(self._channel_axis, 1)
        x, padding = (x, "SAME") if stride == 1 else (self._pad(x, size // 2), "VALID")
        kernel = tf.reshape(kernel, [size, size, -1, 1])
        return tf.nn.depthwise_conv2d(x, kernel, strides, padding, self.data_format)

    def _convolve(self, x: tf.Tensor, name: str, kernel: tf.Tensor, stride: int) -> tf.Tensor:
        kernel = tf.cast(kernel, x.dtype)
        if kernel.shape[2] != x.shape[self._channel_axis]:
            return self._depthwise(x, kernel, stride)
        # A frozen layer is faster in the library, which fuses it with its bias and activation.
        learns = not self.context.is_frozen(f"{name}/kernel")
        own = learns and self.context.plain_cpu and self.data_format == "NHWC"
        if own and (y := cpu_convolutions.convolve(x, kernel, stride)) is not None:
            return y
        if stride == 1:
            return tf.nn.conv2d(x, kernel, 1, "SAME", self.data_format)
        padded = self._pad(x, (kernel.shape[0] - 1) // 2)
        return tf.nn.conv2d(padded, kernel, stride, "VALID", self.data_format)

    def _norm_variables(self, name: str, channels: int) -> list[tf.Variable]:
        parts = zip(BATCH_NORM_VARIABLES, (1.0, 0.0, 0.0, 1.0), strict=True)
        return [
            self.context.variable(
                f"{name}/{part}", [channels], start, trainable="moving" not in part, decay=False
            )
            for part, start in parts
        ]

    def conv(self, x: tf.Tensor, name: str, filters: int, size: int, stride: int = 1) -> tf.Tensor:
        return self._convolve(x, name, self._kernel(x, name, filters, size), stride)

    def _synchronised(self, x: tf.Tensor, gamma: Any, beta: Any) -> tuple[tf.Tensor, ...]:
        over_replicas = self.context.mean_over_replicas
        assert over_replicas is not None
        axes = [axis for axis in range(4) if axis != self._channel_axis]
        wide = tf.cast(x, tf.float32)
        # Two rounds, since E[x^2] - E[x]^2 cancels badly in float32.
        mean = over_replicas(tf.reduce_mean(wide, axes, keepdims=True))
        centred = wide - mean
        variance = over_replicas(tf.reduce_mean(centred * centred, axes, keepdims=True))
        scale = tf.reshape(gamma, mean.shape) * tf.math.rsqrt(variance + self.epsilon)
        y = tf.cast(centred * scale + tf.reshape(beta, mean.shape), x.dtype)
        return y, tf.reshape(mean, [-1]), tf.reshape(variance, [-1])

    def norm(self, x: tf.Tensor, name: str) -> tf.Tensor:
        channels = x.shape[self._channel_axis]
        gamma, beta, moving_mean, moving_variance = self._norm_variables(name, channels)
        options = {"epsilon": self.epsilon, "data_format": self.data_format}
        fused = tf.compat.v1.nn.fused_batch_norm
        if not self._uses_batch(name):
            moving = (moving_mean, moving_variance)
            return fused(x, gamma, beta, *moving, is_training=False, **options)[0]
        if self.context.mean_over_replicas is None:
            y, mean, variance = fused(x, gamma, beta, **options)
        else:
            y, mean, variance = self._synchronised(x, gamma, beta)
            # The fused op reports the unbiased variance.
            count = tf.cast(tf.size(x) // channels, tf.float32) * self.context.replicas
            variance *= count / tf.maximum(count - 1, 1.0)
        momentum, statistics = self.context.norm_momentum, self.context.statistics
        statistics[f"{name}/moving_mean"] = mean + (moving_mean - mean) * momentum
        statistics[f"{name}/moving_variance"] = variance + (moving_variance - variance) * momentum
        return y

    def conv_norm(
        self, x: tf.Tensor, conv: str, norm: str, filters: int, size: int, stride: int = 1
    ) -> tf.Tensor:
        if self._uses_batch(norm):
            return self.norm(self.conv(x, conv, filters, size, stride), norm)
        return self.folded(x, conv, norm, filters, size, stride)

    def folded(
        self, x: tf.Tensor, conv: str, norm: str, filters: int, size: int, stride: int = 1
    ) -> tf.Tensor:
        """Folds batch norm, with its moving statistics, into the convolution before it."""
        kernel = self._kernel(x, conv, filters, size)
        gamma, beta, mean, variance = self._norm_variables(norm, kernel.shape[3])
        is_fixed = isinstance(kernel, tf.Tensor) and not tf.is_symbolic_tensor(kernel)
        with tf.init_scope() if is_fixed else contextlib.nullcontext():  # Once, not per batch.
            scale = gamma * tf.math.rsqrt(variance + self.epsilon)
            kernel, bias = kernel * scale, tf.cast(beta - mean * scale, x.dtype)
        return tf.nn.bias_add(self._convolve(x, conv, kernel, stride), bias, self.data_format)

    def conv_bias(self, x: tf.Tensor, name: str, filters: int) -> tf.Tensor:
        """Returns a 1x1 convolution that has a bias in place of batch norm."""
        bias = tf.cast(self.context.variable(f"{name}/bias", [filters], decay=False), x.dtype)
        return tf.nn.bias_add(self.conv(x, name, filters, 1), bias, self.data_format)

    def channels(self, x: tf.Tensor) -> int:
        return x.shape[self._channel_axis]

    def mean_pool(self, x: tf.Tensor) -> tf.Tensor:
        """Returns a map of one cell."""
        return tf.reduce_mean(x, [a for a in (1, 2, 3) if a != self._channel_axis], keepdims=True)

    def relu(self, x: tf.Tensor) -> tf.Tensor:
        return tf.nn.relu(x)

    def add(self, x: tf.Tensor, shortcut: tf.Tensor) -> tf.Tensor:
        if self.context.shared:  # Fused with a convolution by oneDNN, it is unsafe in threads.
            x, shortcut = (tf.ensure_shape(each, each.shape) for each in (x, shortcut))
        return x + shortcut

    def max_pool(self, x: tf.Tensor) -> tf.Tensor:
        """3x3, stride 2. It follows a ReLU, so padding with zeros never wins."""
        return tf.nn.max_pool2d(self._pad(x, 1), 3, 2, "VALID", self.data_format)


def softplus(x: tf.Tensor) -> tf.Tensor:
    """LiteRT computes TensorFlow's as log(1 + exp(x)), which overflows and loses small values."""
    tail = tf.exp(-tf.abs(x))
    series = tail * (1 - tail * (1 / 2 - tail * (1 / 3 - tail / 4)))
    return tf.nn.relu(x) + tf.where(tail < 0.03, series, tf.math.log(1 + tail))


def per_channel(maps: tf.Tensor, scale: Any, offset: Any) -> tf.Tensor:
    """Returns maps * scale + offset as a convolution, whose numbers stay exact in eight bits."""
    kernel = tf.reshape(scale, [1, 1, -1, 1])
    return tf.nn.bias_add(tf.nn.depthwise_conv2d(maps, kernel, [1] * 4, "VALID"), offset)
