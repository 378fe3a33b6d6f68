"""`fit`'s head: kernel ridge on several blocks, mixed with heads that attend to patches.

The training images decide how much each part counts, and a part that adds nothing is left out.
docs/methods.md has the formulas.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from polytag.models.backbones.base import Backbone, Features
from polytag.models.context import Context
from polytag.models.heads import attention, kernel
from polytag.models.heads.attention import MIX, STAGES_SEEN, PatchAttention, prefix_of
from polytag.models.heads.examples import Examples, HeadFit
from polytag.models.heads.kernel_ridge import Problem, solver, validation_error
from polytag.models.heads.mixing import mixed_in
from polytag.models.heads.partial_labels import partial_classes
from polytag.models.transformer_ops import normalised
from polytag.support.arrays import Arrays, evenly
from polytag.support.vectors import SHARPNESS

# What the regression may see: whether it has the deviations, and how many times the pooled feature
# counts. The first is kept unless another explains more.
_VIEWS = ((False, 4.0), (False, 1.0), (True, 3.0), (True, 1.0))
PLAIN_VIEW = {"deviations": 0.0, "pooled_weight": 1.5}  # For labels too few to choose one.
_VIEW_IMAGES, _VIEW_RIDGE, _LEAST_GAIN = 1000, 0.3, 0.002
_DEVIATIONS = 2  # Their number, as a multiple of the pooled feature's width.
# A head that removes this share of the error changes the scores too much for images without its
# votes to give thresholds and figures.
_LARGE_GAIN = 0.08
_LOGITS_PER_UNIT = 8.0  # Brings the regression's estimate to the scale of logits, in heat maps.


@dataclass(frozen=True)
class Mixed(kernel.Kernel):
    backbone: Backbone = field(default_factory=Backbone)
    width: int = 0  # Of the end of `describe` that the regression takes.
    trained: tuple[tuple[str, tuple[int, ...]], ...] = ()  # The names and sizes of its `voters`.

    @classmethod
    def sizes_in(cls, weights: Arrays) -> Mapping[str, Any]:
        names = attention.ATTENTION, attention.TUNED
        trained = tuple((n, sizes) for n in names if (sizes := attention.sizes_of(weights, n)))
        width = len(weights.get(kernel.CENTRE, ()))
        return {**super().sizes_in(weights), "width": width, "trained": trained}

    @property
    def takes_votes(self) -> bool:
        return True

    @property
    def voters(self) -> Sequence[PatchAttention]:
        return [PatchAttention(name, self.backbone, *sizes) for name, sizes in self.trained]

    def describe(self, features: Features) -> tf.Tensor:
        """A transformer gives each stage's deviations over the patches, and then their means."""
        if not features.stages:
            return features.means()
        means, deviations = [], []
        for stage in map(normalised, features.stages):
            means.append(tf.reduce_mean(stage, [1, 2]))
            squares = tf.reduce_mean(tf.square(stage - means[-1][:, None, None]), [1, 2])
            deviations.append(tf.sqrt(squares + 1e-6))
        return tf.concat([*deviations, *means[:-1], features.pooled], 1)

    def patches(self, features: Features) -> tf.Tensor:
        stages = features.stages[-STAGES_SEEN:]
        return tf.concat(list(stages), 3) if stages else features.maps[-1]

    def problem(self, examples: Examples, settings: Mapping[str, float]) -> Problem:
        rows = examples.features if examples.described is None else examples.described
        pooled = examples.features.shape[1]
        if self.backbone.has_stages and not settings["deviations"]:
            rows = rows[:, _DEVIATIONS * pooled :]
        emphasis = np.ones(rows.shape[1], np.float32)
        emphasis[-pooled:] = settings["pooled_weight"] ** 0.5
        return Problem(rows, examples.labels, emphasis, examples.summing)

    def settings_for(self, examples: Examples) -> dict[str, float]:
        """Tries each view on a sample. Early blocks help with textures, and hurt with scenes."""
        if partial_classes(examples.labels, bool(examples.names)).mean() > 0.5:
            return dict(PLAIN_VIEW)
        views = [view for view in _VIEWS if self.backbone.has_stages or not view[0]]
        offers = [{"deviations": float(has), "pooled_weight": weight} for has, weight in views]
        rows, errors = evenly(examples.validation_rows, _VIEW_IMAGES), []
        for settings in offers:
            problem = self.problem(examples, settings).take(rows)
            errors.append(
                validation_error(problem, np.arange(len(rows)))(solver(problem)(_VIEW_RIDGE))
            )
        errors[0] -= _LEAST_GAIN
        return offers[int(np.argmin(errors))]

    def fit(self, examples: Examples) -> HeadFit:
        found, rows = self._regressed(examples), examples.validation_rows
        for votes in examples.votes:
            voted = rows[votes.voted[rows]]
            if mixed := mixed_in(found, votes, examples.labels, voted):
                matters = mixed.facts[f"{votes.name}_gain"] >= _LARGE_GAIN
                found, rows = mixed, voted if matters else rows
        fit = kernel.calibrated(found, dataclasses.replace(examples, validation_rows=rows))
        return dataclasses.replace(fit, validation_rows=rows)

    def _mix(self, voter: PatchAttention, context: Context) -> tf.Tensor:
        """Returns the weight of each of its tags in each class, [its tags, classes]."""
        shape = [voter.tags, self.class_num]
        return context.variable(prefix_of(voter.name) + MIX, shape, trainable=False)

    def _estimate(self, features: Features, context: Context) -> tf.Tensor:
        described = self.describe(features)
        estimate = self._regression(described[:, -self.width :], context)
        estimate = self._with_names(estimate, features, context)
        for voter in self.voters:
            own, mix = context.within(prefix_of(voter.name)), self._mix(voter, context)
            if features.votes:
                votes = features.votes[voter.name]
            else:
                votes = tf.reduce_mean(voter.votes(self.patches(features), own), 1)
            kept = own.variable(attention.KEPT, [self.class_num], trainable=False)
            estimate = kept * estimate + tf.matmul(tf.sigmoid(votes), mix)
        return estimate

    def _regression_maps(
        self, described: tf.Tensor, patches: tf.Tensor, context: Context
    ) -> tf.Tensor:
        """Returns [patches, classes]: how the estimate moves as a stage's mean nears each patch."""
        saved, count = functools.partial(context.variable, trainable=False), self.support_vectors
        cells, end = tf.reshape(patches, [-1, patches.shape[3]]), self.width
        if self.backbone.has_stages:  # The mean of the last stage but one precedes the pooled one.
            width = cells.shape[1] // STAGES_SEEN
            cells, end = normalised(cells[:, -2 * width : -width]), end - 2 * width
        own, scale = slice(end - cells.shape[1], end), saved(kernel.SCALE, [self.width])
        scaled = (described[:, -self.width :] - saved(kernel.CENTRE, [self.width])) * scale
        length, support = tf.norm(scaled) + 1e-6, saved(kernel.SUPPORT_VECTORS, [count, self.width])
        similarities = tf.exp(
            SHARPNESS * (tf.matmul(scaled / length, support, transpose_b=True) - 1)
        )
        moves = (cells - tf.reduce_mean(cells, 0)) * scale[own] / (length * cells.shape[0])
        changes = SHARPNESS * similarities * tf.matmul(moves, support[:, own], transpose_b=True)
        return tf.matmul(changes, saved(kernel.COEFFICIENTS, [count, self.class_num]))

    def heatmaps(self, described: tf.Tensor, patches: tf.Tensor, context: Context) -> tf.Tensor:
        maps = _LOGITS_PER_UNIT * self._regression_maps(described, patches, context)
        for voter in self.voters:
            own = context.within(prefix_of(voter.name))
            parts = tf.matmul(voter.parts(patches, own)[0], self._mix(voter, context), True)
            maps = own.variable(attention.KEPT, [self.class_num], trainable=False) * maps + parts
        return tf.reshape(maps, [*patches.shape[1:3], self.class_num])
