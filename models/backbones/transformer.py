"""What the vision transformers share.

The feature is a summary of the whole image beside the mean of the patch tokens. The one map has
that summary beside each patch token, so that its mean is the feature, as heads and regions expect.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import tensorflow as tf

from polytag.models import integer_blocks
from polytag.models.backbones.base import Backbone, Features
from polytag.models.context import Context
from polytag.models.transformer_ops import ACTIVATIONS, TransformerLayers, bicubic_matrix
from polytag.support.arrays import Arrays

_STAGES = 4


@dataclass(frozen=True)
class VisionTransformer(Backbone):
    hidden_size: int = 768
    blocks: int = 12
    attention_heads: int = 12
    mlp_size: int = 3072
    activation: str = "gelu"
    norm_epsilon: float = 1e-6
    patch_size: int = 16
    position_grid: int = 14  # The patches per side that the position embeddings were learned for.
    interpolation = "bicubic"
    has_stages = True
    class_token: ClassVar[bool] = True
    scaled_branches: ClassVar[bool] = False

    def __post_init__(self) -> None:
        sizes = (self.hidden_size, self.blocks, self.attention_heads, self.mlp_size)
        if not all(type(n) is int and n > 0 for n in (*sizes, self.patch_size, self.position_grid)):
            raise ValueError("a transformer's sizes must be whole numbers above 0")
        if self.hidden_size % self.attention_heads:
            raise ValueError(f"{self.attention_heads} heads do not divide {self.hidden_size}")
        if self.activation not in ACTIVATIONS or not 0 < self.norm_epsilon < 1:
            raise ValueError("its activation or its epsilon is not sound")

    def __str__(self) -> str:
        name = f"{type(self).__name__}/{self.patch_size}"
        return f"{name} with {self.blocks} blocks of width {self.hidden_size}"

    def defaults(self) -> Mapping[str, Any]:
        return {"image_size": self.position_grid * self.patch_size, "resize": "squash"}

    def fine_tuning(self) -> Mapping[str, float]:
        return {"lr": 1e-4, "head_lr": 2e-3, "layer_decay": 0.75, "clip_norm": 1.0}

    @property
    def size_step(self) -> int:
        return self.patch_size

    def _block_of(self, variable: str) -> int:
        """The embeddings count as block -1, and what follows the blocks as one after the last."""
        if match := re.match(r"blocks/(\d+)/", variable):
            return int(match[1])
        return -1 if variable.startswith("embedding/") else self.blocks

    def stage_of(self, variable: str) -> int:
        return min(max(0, self._block_of(variable)) * _STAGES // self.blocks, _STAGES - 1)

    def layers_above(self, variable: str) -> int:
        return max(0, self.blocks - 1 - self._block_of(variable))

    def multiply_adds(self, size: int) -> int:
        """In the blocks, for one image."""
        tokens, width = (size // self.patch_size) ** 2 + self.class_token, self.hidden_size
        mlp = self.mlp_size * (3 if self.activation == "swiglu" else 2)
        return self.blocks * tokens * width * (4 * width + mlp + 2 * tokens)

    def layers(self, context: Context) -> TransformerLayers:
        return TransformerLayers(
            context, self.attention_heads, self.mlp_size, self.activation, self.norm_epsilon
        )

    def _positions(self, layers: TransformerLayers, side: int) -> tf.Tensor:
        grid, width = self.position_grid, self.hidden_size
        table = layers.table("embedding/positions", grid * grid, width)
        if side == grid:
            return table
        resample = bicubic_matrix(grid, side)
        rows = tf.matmul(resample, tf.reshape(table, [grid, grid * width]))
        return tf.reshape(tf.matmul(resample, tf.reshape(rows, [side, grid, width])), [-1, width])

    def _embed(self, pixels: tf.Tensor, layers: TransformerLayers, side: int) -> tf.Tensor:
        """[batch, tokens, width], the class token first."""
        width, line = self.hidden_size, self.patch_size * self.image_channels
        cells = tf.transpose(tf.reshape(pixels, [-1, self.patch_size, side, line]), [0, 2, 1, 3])
        patches = tf.reshape(cells, [-1, self.patch_size * line])
        x = tf.cast(layers.dense(patches, "embedding/patches", width), tf.float32)
        x = tf.reshape(x, [-1, side * side, width]) + self._positions(layers, side)
        if not self.class_token:
            return x
        token = layers.table("embedding/class_token", 1, width)
        return tf.concat([tf.tile(token[None], [tf.shape(x)[0], 1, 1]), x], 1)

    def summary(self, tokens: tf.Tensor, layers: TransformerLayers) -> tf.Tensor:
        """[batch, width], from all tokens after the last norm."""
        return tokens[:, 0]

    @property
    def _depths(self) -> list[int]:
        """Returns the number of blocks before the end of each stage."""
        return [-(-self.blocks * stage // _STAGES) for stage in range(1, _STAGES + 1)]

    def _streams(self, x: tf.Tensor, layers: TransformerLayers, count: int) -> list[tf.Tensor]:
        """Takes the embedded tokens. Returns them as rows at the end of each stage."""
        width, found = self.hidden_size, []
        if run := layers.context.integer_blocks.get(self):
            streams = tf.numpy_function(run, [x], [tf.float32] * len(self._depths), stateful=False)
            return [tf.reshape(each, [-1, width]) for each in streams]
        x = tf.reshape(x, [-1, width])
        for block in range(self.blocks):
            found.append(x := layers.block(x, f"blocks/{block}", count, self.scaled_branches))
        return [found[depth - 1] for depth in self._depths]

    @property
    def has_integer_blocks(self) -> bool:
        return integer_blocks.takes(self)

    def integer_blocks(self, weights: Arrays) -> Mapping[Backbone, Any]:
        takes = integer_blocks.takes(self)
        return {self: integer_blocks.IntegerBlocks(self, weights, self._depths)} if takes else {}

    def _last_blocks(self) -> range:
        return range(self._depths[-2], self.blocks)

    def tuning_start(self, weights: Arrays) -> Arrays:
        own = tuple(f"blocks/{block}/" for block in self._last_blocks())
        return {name: value for name, value in weights.items() if name.startswith(own)}

    def last_blocks(self, patches: tf.Tensor, context: Context) -> tf.Tensor:
        (_, count, width), layers = patches.shape, self.layers(context)
        x = tf.reshape(patches, [-1, width])
        for block in self._last_blocks():
            x = layers.block(x, f"blocks/{block}", count, self.scaled_branches)
        return tf.reshape(x, [-1, count, width])

    def build(self, pixels: tf.Tensor, context: Context) -> Features:
        self.check_size(pixels.shape[1])
        side, width = pixels.shape[1] // self.patch_size, self.hidden_size
        layers, count = self.layers(context), side * side + self.class_token
        streams = self._streams(self._embed(pixels, layers, side), layers, count)
        tokens = tf.reshape(layers.norm(streams[-1], "norm"), [-1, count, width])
        tokens = tf.ensure_shape(tokens, [pixels.shape[0], count, width])
        summary, patches = self.summary(tokens, layers), tokens[:, int(self.class_token) :]
        beside = tf.concat([tf.tile(summary[:, None], [1, side * side, 1]), patches], 2)
        pooled = tf.concat([summary, tf.reduce_mean(patches, 1)], 1)
        grids = (tf.reshape(x, [-1, count, width])[:, int(self.class_token) :] for x in streams)
        stages = [tf.reshape(each, [-1, side, side, width]) for each in grids]
        return Features([tf.reshape(beside, [-1, side, side, 2 * width])], pooled, stages)
