"""The layers of a pre-norm transformer, as TensorFlow ops on a context's variables.

Tokens are rows of a matrix, [batch x tokens, width], since TensorFlow fuses a bias and an
activation only into a product of matrices. The residual stream stays float32 in any precision.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from polytag.models.context import Context

ACTIVATIONS = ("gelu", "gelu_tanh", "swiglu")
_BY_HEAD = (0, 2, 1, 3)  # Swaps the axes of tokens and heads.
_CACHE_LINE = 16  # In float32 values.
_CUBIC = -0.75  # PyTorch's; TensorFlow's bicubic kernel has -0.5.


def small_normal(random: np.random.Generator, shape: Sequence[int]) -> np.ndarray:
    return 0.02 * random.standard_normal(tuple(shape), np.float32)


def bicubic_matrix(old: int, new: int) -> np.ndarray:
    """[new, old]: resamples an axis as the pretrained position embeddings expect."""
    places = (np.arange(new) + 0.5) * old / new - 0.5
    taps = np.floor(places)[:, None] + np.arange(-1, 3)
    gap = np.abs(taps - places[:, None])
    near = ((_CUBIC + 2) * gap - (_CUBIC + 3)) * gap**2 + 1
    far = _CUBIC * (((gap - 5) * gap + 8) * gap - 4)
    matrix = np.zeros((new, old), np.float32)
    cells = np.arange(new)[:, None], np.clip(taps, 0, old - 1).astype(int)
    np.add.at(matrix, cells, np.where(gap <= 1, near, far))
    return matrix


def normalised(tokens: tf.Tensor) -> tf.Tensor:
    """A layer norm without weights, over the last axis."""
    centred = tokens - tf.reduce_mean(tokens, -1, keepdims=True)
    return centred * tf.math.rsqrt(tf.reduce_mean(tf.square(centred), -1, keepdims=True) + 1e-6)


def _activate(x: tf.Tensor, kind: str) -> tf.Tensor:
    if kind == "swiglu":
        gate, value = tf.split(x, 2, 1)
        return gate * tf.sigmoid(gate) * value
    if kind == "gelu_tanh":
        return tf.nn.gelu(x, approximate=True)
    # tf.nn.gelu would use Erfc, which ONNX lacks.
    return 0.5 * x * (1 + tf.math.erf(x * math.sqrt(0.5)))


def _on_cpu() -> bool:
    return not tf.config.get_visible_devices("GPU")


def spare_units(width: int) -> int:
    """How many units of zero weight to add to a hidden layer, which they leave as it is.

    Rows of 1,536 or 3,072 weights all fall into the same few sets of a CPU's cache, which halves
    the speed of the product. oneDNN avoids that by itself only for a power of two.
    """
    collides = width % 512 == 0 and width.bit_count() > 1
    return _CACHE_LINE if collides and _on_cpu() else 0


@dataclass
class TransformerLayers:
    context: Context
    heads: int
    mlp_size: int
    activation: str
    epsilon: float

    def vector(self, name: str, width: int, start: float = 0.0) -> tf.Tensor:
        return self.context.variable(name, [width], start, decay=False)

    def table(self, name: str, rows: int, width: int) -> tf.Tensor:
        return self.context.variable(name, [rows, width], small_normal, decay=False)

    def _weights(
        self, name: str, inputs: int, width: int, scale: Any = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The output's `scale` is applied to the weights, which are fewer than the tokens."""
        kernel = self.context.variable(f"{name}/kernel", [inputs, width], small_normal)
        bias = self.vector(f"{name}/bias", width)
        return (kernel, bias) if scale is None else (kernel * scale, bias * scale)

    def _product(
        self, x: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor, activated: bool = False
    ) -> tf.Tensor:
        """A CPU's fused float32 product is slower than the plain one, and pays only where it takes
        in an activation too. Elsewhere an extra axis keeps TensorFlow from fusing it."""
        x, kernel, bias = (tf.cast(each, self.context.precision) for each in (x, kernel, bias))
        product = tf.matmul(x, kernel)
        plain = activated or self.context.training or self.context.portable
        if plain or x.dtype != tf.float32 or not _on_cpu():
            return tf.nn.bias_add(product, bias)
        return tf.squeeze(tf.expand_dims(product, 0) + bias, 0)

    def dense(self, x: tf.Tensor, name: str, width: int, scale: Any = None) -> tf.Tensor:
        return self._product(x, *self._weights(name, x.shape[1], width, scale))

    def norm(self, x: tf.Tensor, name: str) -> tf.Tensor:
        gamma = self.vector(f"{name}/gamma", x.shape[1], 1.0)
        beta = self.vector(f"{name}/beta", x.shape[1])
        mean = tf.reduce_mean(x, -1, keepdims=True)
        variance = tf.reduce_mean(tf.math.squared_difference(x, mean), -1, keepdims=True)
        return (x - mean) * tf.math.rsqrt(variance + self.epsilon) * gamma + beta

    def attention(
        self,
        queries: tf.Tensor,
        x: tf.Tensor,
        name: str,
        lengths: tuple[int, int],
        scale: Any = None,
    ) -> tf.Tensor:
        """`lengths` are the rows per image of `queries` and of `x`."""
        width, depth = x.shape[1], x.shape[1] // self.heads

        def by_head(rows: tf.Tensor, part: str, length: int, scale: Any = None) -> tf.Tensor:
            projected = self.dense(rows, f"{name}/{part}", width, scale)
            return tf.transpose(tf.reshape(projected, [-1, length, self.heads, depth]), _BY_HEAD)

        query = by_head(queries, "query", lengths[0], depth**-0.5)
        key, value = (by_head(x, part, lengths[1]) for part in ("key", "value"))
        weights = tf.nn.softmax(tf.matmul(query, key, transpose_b=True))
        mixed = tf.reshape(tf.transpose(tf.matmul(weights, value), _BY_HEAD), [-1, width])
        return tf.cast(self.dense(mixed, f"{name}/output", width, scale), tf.float32)

    def mlp(self, x: tf.Tensor, name: str, scale: Any = None) -> tf.Tensor:
        width, gated = x.shape[1], self.activation == "swiglu"
        kernel, bias = self._weights(f"{name}/in", width, self.mlp_size * (2 if gated else 1))
        out_kernel, out_bias = self._weights(f"{name}/out", self.mlp_size, width, scale)
        if not gated and not self.context.portable and (spare := spare_units(self.mlp_size)):
            kernel, bias = tf.pad(kernel, [[0, 0], [0, spare]]), tf.pad(bias, [[0, spare]])
            out_kernel = tf.pad(out_kernel, [[0, spare], [0, 0]])
        hidden = _activate(self._product(x, kernel, bias, activated=True), self.activation)
        return tf.cast(self._product(hidden, out_kernel, out_bias), tf.float32)

    def block(self, x: tf.Tensor, name: str, tokens: int, scaled: bool = False) -> tf.Tensor:
        """With `scaled`, each branch ends in a learned scale per channel."""
        first, second = (
            self.vector(f"{name}/scale{branch}", x.shape[1], 1.0) if scaled else None
            for branch in (1, 2)
        )
        normed = self.norm(x, f"{name}/norm1")
        x += self.attention(normed, normed, f"{name}/attention", (tokens, tokens), first)
        return x + self.mlp(self.norm(x, f"{name}/norm2"), f"{name}/mlp", second)
