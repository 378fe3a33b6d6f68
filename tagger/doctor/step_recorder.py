"""A few steps on batches held in memory, without a model folder: for `doctor` and tests."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from polytag.settings.clock import Clock
from polytag.settings.config import Config
from polytag.support.arrays import Arrays
from polytag.training.engines.base import Engine
from polytag.training.run import Reader
from polytag.training.step.host import Request
from polytag.training.step.model_fn import ModelFn
from polytag.training.step.train_step import TrainStep
from polytag.training.step.variable_store import VariableStore
from polytag.training.variable_names import STEP


class StepRecorder:
    """Takes a step on each global batch of (images, dense labels), and keeps what it sees."""

    def __init__(
        self, batches: Sequence[tuple[np.ndarray, np.ndarray]], watch: Sequence[str] = ()
    ) -> None:
        self._batches, self._watch = batches, watch
        self.outputs: list[dict[str, Any]] = []  # Per step, with the watched variables after it.
        self.variables: Arrays = {}  # After the last step.

    @property
    def losses(self) -> list[float]:
        return [float(output["scalars"]["loss"]) for output in self.outputs]

    def started(self, store: VariableStore, read: Reader) -> None:
        self._store, self._read = store, read

    def before_step(self) -> Request:
        return Request(self._first_step + len(self.outputs), summarise=True)

    def may_run_ahead(self) -> bool:
        return False

    def after_step(self, outputs: dict[str, Any], input_seconds: float) -> bool:
        self.outputs.append(outputs | {"watched": self._read(self._watch)})
        if len(self.outputs) < len(self._batches):
            return True
        self.variables = self._read(self._store.variables)
        return False

    def run(
        self, engine: Engine, model_fn: ModelFn, config: Config, values: Arrays | None = None
    ) -> "StepRecorder":
        images, labels = (np.concatenate(part) for part in zip(*self._batches, strict=True))
        features = {
            "image": images,
            "valid": np.ones(len(images), bool),
            "position": np.arange(len(images)),
        }

        def input_fn(context: tf.distribute.InputContext) -> tf.data.Dataset:
            per_device = context.get_per_replica_batch_size(config.batch_size)
            rows = tf.data.Dataset.from_tensor_slices((features, labels))
            return rows.batch(per_device, drop_remainder=True).repeat()

        step = TrainStep(model_fn, config.general(), Clock(len(self._batches), len(self._batches)))
        self._first_step = int((values or {}).get(STEP, 0))
        engine.run_steps(step, input_fn, dict(values or {}), self)
        return self
