"""Variational prototype learning (Deng et al. 2021): a memory of one feature per class."""

from dataclasses import dataclass

import tensorflow as tf

from polytag.models.ops import Variables

MEMORY, WRITTEN = "vpl/memory", "vpl/written_at"


@dataclass(frozen=True)
class PrototypeMemory:
    class_num: int
    start: int
    max_age: int = 200
    weight: float = 0.15

    def _state(self, variables: Variables, width: int) -> tuple[tf.Variable, tf.Variable]:
        return (
            variables(MEMORY, [self.class_num, width], trainable=False),
            variables(WRITTEN, [self.class_num], -1, trainable=False, dtype="int64"),
        )

    def vary(self, variables: Variables, step: tf.Tensor, prototypes: tf.Tensor) -> tf.Tensor:
        """Mixes fresh memories into the normalised class weights, [width, classes]."""
        memory, written = self._state(variables, prototypes.shape[0])
        fresh = (written >= 0) & (step - written <= self.max_age) & (step >= self.start)
        mixed = (1 - self.weight) * prototypes + self.weight * tf.transpose(memory)
        return tf.where(fresh, tf.math.l2_normalize(mixed, 0), prototypes)

    def written(
        self, variables: Variables, step: tf.Tensor, features: tf.Tensor, positive: tf.Tensor
    ) -> dict[str, tf.Tensor]:
        """The state after a global batch: each class takes its last positive image's feature."""
        memory, written = self._state(variables, features.shape[1])
        rows = tf.range(tf.shape(features)[0])[:, None]
        last = tf.reduce_max(tf.where(positive, rows, -1), 0)
        latest = tf.gather(tf.math.l2_normalize(features, 1), tf.maximum(last, 0))
        return {
            MEMORY: tf.where(last[:, None] >= 0, latest, memory),
            WRITTEN: tf.where(last >= 0, step, written),
        }
