"""MobileNetV3 (Howard et al. 2019) and MobileNetV4 (Qin et al. 2024), with timm's module names.

Both end in a dense layer after the pooling, whose output is the feature. Their last map has each
position's part in that feature, so its mean is the feature, as any other backbone's is.
"""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import tensorflow as tf

from polytag.models.backbones.base import IMAGENET_MEAN, IMAGENET_STD, Backbone, Features
from polytag.models.backbones.convolutional import feature_maps, from_torch, unusual_arguments
from polytag.models.backbones.hub_transformers import stated_scaling
from polytag.models.context import Context
from polytag.models.ops import DEPTHWISE, ConvLayers
from polytag.support.arrays import Arrays
from polytag.support.errors import UserError


class Block(NamedTuple):
    """It widens, filters each channel, and narrows. Without `hidden` it is one convolution."""

    width: int
    kernel: int  # The side of its depthwise kernel, or 0 if it has none.
    hidden: int = 0
    stride: int = 1
    first_kernel: int = 0  # V4 may also filter each channel before it widens.
    squeezed: int = 0  # V3 may gate the channels (squeeze and excitation) through so many values.


class Layout(NamedTuple):
    stem: int
    groups: Sequence[Sequence[Block]]
    feature: int
    multiply_adds: float  # At 224 pixels.
    # So many use ReLU. If any are left, they, the stem and the feature use hard swish.
    relu_groups: int


# fmt: off
_V4_SMALL = Layout(32, [
    [Block(32, 3, stride=2), Block(32, 1)],
    [Block(96, 3, stride=2), Block(64, 1)],
    [Block(96, 5, 192, 2, 5), *[Block(96, 3, 192)] * 4, Block(96, 0, 384, 1, 3)],
    [Block(128, 3, 576, 2, 3), Block(128, 5, 512, 1, 5), Block(128, 5, 512), Block(128, 5, 384),
     *[Block(128, 3, 512)] * 2],
    [Block(960, 1)],
], 1280, 186e6, relu_groups=5)
_V3_LARGE = Layout(16, [
    [Block(16, 3, 16)],
    [Block(24, 3, 64, 2), Block(24, 3, 72)],
    [Block(40, 5, 72, 2, squeezed=24), *[Block(40, 5, 120, squeezed=32)] * 2],
    [Block(80, 3, 240, 2), Block(80, 3, 200), *[Block(80, 3, 184)] * 2],
    [Block(112, 3, 480, squeezed=120), Block(112, 3, 672, squeezed=168)],
    [Block(160, 5, 672, 2, squeezed=168), *[Block(160, 5, 960, squeezed=240)] * 2],
    [Block(960, 1)],
], 1280, 215e6, relu_groups=3)
_V3_SMALL = Layout(16, [
    [Block(16, 3, 16, 2, squeezed=8)],
    [Block(24, 3, 72, 2), Block(24, 3, 88)],
    [Block(40, 5, 96, 2, squeezed=24), *[Block(40, 5, 240, squeezed=64)] * 2],
    [Block(48, 5, 120, squeezed=32), Block(48, 5, 144, squeezed=40)],
    [Block(96, 5, 288, 2, squeezed=72), *[Block(96, 5, 576, squeezed=144)] * 2],
    [Block(576, 1)],
], 1024, 56e6, relu_groups=2)
# fmt: on


def _hard_sigmoid(x: tf.Tensor) -> tf.Tensor:
    return tf.nn.relu6(x + 3) * (1 / 6)


def _activated(x: tf.Tensor, is_relu: bool) -> tf.Tensor:
    # LiteRT's converter knows hard swish by this order of the factors.
    return tf.nn.relu(x) if is_relu else x * tf.nn.relu6(x + 3) * (1 / 6)


