"""A scaled cosine between the feature and each class's weights.

With variational prototype learning (VPL, Deng et al. 2021), training mixes a memory of one recent
feature per class into those weights.
"""

from dataclasses import dataclass

import tensorflow as tf

from polytag.models.backbones.base import Features
from polytag.models.context import Context
from polytag.models.heads.linear import Linear
from polytag.models.ops import dense

MEMORY, WRITTEN = "vpl/memory", "vpl/written_at"


@dataclass(frozen=True)
class Cosine(Linear):
    cosine_scale: float = 20.0
    vpl: bool = False
    vpl_start: int = 0
    vpl_max_age: int = 200
    vpl_weight: float = 0.15
    training_only = ("vpl/",)
    noise_divisor = 1  # The kernel is normalised, so smaller values would not lessen its noise.

    def _memory(self, context: Context, width: int) -> tuple[tf.Variable, tf.Variable]:
        return (
            context.variable(MEMORY, [self.class_num, width], trainable=False),
            context.variable(WRITTEN, [self.class_num], -1, trainable=False, dtype="int64"),
        )

    def project(self, features: Features, kernel: tf.Tensor, context: Context) -> tf.Tensor:
        prototypes, step = tf.math.l2_normalize(kernel, 0), context.step
        if self.vpl and context.training:
            memory, written = self._memory(context, kernel.shape[0])
            fresh = (written >= 0) & (step - written <= self.vpl_max_age) & (step >= self.vpl_start)
            mixed = (1 - self.vpl_weight) * prototypes + self.vpl_weight * tf.transpose(memory)
            prototypes = tf.where(fresh, tf.math.l2_normalize(mixed, 0), prototypes)
        return self.cosine_scale * dense(tf.math.l2_normalize(features.pooled, 1), prototypes)

    @property
    def remembers(self) -> bool:
        return self.vpl

    def remember(self, pooled: tf.Tensor, positive: tf.Tensor, context: Context) -> None:
        """Each class takes the feature of its last positive image."""
        memory, written = self._memory(context, pooled.shape[1])
        last = tf.reduce_max(tf.where(positive, tf.range(tf.shape(pooled)[0])[:, None], -1), 0)
        latest = tf.gather(tf.math.l2_normalize(pooled, 1), tf.maximum(last, 0))
        context.updates[MEMORY] = tf.where(last[:, None] >= 0, latest, memory)
        context.updates[WRITTEN] = tf.where(last >= 0, context.step, written)
