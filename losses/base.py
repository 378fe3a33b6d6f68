"""What a loss provides. The names of its variables start with "loss/".

A label is 0 (negative), in (0, 1] (positive with that confidence) or -1 (unknown: no loss and
no gradient).
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from polytag.models.context import Context


def known_only(labels: tf.Tensor, cells: tf.Tensor) -> tf.Tensor:
    return tf.where(labels >= 0, cells, 0.0)


@dataclass(frozen=True)
class Loss:
    single_label: ClassVar[bool] = False
    defaults: ClassVar[Mapping[str, Any]] = {}  # For settings that are unset.
    needs_head: ClassVar[str] = ""
    trains_bias: ClassVar[bool] = True

    def __call__(self, logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        """The loss of each cell. All three are float32 [batch, classes]."""
        raise NotImplementedError

    def statistics(self, labels: tf.Tensor) -> dict[str, tf.Tensor]:
        """Values to sum over the global batch before each training step."""
        return {}

    def in_training(self, cells: tf.Tensor, summed: Any, context: Context) -> tf.Tensor:
        """Reweighs the cells, given the `summed` statistics. It may add updates and summaries."""
        return cells

    def misgiving(self, frequencies: np.ndarray, batch_size: int) -> str:
        """Why it would learn badly from classes that are this frequent, or ""."""
        return ""
