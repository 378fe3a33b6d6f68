"""What the two ResNet families share. Their maps are those of the stem and the four stages."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import tensorflow as tf

from polytag.models.backbones.base import Backbone, Features
from polytag.models.backbones.convolutional import feature_maps, unusual_arguments
from polytag.models.backbones.hub_transformers import stated_scaling
from polytag.models.context import Context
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


def _check_stated_architecture(hub_config: Any, depth: int) -> None:
    """Anti-aliasing, dilation or another activation would not show in any tensor's shape."""
    name = str(hub_config.get("architecture") or hub_config.get("model_type") or "resnet")
    odd = unusual_arguments(hub_config, act_layer="relu")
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
        return Features.of(feature_maps(self.stages, pixels, context, self.batch_norm_epsilon))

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