def _layer(layers: ConvLayers, x: tf.Tensor, is_relu: bool, *settings: Any) -> tf.Tensor:
    """Returns `conv_norm` with these settings, and its activation.

    Hard swish keeps channels from being evened out for eight bits. So there its gate has a
    convolution of its own, and the other factor is free to be scaled.
    """
    y = layers.conv_norm(x, *settings)
    if is_relu or not layers.context.in_integers:
        return _activated(y, is_relu)
    return y * _hard_sigmoid(layers.conv_norm(x, *settings))


@dataclass(frozen=True)
class MobileNet(Backbone):
    """Its maps are those of the stem and of the four stages, each of which halves the size."""

    variant: str = ""
    batch_norm_epsilon: float = 1e-5
    has_dense_layer: bool = True  # Otherwise the feature is the mean of the last convolution.
    layouts: ClassVar[Mapping[str, Layout]]  # By timm's name for the architecture.
    own_tensor: ClassVar[str]  # Only this generation has a tensor of that name.

    def __post_init__(self) -> None:
        if self.variant not in self.layouts:
            raise ValueError(f"{self.variant!r} is none of {', '.join(self.layouts)}")

    def __str__(self) -> str:
        return self.variant

    @property
    def layout(self) -> Layout:
        return self.layouts[self.variant]

    def branch(self, layers: ConvLayers, x: Any, name: str, block: Block, is_relu: bool) -> Any:
        raise NotImplementedError

    def dense(self, layers: ConvLayers, x: Any) -> Any:
        """Returns the last layer before its activation. It is an affine function of each cell."""
        raise NotImplementedError

    def _block(
        self, layers: ConvLayers, x: Any, shortcut: Any, name: str, block: Block, is_relu: bool
    ) -> Any:
        if not block.hidden:
            shape = block.width, block.kernel, block.stride
            return _activated(layers.conv_norm(x, f"{name}.conv", f"{name}.bn1", *shape), is_relu)
        y = self.branch(layers, x, name, block, is_relu)
        keeps_shape = block.stride == 1 and block.width == layers.channels(x)
        return layers.add(y, shortcut) if keeps_shape else y

    def _maps(self, layers: ConvLayers, x: Any) -> list[Any]:
        """The feature comes last, as a map of one cell."""
        stem, groups, _, _, relu_groups = self.layout
        only_relu, maps = relu_groups == len(groups), []
        first = functools.partial(_layer, layers, x, only_relu, "conv_stem", "bn1", stem, 3, 2)
        x = first()
        # A block needs other scales of the stem's channels than its shortcut does.
        shortcut = first() if layers.context.in_integers else x
        for group, blocks in enumerate(groups):
            maps += [x] if blocks[0].stride > 1 else []
            for at, block in enumerate(blocks):
                name, is_relu = f"blocks.{group}.{at}", group < relu_groups
                x = shortcut = self._block(layers, x, shortcut, name, block, is_relu)
        if not self.has_dense_layer:
            return [*maps, x, layers.mean_pool(x)]
        whole = self.dense(layers, layers.mean_pool(x))
        gate = tf.cast(whole > 0, whole.dtype) if only_relu else _hard_sigmoid(whole)
        return [*maps, gate * self.dense(layers, x), _activated(whole, only_relu)]

    def build(self, pixels: tf.Tensor, context: Context) -> Features:
        *maps, feature = feature_maps(self._maps, pixels, context, self.batch_norm_epsilon)
        return Features(maps, tf.reshape(feature, [-1, feature.shape[3]]))

    def trunk(self) -> Backbone:
        return replace(self, has_dense_layer=False)

    def stage_of(self, variable: str) -> int:
        if not (match := re.match(r"blocks\.(\d+)", variable)):
            return 3 if "_head" in variable else 0
        groups = self.layout.groups[: int(match[1]) + 1]
        return max(0, sum(blocks[0].stride > 1 for blocks in groups) - 1)

    def fine_tuning(self) -> Mapping[str, float]:
        """At a ResNet's rate, a short run forgets more of the pretraining than it learns."""
        return {"lr": 3e-4, "head_lr": 4.5e-3}

    def multiply_adds(self, size: int) -> int:
        return round(self.layout.multiply_adds * (size / 224) ** 2)

    @classmethod
    def recognise(cls, tensors: Arrays, hub_config: Any) -> tuple[Backbone, Arrays] | None:
        if not {"conv_stem.weight", cls.own_tensor} <= tensors.keys():
            return None
        weights = from_torch(tensors, "classifier")
        feature = weights["conv_head/kernel"].shape[3]
        by_width = next((n for n, each in cls.layouts.items() if each.feature == feature), "")
        name = str(hub_config.get("architecture") or by_width).partition(".")[0]
        if (odd := unusual_arguments(hub_config)) or name not in cls.layouts:
            raise UserError(
                f"it is a {' with '.join([name or cls.__name__, *odd])}, and of that family "
                f"polytag implements only {' and '.join(cls.layouts)}"
            )
        scaling: dict[str, Any] = {"mean": IMAGENET_MEAN, "std": IMAGENET_STD}
        scaling |= stated_scaling(hub_config)
        return cls(weights["conv_stem/kernel"].shape[2], variant=name, **scaling), weights


