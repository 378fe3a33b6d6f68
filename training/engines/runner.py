"""Runs steps for a controller: feeds the right images, and checks what each step returns."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from polytag.data_processing.pipeline.order import Order, Share
from polytag.support.errors import DivergedError, UserError
from polytag.training.controller import Controller
from polytag.training.hooks.base import StepResult
from polytag.training.run import Reader
from polytag.training.step.model_fn import TRAIN, ModelFn
from polytag.training.step.train_step import STEP_MODULUS
from polytag.training.step.variable_store import VariableStore
from polytag.training.variable_names import model_weights

# Takes a worker's share of the order and the batch size per device; gives (features, labels).
InputFn = Callable[[Share, int], tf.data.Dataset]


@dataclass
class StepRunner:
    """An engine's `Driver`. Under a selector it pauses after each epoch, and else never."""

    model_fn: ModelFn
    input_fn: InputFn
    controller: Controller
    replicas: int
    _begun: bool = False
    _pause_at: float = math.inf

    def next_input(self) -> Callable[[tf.distribute.InputContext], tf.data.Dataset]:
        """This worker's batches from the run's step up to the next pause."""
        controller, run, config = self.controller, self.controller.run, self.controller.config
        (epoch, skip), keep = run.clock.locate(run.step), None
        if controller.selector:
            self._pause_at = run.clock.step_at(epoch + 1)
            keep = controller.selector.select(run) if epoch else None
        order = Order(
            len(controller.data), config.batch_size, config.random_seed, config.shuffle_buffer
        )
        share = Share(
            order, epoch, skip, controller.cluster.index, controller.cluster.workers, keep
        )
        # Declared endless, so that the workers need not agree each step that data is left.
        return lambda _: self.input_fn(share, config.batch_size // self.replicas).repeat()

    def started(self, store: VariableStore, read: Reader) -> None:
        run = self.controller.run
        run.variables.store, run.variables.reader = store, read
        if self._begun:
            return
        self._begun, names = True, [*sorted(store.initialized), *store.unused()]
        if run.step and (odd := list(model_weights(names, self.model_fn.training_only))):
            raise UserError(f"{run.folder.path} is from another architecture: {odd[0]} differs")
        self.controller.begin(self.model_fn.specs[TRAIN].train_hooks)

    def before_step(self) -> tuple[bool, bool]:
        run = self.controller.run
        return bool(run.stop_reason), run.is_chief and run.is_logged(run.step + 1)

    def after_step(self, outputs: dict[str, Any], input_seconds: float) -> bool:
        run, control = self.controller.run, outputs["control"]
        if control["steps"] != self.replicas * (run.step % STEP_MODULUS):
            raise UserError("the workers are at different steps: they must share one --model_dir")
        scalars = {name: float(value) for name, value in outputs["scalars"].items()}
        if not math.isfinite(scalars["loss"]):
            raise DivergedError(
                f"the loss is {scalars['loss']} at step {run.step + 1}, which was not saved; "
                "lower --lr or set --clip_norm"
            )
        result = StepResult(
            run.step + 1,
            scalars,
            int(control["images"]),
            outputs["summaries"],
            outputs["reported"],
            input_seconds,
        )
        self.controller.after_step(result, stop_voted=bool(control["stop_votes"]))
        more = not self.controller.finished and run.step < self._pause_at
        if not more:  # An Estimator's session ends here.
            run.variables.at_rest, run.variables.reader = run.variables.read(), None
        return more
