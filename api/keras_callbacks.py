"""Ordinary Keras callbacks as a hook of the native engine."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from polytag.training.hooks.base import Hook, StepResult
from polytag.training.run import Run
from polytag.training.step.schedules import learning_rate
from polytag.training.variable_names import RATE_SCALE, model_weights


class _Optimizer:
    """Setting the rate scales the schedule from here on."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def _scheduled(self) -> float:
        return float(learning_rate(self._run.config, self._run.clock, self._run.step))

    @property
    def learning_rate(self) -> np.float32:
        return np.float32(self._scheduled() * self._run.variables.read([RATE_SCALE])[RATE_SCALE])

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        if scheduled := self._scheduled():
            self._run.variables.store.assign(
                {RATE_SCALE: np.array(float(rate) / scheduled, "float32")}
            )

    lr = learning_rate


class _Model:
    """What callbacks use of a Keras model. The rest, such as `save`, goes to the outermost part."""

    def __init__(self, run: Run) -> None:
        self._run, self.optimizer, self.stop_training = run, _Optimizer(run), False
        self._sources = model_weights(run.variables.store.variables)

    def get_weights(self) -> list[np.ndarray]:
        return list(self._run.weights().values())

    def set_weights(self, weights: list[np.ndarray]) -> None:
        for names in (self._sources.keys(), self._sources.values()):
            self._run.variables.store.assign(dict(zip(names, weights, strict=True)))

    def __getattr__(self, name: str) -> Any:
        parts = self._run.variables.store.outer_parts()
        if len(parts) != 1:
            raise AttributeError(
                f"a callback wants model.{name}, which needs one outermost Keras part"
            )
        return getattr(parts[0], name)


def _logs(values: dict[str, Any], prefix: str = "") -> dict[str, float]:
    return {
        prefix + name.replace("/", "_"): v for name, v in values.items() if isinstance(v, float)
    }


class KerasCallbacks(Hook):
    """Logs are named as in Keras: `loss`, `tags_loss`, `val_loss`, `val_tags_mAP`."""

    def __init__(self, callbacks: Sequence[Any]) -> None:
        self._callbacks = callbacks
        self._latest: dict[str, float] = {}

    def _call(self, run: Run, event: str, *arguments: Any) -> None:
        for callback in self._callbacks:
            getattr(callback, event)(*arguments)
        if self._model.stop_training:
            run.stop("a Keras callback asked to stop")

    def _open_step(self, run: Run, new_epoch: bool) -> None:
        epoch, batch = run.clock.locate(run.step)
        if run.step < run.config.max_iter and not run.stop_reason:
            if new_epoch:
                self._call(run, "on_epoch_begin", epoch, {})
            self._call(run, "on_train_batch_begin", batch, {})

    def begin(self, run: Run) -> None:
        self._model = _Model(run)
        settings = {"epochs": int(np.ceil(run.config.epochs)), "steps": run.clock.first_epoch}
        self._call(run, "set_model", self._model)
        self._call(run, "set_params", settings | {"verbose": 0})
        self._call(run, "on_train_begin", {})
        self._open_step(run, new_epoch=True)

    def after_step(self, run: Run, result: StepResult) -> None:
        self._call(
            run, "on_train_batch_end", run.clock.locate(run.step - 1)[1], _logs(result.scalars)
        )
        if run.clock.locate(run.step)[1]:
            self._open_step(run, new_epoch=False)

    def after_epoch(self, run: Run, entry: dict[str, Any]) -> None:
        self._latest = _logs(entry)
        for name, metrics in entry["validation"].items():
            self._latest |= _logs(metrics, f"{name}_")
        self._call(run, "on_epoch_end", entry["epoch"], self._latest)
        self._open_step(run, new_epoch=True)

    def end(self, run: Run) -> None:
        self._call(run, "on_train_end", self._latest)
