"""A head in which each tag attends to the patches, so that a small spot can decide it.

It is an ensemble with a member for each fold, which has not learned from that fold. So every
training image has a vote that owes nothing to its own labels, and no further model is trained.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from polytag.models.backbones.base import Backbone
from polytag.models.context import Context
from polytag.models.heads.base import HEAD
from polytag.models.transformer_ops import normalised, small_normal
from polytag.support.arrays import Arrays

ATTENTION, TUNED = "attention", "tuned"
PROJECTION, OFFSET = "projection/kernel", "projection/bias"
# How much each of its tags adds to each class, and how much is kept of the estimate before it.
MIX, KEPT = "mix/kernel", "mix/kept"
HIDDEN, OUTPUT, BIAS = "hidden/kernel", "output/kernel", "output/bias"
STAGES_SEEN = 3  # The last ones. Small flaws show best half-way, and kinds of things at the end.
_SHARPNESS = 2.0  # Of the softmax. Saved models are scored with it.
_MOST_AXES, _UNITS, _DROPOUT = 256, 128, 0.3


def prefix_of(name: str) -> str:
    return f"{HEAD}{name}/"


def member_prefix(number: int) -> str:
    return f"members/{number}/"


def sizes_of(weights: Arrays, name: str) -> tuple[int, ...]:
    """Returns the last fields of the `PatchAttention` of that name, if it is among the weights."""
    pattern = re.escape(prefix_of(name)) + rf"members/\d+/{BIAS}"
    if not (biases := [value for key, value in weights.items() if re.fullmatch(pattern, key)]):
        return ()
    axes, units = weights[prefix_of(name) + member_prefix(0) + HIDDEN].shape
    return len(biases[0]), axes, len(biases), units


def projection_for(tokens: np.ndarray) -> Arrays:
    """Takes sample rows, and returns the weights that map them to their principal axes.

    The axes are whitened half-way. Whitening them fully did worse on small flaws.
    """
    centre, deviation = tokens.mean(0), tokens.std(0) + 1e-4
    scaled = (tokens - centre) / deviation
    variances, axes = np.linalg.eigh(scaled.T @ scaled / len(scaled))
    variances, axes = variances[-_MOST_AXES:].clip(1e-4), axes[:, -_MOST_AXES:]
    kernel = axes / variances**0.25 / np.sqrt(np.sqrt(variances).mean()) / deviation[:, None]
    return {PROJECTION: kernel.astype(np.float32), OFFSET: (-centre @ kernel).astype(np.float32)}


def _fan_in_normal(random: np.random.Generator, shape: Sequence[int]) -> np.ndarray:
    return random.standard_normal(tuple(shape), np.float32) / shape[0] ** 0.5


@dataclass(frozen=True)
class PatchAttention:
    """It takes `Mixed.patches`, in any grid, and its contexts are within `prefix_of` its name."""

    name: str
    backbone: Backbone
    tags: int  # It knows only those that had enough photos.
    axes: int
    members: int = 1
    units: int = _UNITS

    @property
    def tunes_blocks(self) -> bool:
        """If so, each member has its own copy of the backbone's last blocks."""
        return self.name == TUNED

    def _by_stage(self, patches: tf.Tensor) -> tf.Tensor:
        """Returns [batch, patches, stages, width]."""
        stages = STAGES_SEEN if self.backbone.has_stages else 1
        shape = [-1, math.prod(patches.shape[1:-1]), stages, patches.shape[-1] // stages]
        return tf.reshape(patches, shape)

    def frozen_tokens(self, patches: tf.Tensor) -> tf.Tensor:
        """Returns what `project` takes, [batch, patches, values], from the backbone as it is."""
        tokens = normalised(self._by_stage(patches))
        _, count, stages, width = tokens.shape
        if self.tunes_blocks:
            return tokens[:, :, -1]
        return tf.reshape(tokens, [-1, count, stages * width])

    def before_last_blocks(self, patches: tf.Tensor) -> tf.Tensor:
        return self._by_stage(patches)[:, :, -2]

    def tuned(self, tokens: tf.Tensor, member: Context) -> tf.Tensor:
        """Takes `before_last_blocks`, and returns what `project` takes."""
        return normalised(self.backbone.last_blocks(tokens, member))

    def project(self, tokens: tf.Tensor, context: Context) -> tf.Tensor:
        _, count, width = tokens.shape
        kernel = context.variable(PROJECTION, [width, self.axes], trainable=False)
        offset = context.variable(OFFSET, [self.axes], trainable=False)
        rows = tf.matmul(tf.reshape(tokens, [-1, width]), kernel) + offset
        return tf.reshape(rows, [-1, count, self.axes])

    def attend(self, projected: tf.Tensor, member: Context) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns each patch's weight and value for each tag, both [batch, tags, patches]."""
        kernel = member.variable(HIDDEN, [self.axes, self.units], _fan_in_normal)
        bias = member.variable("hidden/bias", [self.units], decay=False)
        hidden = tf.nn.relu(tf.matmul(tf.reshape(projected, [-1, self.axes]), kernel) + bias)
        output = member.variable(OUTPUT, [self.units, 2 * self.tags], small_normal)
        # Dropping weights costs far less than dropping each patch's units.
        output = member.dropout(output, _DROPOUT, OUTPUT)
        both = tf.matmul(hidden, output)
        both = tf.transpose(tf.reshape(both, [-1, projected.shape[1], 2 * self.tags]), [0, 2, 1])
        return tf.nn.softmax(_SHARPNESS * both[:, : self.tags]), both[:, self.tags :]

    def logits(self, projected: tf.Tensor, member: Context) -> tf.Tensor:
        weights, values = self.attend(projected, member)
        return tf.reduce_sum(weights * values, 2) + member.variable(BIAS, [self.tags], decay=False)

    def _inputs(self, patches: tf.Tensor, context: Context) -> list[tuple[tf.Tensor, Context]]:
        members = [context.within(member_prefix(number)) for number in range(self.members)]
        if self.tunes_blocks:
            tokens = self.before_last_blocks(patches)
            return [(self.project(self.tuned(tokens, each), context), each) for each in members]
        shared = self.project(self.frozen_tokens(patches), context)
        return [(shared, each) for each in members]

    def votes(self, patches: tf.Tensor, context: Context) -> tf.Tensor:
        """Returns each member's logits, [batch, members, tags]."""
        return tf.stack([self.logits(*each) for each in self._inputs(patches, context)], 1)

    def parts(self, patches: tf.Tensor, context: Context) -> tf.Tensor:
        """Returns what each patch adds to the logits above a typical one, [batch, tags, patches].

        A patch that speaks against a tag adds nothing.
        """
        found = []
        for each in self._inputs(patches, context):
            weights, values = self.attend(*each)
            found.append(weights * tf.nn.relu(values - tf.reduce_mean(values, 2, keepdims=True)))
        return tf.add_n(found) / len(found)
