"""What the two ResNet families share. Their maps are those of the stem and the four stages."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import tensorflow as tf

from polytag.models.backbones.base import Backbone, Features
from polytag.models.backbones.hub_transformers import stated_scaling
from polytag.models.context import Context
from polytag.models.cpu_convolutions import has_no_gpu
from polytag.models.ops import ConvLayers
from polytag.support.arrays import Arrays
from polytag.support.errors import UserError

FIRST_WIDTH = 64
BLOCKS = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
    200: (3, 24, 36, 3),
}
# timm's names for the plain network: today's, and those that it has since folded into them.
_PLAIN = r"(tv_|ssl_|swsl_)?resnet{0}|gluon_resnet{0}_v1b"
# Arguments of timm's constructor that leave inference as it is, or that the shapes reveal.
_HARMLESS = (
    "num_classes",
    "in_chans",
    "drop_rate",
    "drop_path_rate",
    "drop_block_rate",
    "zero_init_last",
)


def _check_stated_architecture(hub_config: Any, depth: int) -> None:
    """Anti-aliasing, dilation or another activation would not show in any tensor's shape."""
    name = str(hub_config.get("architecture") or hub_config.get("model_type") or "resnet")
    arguments = {"global_pool": hub_config.get("global_pool") or "avg"}
    arguments |= hub_config.get("model_args") or {}
    usual = {"global_pool": "avg", "output_stride": 32, "act_layer": "relu"}
    odd = [f"{k}={v}" for k, v in arguments.items() if k not in _HARMLESS and usual.get(k) != v]
    plain = name == "resnet" or re.fullmatch(_PLAIN.format(depth), name.partition(".")[0])
    if odd or not plain:
        raise UserError(
            f"its config.json asks for {' with '.join([name, *odd])}, which polytag does not "
            f"implement, though the tensors look like those of a plain resnet{depth}"
        )


@dataclass(frozen=True)
class ResNet(Backbone):
    resnet_size: int = 101
    batch_norm_epsilon: float = 1e-5
    block_name: ClassVar[str]  # A pattern whose groups are a block's stage and its number.

    def __str__(self) -> str:
        return f"{type(self).__name__}-{self.resnet_size}"

    def stages(self, layers: Any, x: Any) -> list[Any]:
        """`layers` is `ConvLayers`, or its copy in stock Keras."""
        raise NotImplementedError

    @property
    def stem_width(self) -> int:
        return FIRST_WIDTH

    def blocks(self) -> Iterator[tuple[int, int]]:
        for stage, count in enumerate(BLOCKS[self.resnet_size]):
            yield from ((stage, block) for block in range(count))

    def convolutions(self, stage: int, stride: int) -> list[tuple[int, int, int]]:
        """(filters, kernel size, stride) along a block's main branch."""
        width = FIRST_WIDTH << stage
        if self.resnet_size < 50:
            return [(width, 3, stride), (width, 3, 1)]
        return [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]

    def build(self, pixels: tf.Tensor, context: Context) -> Features:
        may_be_alone = pixels.shape[0] in (None, 1) and not (context.training or context.portable)
        if not (may_be_alone and has_no_gpu()):
            return Features.of(self._maps(pixels, context))
        # On AVX2, oneDNN convolves a lone image hundreds of times more slowly than a pair.
        count = tf.shape(pixels)[0]
        paired = tf.concat([pixels, pixels[: tf.maximum(2 - count, 0)]], 0)
        return Features.of([each[:count] for each in self._maps(paired, context)])

    def _maps(self, pixels: tf.Tensor, context: Context) -> list[tf.Tensor]:
        channels_first = context.data_format == "NCHW"
        x = tf.transpose(pixels, [0, 3, 1, 2]) if channels_first else pixels
        maps = self.stages(ConvLayers(context, self.batch_norm_epsilon), x)
        maps = [tf.transpose(each, [0, 2, 3, 1]) for each in maps] if channels_first else maps
        return [tf.cast(each, tf.float32) for each in maps]

    @classmethod
    def fitting(cls, weights: Arrays, stem: str, hub_config: Any) -> tuple[Backbone, Arrays] | None:
        """The depth whose kind and number of blocks come closest to those in `weights`."""
        if stem not in weights or weights[stem].ndim != 4:
            return None
        blocks = {match.groups() for name in weights if (match := re.match(cls.block_name, name))}
        bottlenecks = any("conv3" in name for name in weights)
        depths = [depth for depth in BLOCKS if (depth >= 50) == bottlenecks]
        depth = min(depths, key=lambda depth: abs(sum(BLOCKS[depth]) - len(blocks)))
        _check_stated_architecture(hub_config, depth)
        return cls(weights[stem].shape[2], resnet_size=depth, **stated_scaling(hub_config)), weights
