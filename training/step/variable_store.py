"""Variables by name, built once however often the model function runs."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from polytag.support.arrays import Initializer, initial_value
from polytag.support.errors import ArchitectureError
from polytag.training.step.layer_paths import variable_paths
from polytag.training.step.replica import copies_of


def tensorflow_variable(variable: Any) -> tf.Variable:
    """Keras 3 wraps TensorFlow's variables; Keras 2 uses them directly."""
    return variable if isinstance(variable, tf.Variable) else variable.value


class VariableStore:
    """A variable starts from `values` if it is there, else from its seeded initializer."""

    def __init__(self, seed: int, values: Mapping[str, np.ndarray], strategy: Any = None) -> None:
        self.seed = seed
        self.variables: dict[str, tf.Variable] = {}
        self.trainable: list[str] = []
        self.decayed: set[str] = set()
        self.parts: dict[str, Any] = {}
        self.initialized: set[str] = set()  # The names that `values` lacked.
        self._pending = dict(values)
        self._strategy = strategy

    @contextlib.contextmanager
    def _creating(self) -> Iterator[None]:
        with (
            tf.init_scope(),
            self._strategy.scope() if self._strategy else contextlib.nullcontext(),
        ):
            yield

    def _starting_value(self, name: str, shape: Sequence[int]) -> np.ndarray | None:
        value = self._pending.get(name)
        if value is None:
            self.initialized.add(name)
        elif value.shape != tuple(shape):
            raise ArchitectureError(
                f"the saved {name} has the shape {list(value.shape)} but the model needs "
                f"{list(shape)}: the model folder is from another architecture"
            )
        return value

    def get(
        self,
        name: str,
        shape: Sequence[int],
        initializer: Initializer = 0.0,
        *,
        trainable: bool = True,
        decay: bool = True,
        dtype: str = "float32",
    ) -> tf.Variable:
        if name in self.variables:
            return self.variables[name]
        shape = tuple(shape)
        value = self._starting_value(name, shape)
        if value is None:
            value = initial_value(self.seed, name, shape, initializer, dtype)
        with self._creating():
            if tf.executing_eagerly():
                start: Any = np.asarray(value, dtype)
                self._pending.pop(name, None)
            else:  # A constant would bloat the graph; `load_into` feeds the value instead.
                start, self._pending[name] = lambda: tf.zeros(shape, dtype), value
            variable = tf.Variable(start, trainable=trainable, name=name, dtype=dtype)
        self.register(name, variable, trainable, decay)
        return variable

    def register(self, name: str, variable: tf.Variable, trainable: bool, decay: bool) -> None:
        self.variables[name] = variable
        if trainable:
            self.trainable.append(name)
            if decay:
                self.decayed.add(name)

    def part(self, name: str, build: Callable[[], Any]) -> Any:
        if name not in self.parts:
            with self._creating():
                self.parts[name] = build()
        return self.parts[name]

    def outer_parts(self) -> list[Any]:
        """The parts that are not nested in another, which would report their losses again."""
        nested, waiting = set(), list(self.parts.values())
        while waiting:
            layers = getattr(waiting.pop(), "layers", [])
            nested |= {id(layer) for layer in layers}
            waiting += layers
        return [part for part in self.parts.values() if id(part) not in nested]

    def _take_over(self, former: str, name: str) -> None:
        """Version 1 named a part's variables by their place. Their slots and averages follow."""
        if former in self._pending:
            for key in [key for key in self._pending if f"/{key}".endswith(f"/{former}")]:
                self._pending[key.removesuffix(former) + name] = self._pending.pop(key)

    def adopt_parts(self) -> None:
        """Names the variables of Keras parts, which exist once a part has been called."""
        known = {id(variable) for variable in self.variables.values()}
        for prefix, part in self.parts.items():
            trainable = {id(variable) for variable in part.trainable_variables}
            paths = variable_paths(part)
            for number, wrapped in enumerate(part.variables):
                variable, name = (
                    tensorflow_variable(wrapped),
                    f"parts/{prefix}/{paths[id(wrapped)]}",
                )
                if id(variable) in known:
                    continue
                known.add(id(variable))
                self._take_over(f"parts/{prefix}/{number}", name)
                self.register(name, variable, id(wrapped) in trainable, len(variable.shape) > 1)
                with tf.init_scope():
                    found = self._starting_value(name, variable.shape) is not None
                    if found and tf.executing_eagerly():
                        self.assign({name: self._pending.pop(name)})

    def unused(self) -> list[str]:
        return sorted(set(self._pending) - set(self.variables))

    def assign(self, values: Mapping[str, np.ndarray]) -> None:
        """Eager engines: overwrites the variables that `values` names."""
        for name in values.keys() & self.variables.keys():
            for copy in copies_of(self.variables[name]):
                copy.assign(values[name])

    def load_into(self, session: Any) -> None:
        """Graph engines: gives the variables their starting values."""
        feeds, initializers = {}, []
        for name in self._pending.keys() & self.variables.keys():
            value = self._pending.pop(name)
            for copy in copies_of(self.variables[name]):
                feeds[copy.initializer.inputs[1]] = value
                initializers.append(copy.initializer)
        session.run(initializers, feeds)

    def first_copies(self, names: Iterable[str]) -> dict[str, tf.Variable]:
        return {name: copies_of(self.variables[name])[0] for name in names}


class ConstantStore(VariableStore):
    """Hands out saved weights as eager tensors, so that a model can derive others from them once.

    A traced function gets them as arguments. Inside its graph they would be copied a dozen times.
    """

    def saved(self, name: str, shape: Sequence[int]) -> np.ndarray:
        value = self._starting_value(name, shape)
        return np.zeros(shape, np.float32) if value is None else value

    def get(self, name: str, shape: Sequence[int], *_: Any, **__: Any) -> tf.Tensor:
        with tf.init_scope():
            return tf.identity(tf.constant(self.saved(name, shape)))