@dataclass(frozen=True)
class MobileNetV3(MobileNet):
    variant: str = "mobilenetv3_large_100"
    layouts = {"mobilenetv3_large_100": _V3_LARGE, "mobilenetv3_small_100": _V3_SMALL}
    own_tensor = "conv_head.bias"

    def fine_tuning(self) -> Mapping[str, float]:
        """The variance of a rarely active channel would vanish, and blow up the photos it is on."""
        return {"lr": 1.4e-4, "head_lr": 2.8e-3, "freeze_batch_norm": True}

    def branch(self, layers: ConvLayers, x: Any, name: str, block: Block, is_relu: bool) -> Any:
        widens = block.hidden != layers.channels(x)
        norms = iter(f"{name}.bn{number}" for number in (1, 2, 3))
        if widens:
            x = _layer(layers, x, is_relu, f"{name}.conv_pw", next(norms), block.hidden, 1)
        shape = DEPTHWISE, block.kernel, block.stride
        x = _layer(layers, x, is_relu, f"{name}.conv_dw", next(norms), *shape)
        if block.squeezed:
            few = layers.conv_bias(layers.mean_pool(x), f"{name}.se.conv_reduce", block.squeezed)
            gate = layers.conv_bias(layers.relu(few), f"{name}.se.conv_expand", block.hidden)
            x *= _hard_sigmoid(gate)
        last = f"{name}.conv_pwl" if widens else f"{name}.conv_pw"
        return layers.conv_norm(x, last, next(norms), block.width, 1)

    def dense(self, layers: ConvLayers, x: Any) -> Any:
        return layers.conv_bias(x, "conv_head", self.layout.feature)


@dataclass(frozen=True)
class MobileNetV4(MobileNet):
    variant: str = "mobilenetv4_conv_small"
    layouts = {"mobilenetv4_conv_small": _V4_SMALL}
    own_tensor = "norm_head.weight"

    def branch(self, layers: ConvLayers, x: Any, name: str, block: Block, is_relu: bool) -> Any:
        def layer(x: Any, part: str, *shape: int) -> Any:
            return layers.conv_norm(x, f"{name}.{part}.conv", f"{name}.{part}.bn", *shape)

        if block.first_kernel:
            x = layer(x, "dw_start", DEPTHWISE, block.first_kernel)
        x = layers.relu(layer(x, "pw_exp", block.hidden, 1))
        if block.kernel:
            x = layers.relu(layer(x, "dw_mid", DEPTHWISE, block.kernel, block.stride))
        return layer(x, "pw_proj", block.width, 1)

    def dense(self, layers: ConvLayers, x: Any) -> Any:
        # A small batch has too few pooled features to take statistics of.
        return layers.folded(x, "conv_head", "norm_head", self.layout.feature, 1)
