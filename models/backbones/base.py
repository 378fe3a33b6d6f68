"""What a backbone provides."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import tensorflow as tf

from polytag.models.context import Context
from polytag.models.regions import pool_regions
from polytag.support.arrays import Arrays
from polytag.support.errors import UserError

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Features(NamedTuple):
    maps: list[tf.Tensor]  # Each float32 [batch, height, width, channels], from shallow to deep.
    pooled: tf.Tensor  # float32 [batch, width]: the mean of the last map.
    # A transformer's patch tokens after each quarter of its blocks, shaped as maps are.
    stages: Sequence[tf.Tensor] = ()
    # Where only stored means are at hand: the stored outputs of the heads that need positions.
    votes: Mapping[str, tf.Tensor] | None = None

    @classmethod
    def of(cls, maps: list[tf.Tensor]) -> "Features":
        return cls(maps, tf.reduce_mean(maps[-1], [1, 2]))

    def means(self) -> tf.Tensor:
        """The channel means of every map, side by side."""
        earlier = [tf.reduce_mean(each, [1, 2]) for each in self.maps[:-1]]
        return tf.concat([*earlier, self.pooled], 1)

    @classmethod
    def from_means(cls, means: tf.Tensor, widths: Sequence[int]) -> "Features":
        """Maps of one cell each."""
        return cls.of([part[:, None, None] for part in tf.split(means, list(widths), 1)])


@dataclass(frozen=True)
class Backbone:
    """Its fields are stored with the model, and rebuild it around its weights."""

    image_channels: int = 3
    # Of pixels in 0..1. These values give ML-Images' range of -1 to 1.
    mean: tuple[float, ...] = (0.5,)
    std: tuple[float, ...] = (0.5,)
    interpolation: ClassVar[str] = "bilinear"  # Or bicubic, lanczos3 or nearest.
    has_stages: ClassVar[bool] = False  # Whether it gives `Features.stages`.

    def __str__(self) -> str:
        return type(self).__name__

    def build(self, pixels: tf.Tensor, context: Context) -> Features:
        """`pixels` are normalised, [batch, size, size, channels], in the context's precision."""
        raise NotImplementedError

    def stage_of(self, variable: str) -> int:
        """From 0, which includes the stem, to 3. Stages are frozen from the first on."""
        raise NotImplementedError

    def layers_above(self, variable: str) -> int:
        """How many times `--layer_decay` lowers its rate."""
        return 3 - self.stage_of(variable)

    @property
    def size_step(self) -> int:
        """The side of its images must be a multiple of this."""
        return 1

    def check_size(self, size: int) -> None:
        if size % (step := self.size_step):
            below = max(1, size // step) * step
            raise UserError(
                f"--image_size={size} is no multiple of {step}, as the patches of the {self} need; "
                f"take {below} or {below + step}"
            )

    def multiply_adds(self, size: int) -> int:
        """Roughly, for one image; 0 if it does not know. `--minutes` is planned with it."""
        return 0

    def trunk(self) -> "Backbone":
        """Returns it without any layers after the pooling, for a head that has its own."""
        return self

    def fine_tuning(self) -> Mapping[str, float]:
        """Its settings under `--recipe=finetune`. The rates are for a batch of 32."""
        return {"lr": 1.2e-3, "head_lr": 6e-3}

    def defaults(self) -> Mapping[str, Any]:
        """How it wants its images: values for `image_size` and `resize`, if they are unset."""
        return {}

    @classmethod
    def recognise(cls, tensors: Arrays, hub_config: Any) -> "tuple[Backbone, Arrays] | None":
        """If the pretrained tensors are its own: the backbone, and those under its names.

        Raises UserError if they look like its own, but `hub_config` asks for another network.
        """
        return None

    def regions(self, features: Features, boxes: tf.Tensor, sizes: tf.Tensor) -> Features:
        """A row for each box in place of each image."""
        maps, stages = (
            [pool_regions(each, boxes, sizes) for each in parts]
            for parts in (features.maps, features.stages)
        )
        return Features.of(maps)._replace(stages=stages)

    def integer_blocks(self, weights: Arrays) -> Mapping["Backbone", Any]:
        """Returns `Context.integer_blocks` for these weights. Most backbones have none."""
        return {}

    @property
    def has_integer_blocks(self) -> bool:
        return False

    def tuning_start(self, weights: Arrays) -> Arrays:
        """Returns the weights of `last_blocks`, or none if it cannot run these apart."""
        return {}

    def last_blocks(self, patches: tf.Tensor, context: Context) -> tf.Tensor:
        """Runs the last quarter of the blocks on [batch, patches, width] from the stage before."""
        raise NotImplementedError

    def pixel_transform(self) -> tuple[np.ndarray, np.ndarray]:
        """The scale and offset, per channel, that normalise values in 0..255."""
        mean, std = (
            np.resize(np.array(x, "f"), self.image_channels) for x in (self.mean, self.std)
        )
        return 1 / (255 * std), -mean / std

    def __call__(self, images: tf.Tensor, context: Context) -> Features:
        """uint8 pixels are normalised here; floats already are."""
        if images.dtype == tf.uint8:
            scale, offset = self.pixel_transform()
            images = tf.cast(images, tf.float32) * scale + offset
        return self.build(tf.cast(images, context.precision), context)
