"""What a head provides. The names of its weights start with `HEAD`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import tensorflow as tf

from polytag.models.backbones.base import Features
from polytag.models.context import Context
from polytag.support.arrays import Arrays

HEAD, KERNEL, BIAS = "logits/", "logits/dense/kernel", "logits/dense/bias"


@dataclass(frozen=True)
class Head:
    class_num: int
    # Per weight, the axis that runs over the classes. Fine-tuning keeps known classes along it.
    class_axes: ClassVar[Mapping[str, int]] = {}
    same_weights_as: ClassVar[str] = ""  # Another head, whose weights mean the same as its own.
    needs_positions: ClassVar[bool] = True  # False if the means of the maps are enough for it.
    # Beginnings of the names of its variables that are no weights.
    training_only: ClassVar[tuple[str, ...]] = ()

    def __call__(self, features: Features, context: Context) -> tf.Tensor:
        """The logits, [batch, classes]."""
        raise NotImplementedError

    @classmethod
    def sizes_in(cls, weights: Arrays) -> Mapping[str, int]:
        """Values of those fields that only its saved weights can tell."""
        return {}

    def starting_weights(self, log_odds: np.ndarray, width: int | None, seed: int) -> Arrays:
        """Those that should not come from their initializers.

        `log_odds` are the classes' priors. `width` is the pooled feature's, if it is pretrained.
        """
        return {}

    @property
    def remembers(self) -> bool:
        """Whether `remember` is called, which costs an exchange between the devices."""
        return False

    def remember(self, pooled: tf.Tensor, positive: tf.Tensor, context: Context) -> None:
        """Sets `context.updates` from the global batch's features and confident labels."""


class FittedHead(Head):
    """Its weights are solved in closed form, from one pass over the training images."""

    def describe(self, features: Features) -> tf.Tensor:
        """What `fit` needs to know of each image, [batch, width]."""
        return features.pooled

    def fit(self, descriptors: np.ndarray, labels: np.ndarray) -> Arrays:
        """`labels` lie in 0..1."""
        raise NotImplementedError
