"""One device's view of all the devices that train together."""

from dataclasses import dataclass
from typing import Any

import tensorflow as tf


@dataclass(frozen=True)
class Replica:
    index: int = 0
    count: int = 1

    @classmethod
    def current(cls) -> "Replica":
        context = tf.distribute.get_replica_context()
        if context is None or context.num_replicas_in_sync == 1:
            return cls()
        index = tf.get_static_value(context.replica_id_in_sync_group)
        return cls(int(index), context.num_replicas_in_sync)

    def local(self, variable: tf.Variable) -> tf.Variable:
        """This device's copy. Every replica applies the same update to its own."""
        copies = copies_of(variable)
        return copies[self.index % len(copies)]

    def sum(self, values: Any) -> Any:
        """Sums a nest of tensors over all replicas. No gradient passes."""
        flat = tf.nest.flatten(values)
        if self.count == 1 or not flat:
            return values
        # In an Estimator's graph, all_reduce refuses to depend on other replicas' variables.
        flat = [tf.stop_gradient(value) for value in flat]
        summed = tf.distribute.get_replica_context().all_reduce(tf.distribute.ReduceOp.SUM, flat)
        return tf.nest.pack_sequence_as(values, list(summed))

    def mean(self, value: tf.Tensor) -> tf.Tensor:
        """The mean over all replicas, with its gradient."""

        @tf.custom_gradient
        def averaged(own: tf.Tensor) -> Any:
            return self.sum(own) / self.count, lambda upstream: self.sum(upstream) / self.count

        return averaged(value)

    def gather(self, value: tf.Tensor) -> tf.Tensor:
        """Joins per-image values in the order of the global batch. No gradient passes."""
        if self.count == 1:
            return value
        rows = value.shape[0]
        around = [[rows * self.index, rows * (self.count - 1 - self.index)]]
        return self.sum(tf.pad(value, around + [[0, 0]] * (value.shape.rank - 1)))

    def own_rows(self, value: tf.Tensor) -> tf.Tensor:
        """The inverse of `gather`."""
        return tf.split(value, self.count)[self.index]


def copies_of(variable: tf.Variable) -> tuple[tf.Variable, ...]:
    if isinstance(variable, tf.distribute.DistributedValues):
        return variable.distribute_strategy.experimental_local_results(variable)
    return (variable,)
