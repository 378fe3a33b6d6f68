"""What a head provides. The names of its weights start with `HEAD`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import tensorflow as tf

from polytag.models.backbones.base import Features
from polytag.models.context import Context
from polytag.models.heads import HEADS
from polytag.models.heads.examples import Examples, HeadFit
from polytag.support.arrays import Arrays

if TYPE_CHECKING:
    from polytag.models.heads.attention import PatchAttention

HEAD, KERNEL, BIAS = "logits/", "logits/dense/kernel", "logits/dense/bias"
_NUDGE = 0.05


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

    @property
    def voters(self) -> Sequence["PatchAttention"]:
        """Its parts that need `patches`. Their stored outputs can come as `Features.votes`."""
        return ()

    def describe(self, features: Features) -> tf.Tensor:
        """Returns what is worth storing of a frozen backbone's pass. The pooled feature ends it."""
        return features.means()

    def patches(self, features: Features) -> tf.Tensor:
        """Returns the map from which it can tell where a tag is."""
        return features.maps[-1]

    def heatmaps(self, described: tf.Tensor, patches: tf.Tensor, context: Context) -> tf.Tensor:
        """Takes those two for one image. Returns each patch's part in each logit.

        They are [rows, columns, classes]. The pooled feature is moved a little towards each patch,
        which for a linear head gives its class activation map (Zhou et al. 2016).
        """
        _, rows, columns, width = patches.shape
        pooled = described[:, -width:]
        moved = pooled + _NUDGE * (tf.reshape(patches, [-1, width]) - pooled)
        maps = (
            tf.tile(described[:, :-width], [1 + rows * columns, 1]),
            tf.concat([pooled, moved], 0),
        )
        logits = self(Features.of([each[:, None, None] for each in maps]), context)
        return tf.reshape(logits[1:] - logits[:1], [rows, columns, -1]) / (_NUDGE * rows * columns)

    @classmethod
    def sizes_in(cls, weights: Arrays) -> Mapping[str, Any]:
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

    @property
    def takes_votes(self) -> bool:
        """Whether `fit` mixes in `Examples.votes`, so that heads are worth training for it."""
        return False

    def fit(self, examples: Examples) -> HeadFit:
        raise NotImplementedError


def is_fitted(name: str) -> bool:
    return issubclass(HEADS.load(name), FittedHead)
