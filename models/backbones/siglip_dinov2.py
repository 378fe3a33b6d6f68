"""SigLIP and DINOv2 side by side. One learned from captions and one from pictures alone, so they
make different mistakes. SigLIP's feature comes first, where class names look for it.
"""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from polytag.models.backbones.base import Backbone, Features
from polytag.models.backbones.dinov2 import DINOv2
from polytag.models.backbones.siglip import SigLIP
from polytag.models.context import Context
from polytag.models.transformer_ops import normalised
from polytag.support.arrays import Arrays
from polytag.support.errors import UserError

SECOND = "dinov2/"  # Begins the names of its variables.


def _second(weights: Arrays) -> Arrays:
    return {n.removeprefix(SECOND): value for n, value in weights.items() if n.startswith(SECOND)}


@dataclass(frozen=True)
class SigLIPWithDINOv2(SigLIP):
    dinov2: tuple[Any, ...] = ()  # The values of its fields, in order.

    @classmethod
    def of(cls, first: Backbone, second: Backbone) -> "SigLIPWithDINOv2":
        if (type(first), type(second)) != (SigLIP, DINOv2):
            raise UserError("only a SigLIP and a DINOv2 can be joined with +, in that order")
        return cls(**vars(first), dinov2=dataclasses.astuple(second))

    def __post_init__(self) -> None:
        super().__post_init__()
        values = (tuple(value) if isinstance(value, list) else value for value in self.dinov2)
        object.__setattr__(self, "dinov2", dataclasses.astuple(DINOv2(*values)))  # type: ignore[arg-type]

    @property
    def second(self) -> DINOv2:
        return DINOv2(*self.dinov2)

    @property
    def size_step(self) -> int:
        return math.lcm(self.patch_size, self.second.patch_size)

    def __str__(self) -> str:
        return f"{super().__str__().replace(type(self).__name__, 'SigLIP')}, and {self.second}"

    def defaults(self) -> Mapping[str, Any]:
        steps = max(1, round(self.position_grid * self.patch_size / self.size_step))
        return {**super().defaults(), "image_size": steps * self.size_step}

    def stage_of(self, variable: str) -> int:
        own = variable.removeprefix(SECOND)
        return super().stage_of(own) if own == variable else self.second.stage_of(own)

    def layers_above(self, variable: str) -> int:
        own = variable.removeprefix(SECOND)
        return super().layers_above(own) if own == variable else self.second.layers_above(own)

    def multiply_adds(self, size: int) -> int:
        return super().multiply_adds(size) + self.second.multiply_adds(size)

    def integer_blocks(self, weights: Arrays) -> Mapping[Backbone, Any]:
        return {**super().integer_blocks(weights), **self.second.integer_blocks(_second(weights))}

    def tuning_start(self, weights: Arrays) -> Arrays:
        """Its stages are a blend of two networks, on which no block can run."""
        return {}

    def build(self, pixels: tf.Tensor, context: Context) -> Features:
        first = super().build(pixels, context)
        (scale, offset), wanted = self.pixel_transform(), self.second.pixel_transform()
        renormalised = (tf.cast(pixels, tf.float32) - offset) * (wanted[0] / scale) + wanted[1]
        second = self.second(renormalised, context.within(SECOND))

        def joined(own: tf.Tensor, other: tf.Tensor) -> tf.Tensor:
            return tf.concat([own, tf.image.resize(other, own.shape[1:3])], 3)

        stages = zip(first.stages, second.stages, strict=True)
        return Features(
            [joined(first.maps[0], second.maps[0])],
            tf.concat([first.pooled, second.pooled], 1),
            [joined(*map(normalised, each)) for each in stages],
        )

    @classmethod
    def recognise(cls, tensors: Any, hub_config: Any) -> None:
        """No single file holds it."""
