"""Runs steps for a controller: feeds the right images, and checks what each step returns."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from polytag.data_processing.pipeline.order import Share
from polytag.support.errors import DivergedError, UserError
from polytag.training.controller import Controller
from polytag.training.hooks.base import StepResult
from polytag.training.run import Reader
from polytag.training.step.host import STEP_MODULUS, Request
from polytag.training.step.model_fn import TRAIN, ModelFn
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
    _under_way: int = 0  # Steps that have started, and that the controller has not had yet.
    _lockstep: bool = True  # Until a step has brought every worker's vote.
    _stop_voted: bool = False
    _signal_voted: bool = False

    def next_input(self) -> Callable[[tf.distribute.InputContext], tf.data.Dataset]:
        """This worker's batches from the run's step up to the next pause."""
        controller, run, config = self.controller, self.controller.run, self.controller.config
        (epoch, skip), keep = run.clock.locate(run.step), None
        if controller.selector:
            self._pause_at = run.clock.step_at(epoch + 1)
            keep = controller.selector.select(run) if epoch else None
        order = controller.order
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

    def before_step(self) -> Request:
        run = self.controller.run
        step, self._under_way = run.step + self._under_way, self._under_way + 1
        summarise = run.is_chief and run.is_logged(step + 1)
        watched = self.controller.watches_every_step
        return Request(step, bool(run.stop_reason), run.signalled, watched, summarise)

    def may_run_ahead(self) -> bool:
        """All workers must answer alike, so across machines only a vote can stop them."""
        controller, run = self.controller, self.controller.run
        stopping = self._stop_voted or (bool(run.stop_reason) and controller.cluster.workers == 1)
        return not (self._lockstep or stopping or controller.needs_weights_of(run.step + 1))

    def after_step(self, outputs: dict[str, Any], input_seconds: float) -> bool:
        run, control = self.controller.run, outputs["control"]
        votes, self._under_way = Request(*control["requests"]), self._under_way - 1
        if votes.step != self.replicas * (run.step % STEP_MODULUS):
            raise UserError("the workers are at different steps: they must share one --model_dir")
        self._lockstep = bool(votes.lockstep_vote)
        self._stop_voted |= bool(votes.stop_vote)
        self._signal_voted |= bool(votes.signal_vote)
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
        if self._under_way:
            self.controller.after_passed_step(result)
            return True
        if self._stop_voted:  # So that all workers end with the same status.
            run.signalled = self._signal_voted
        self.controller.after_step(result, self._stop_voted)
        more = not self.controller.finished and run.step < self._pause_at
        if not more:  # An Estimator's session ends here.
            run.variables.at_rest, run.variables.reader = run.variables.read(), None
        return more
