"""The few layers that the ResNets are made of, as TensorFlow ops on named variables."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from polytag.support.arrays import Initializer

BATCH_NORM_VARIABLES = ("gamma", "beta", "moving_mean", "moving_variance")


class Variables(Protocol):
    """Gives the variable of that name, creating it on first use."""

    def __call__(
        self,
        name: str,
        shape: Sequence[int],
        initializer: Initializer = 0.0,
        *,
        trainable: bool = True,
        decay: bool = True,
        dtype: str = "float32",
    ) -> tf.Variable: ...


class Layers(Protocol):
    """What a ResNet is written against: TensorFlow ops, Keras layers, or only shapes."""

    def enter_stage(self, stage: int) -> None: ...
    def conv(self, x: Any, name: str, filters: int, size: int, stride: int = 1) -> Any: ...
    def norm(self, x: Any, name: str) -> Any: ...
    def conv_norm(
        self, x: Any, conv: str, norm: str, filters: int, size: int, stride: int = 1
    ) -> Any: ...
    def relu(self, x: Any) -> Any: ...
    def add(self, x: Any, shortcut: Any) -> Any: ...
    def max_pool(self, x: Any) -> Any: ...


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


@dataclass
class GraphLayers:
    """One pass through a network.

    Frozen stages have untrainable variables and use their moving statistics, so no gradient
    reaches them. New moving statistics are collected in `statistics`, not assigned.
    """

    variables: Variables
    training: bool = False
    epsilon: float = 1e-5
    momentum: Any = 0.997
    data_format: str = "NHWC"
    frozen_stages: int = 0
    frozen_norm: bool = False
    mean_over_replicas: Callable[[tf.Tensor], tf.Tensor] | None = None
    replicas: int = 1
    statistics: dict[str, tf.Tensor] = field(default_factory=dict)
    _frozen: bool = False

    def enter_stage(self, stage: int) -> None:
        self._frozen = stage < self.frozen_stages

    @property
    def _channel_axis(self) -> int:
        return 3 if self.data_format == "NHWC" else 1

    @property
    def _uses_batch(self) -> bool:
        return self.training and not (self._frozen or self.frozen_norm)

    def _pad(self, x: tf.Tensor, amount: int) -> tf.Tensor:
        paddings = [[0, 0], [amount, amount], [amount, amount]]
        paddings.insert(self._channel_axis, [0, 0])
        return tf.pad(x, paddings) if amount else x

    def _kernel(self, x: tf.Tensor, name: str, filters: int, size: int) -> tf.Variable:
        shape = [size, size, x.shape[self._channel_axis], filters]
        return self.variables(f"{name}/kernel", shape, variance_scaling, trainable=not self._frozen)

    def _convolve(self, x: tf.Tensor, kernel: tf.Tensor, stride: int) -> tf.Tensor:
        kernel = tf.cast(kernel, x.dtype)
        if stride == 1:
            return tf.nn.conv2d(x, kernel, 1, "SAME", self.data_format)
        padded = self._pad(x, (kernel.shape[0] - 1) // 2)
        return tf.nn.conv2d(padded, kernel, stride, "VALID", self.data_format)

    def _norm_variables(self, name: str, channels: int) -> list[tf.Variable]:
        learnt = not self._frozen
        return [
            self.variables(f"{name}/{part}", [channels], start, trainable=trainable, decay=False)
            for part, start, trainable in zip(
                BATCH_NORM_VARIABLES,
                (1.0, 0.0, 0.0, 1.0),
                (learnt, learnt, False, False),
                strict=True,
            )
        ]

    def conv(self, x: tf.Tensor, name: str, filters: int, size: int, stride: int = 1) -> tf.Tensor:
        return self._convolve(x, self._kernel(x, name, filters, size), stride)

    def _synchronised(self, x: tf.Tensor, gamma: Any, beta: Any) -> tuple[tf.Tensor, ...]:
        assert self.mean_over_replicas is not None
        axes = [axis for axis in range(4) if axis != self._channel_axis]
        wide = tf.cast(x, tf.float32)
        # Two rounds, since E[x^2] - E[x]^2 cancels badly in float32.
        mean = self.mean_over_replicas(tf.reduce_mean(wide, axes, keepdims=True))
        centred = wide - mean
        variance = self.mean_over_replicas(tf.reduce_mean(centred * centred, axes, keepdims=True))
        scale = tf.reshape(gamma, mean.shape) * tf.math.rsqrt(variance + self.epsilon)
        y = tf.cast(centred * scale + tf.reshape(beta, mean.shape), x.dtype)
        return y, tf.reshape(mean, [-1]), tf.reshape(variance, [-1])

    def norm(self, x: tf.Tensor, name: str) -> tf.Tensor:
        channels = x.shape[self._channel_axis]
        gamma, beta, moving_mean, moving_variance = self._norm_variables(name, channels)
        options = {"epsilon": self.epsilon, "data_format": self.data_format}
        fused = tf.compat.v1.nn.fused_batch_norm
        if not self._uses_batch:
            moving = (moving_mean, moving_variance)
            return fused(x, gamma, beta, *moving, is_training=False, **options)[0]
        if self.mean_over_replicas is None:
            y, mean, variance = fused(x, gamma, beta, **options)
        else:
            y, mean, variance = self._synchronised(x, gamma, beta)
            # The fused op reports the unbiased variance.
            count = tf.cast(tf.size(x) // channels, tf.float32) * self.replicas
            variance *= count / tf.maximum(count - 1, 1.0)
        for part, old, new in (
            ("mean", moving_mean, mean),
            ("variance", moving_variance, variance),
        ):
            self.statistics[f"{name}/moving_{part}"] = new + (old - new) * self.momentum
        return y

    def conv_norm(
        self, x: tf.Tensor, conv: str, norm: str, filters: int, size: int, stride: int = 1
    ) -> tf.Tensor:
        """With moving statistics, batch norm is folded into the convolution before it."""
        if self._uses_batch:
            return self.norm(self.conv(x, conv, filters, size, stride), norm)
        kernel = self._kernel(x, conv, filters, size)
        gamma, beta, mean, variance = self._norm_variables(norm, filters)
        scale = gamma * tf.math.rsqrt(variance + self.epsilon)
        bias = tf.cast(beta - mean * scale, x.dtype)
        return tf.nn.bias_add(self._convolve(x, kernel * scale, stride), bias, self.data_format)

    def relu(self, x: tf.Tensor) -> tf.Tensor:
        return tf.nn.relu(x)

    def add(self, x: tf.Tensor, shortcut: tf.Tensor) -> tf.Tensor:
        return x + shortcut

    def max_pool(self, x: tf.Tensor) -> tf.Tensor:
        """3x3, stride 2. It follows a ReLU, so padding with zeros never wins."""
        return tf.nn.max_pool2d(self._pad(x, 1), 3, 2, "VALID", self.data_format)


@dataclass
class ShapeLayers:
    """Lists a network's variables without building it: `x` is only a number of channels."""

    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)

    def enter_stage(self, stage: int) -> None:
        pass

    def conv(self, x: int, name: str, filters: int, size: int, stride: int = 1) -> int:
        self.shapes[f"{name}/kernel"] = (size, size, x, filters)
        return filters

    def norm(self, x: int, name: str) -> int:
        self.shapes |= {f"{name}/{part}": (x,) for part in BATCH_NORM_VARIABLES}
        return x

    def conv_norm(
        self, x: int, conv: str, norm: str, filters: int, size: int, stride: int = 1
    ) -> int:
        return self.norm(self.conv(x, conv, filters, size), norm)

    def relu(self, x: int) -> int:
        return x

    def add(self, x: int, shortcut: int) -> int:
        return x

    def max_pool(self, x: int) -> int:
        return x
