"""What a head provides. The names of its weights start with `HEAD`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import tensorflow as tf

from polytag.models.backbones.base import Features
from polytag.models.context import Context
from polytag.models.heads import HEADS
from polytag.models.heads.examples import Examples, HeadFit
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

    @property
    def held_images(self) -> int:
        """The number of training images whose features are among its weights."""
        return 0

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
    """Takes no gradient steps: `polytag fit` solves it from a frozen backbone's pooled features."""

    needs_positions = False

    def fit(self, examples: Examples) -> HeadFit:
        raise NotImplementedError


def is_fitted(name: str) -> bool:
    return issubclass(HEADS.load(name), FittedHead)
