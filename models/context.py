"""All that a backbone, a head or a loss knows of the pass that it is part of."""

import dataclasses
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from polytag.support.arrays import Initializer


@dataclass
class Context:
    get_variable: Callable[..., tf.Variable]
    training: bool = False
    step: Any = None  # An int64 scalar, in training.
    seed: int = 0
    precision: str = "float32"
    data_format: str = "NHWC"  # The layout that is fastest for convolutions.
    plain_cpu: bool = False  # Whether this trains on a CPU, without XLA.
    portable: bool = False  # For another runtime, to which detours for TensorFlow's speed are none.
    in_integers: bool = False  # Every tensor of the graph is going to be rounded to eight bits.
    shared: bool = False  # Whether several threads may run this very graph at once.
    # By transformer: what runs its blocks in int8, in place of TensorFlow. See `IntegerBlocks`.
    integer_blocks: Mapping[Any, Callable[..., Any]] = field(default_factory=dict)
    replica: int = 0
    replicas: int = 1
    # Set if batch statistics are to be taken over all replicas.
    mean_over_replicas: Callable[[tf.Tensor], tf.Tensor] | None = None
    norm_momentum: Any = 0.997
    frozen_norm: bool = False
    is_frozen: Callable[[str], bool] = lambda name: False
    # New values of variables, which the step assigns once everything has been read. `statistics`
    # are averaged over the replicas; `updates` must be the same on all.
    statistics: dict[str, tf.Tensor] = field(default_factory=dict)
    updates: dict[str, tf.Tensor] = field(default_factory=dict)
    summaries: dict[str, tf.Tensor] = field(default_factory=dict)

    def variable(
        self, name: str, shape: Sequence[int], initializer: Initializer = 0.0, **options: Any
    ) -> tf.Variable:
        """The variable of that name, made on first use. `options`: trainable, decay and dtype."""
        trainable = options.pop("trainable", True) and not self.is_frozen(name)
        return self.get_variable(name, shape, initializer, trainable=trainable, **options)

    def within(self, prefix: str) -> "Context":
        """Returns a context whose variables' names begin with `prefix`."""

        def prefixed(name: str, *arguments: Any, **options: Any) -> Any:
            return self.variable(prefix + name, *arguments, **options)

        return dataclasses.replace(self, get_variable=prefixed, is_frozen=lambda name: False)

    def step_key(self, stream: int, stride: int = 1, offset: int = 0) -> tf.Tensor:
        """A seed for `tf.random.stateless_*`. It is made on the host, where those ops read it."""
        with tf.device("/device:CPU:0"):
            return tf.stack([tf.constant(stream, tf.int64), self.step * stride + offset])

    def dropout(self, values: tf.Tensor, rate: float, name: str) -> tf.Tensor:
        """In training, zeroes that share of the values and scales up the rest."""
        if not self.training:
            return values
        draws = tf.random.stateless_uniform(tf.shape(values), self.random_key(name))
        return values * tf.cast(draws >= rate, values.dtype) / (1 - rate)

    def random_key(self, name: str) -> tf.Tensor:
        """A seed for `tf.random.stateless_*` in training, by name, step and replica."""
        stream = (zlib.crc32(name.encode()) << 31) ^ self.seed
        return self.step_key(stream, self.replicas, self.replica)


class Traced(dict[str, tuple[tuple[int, ...], Initializer]]):
    """As a context's `get_variable` in a graph, it only notes each one's shape and initializer."""

    def __call__(self, name: str, shape: Sequence[int], start: Initializer, **options: Any) -> Any:
        self[name] = tuple(shape), start
        return tf.compat.v1.placeholder(options.get("dtype", "float32"), shape)
