"""A training run: decides when to validate and save, and calls the hooks. The engine steps."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from polytag.data_processing.pipeline.order import Order, Share
from polytag.settings.clock import Clock
from polytag.settings.config import TrainingConfig
from polytag.support.arrays import Arrays
from polytag.support.console import log
from polytag.support.errors import DivergedError, UserError
from polytag.tagger.mining import EpochMiner
from polytag.training.checkpoints import Checkpoint, Checkpoints, check_finite
from polytag.training.engines.base import Engine, Reader
from polytag.training.hooks.base import Hook, StepResult
from polytag.training.hooks.guards import BestModel, ContinuePrompt, StopFile, stop_on_signals
from polytag.training.hooks.history import History
from polytag.training.hooks.monitors import Profiler, Progress
from polytag.training.hooks.summaries import Summaries
from polytag.training.model_folder import ModelFolder, write_weights
from polytag.training.step.model_fn import TRAIN, ModelFn
from polytag.training.step.train_step import STEP_MODULUS, TrainStep
from polytag.training.step.variable_store import VariableStore
from polytag.training.variable_names import model_weights

Metrics = dict[str, float]


class Source(Protocol):
    def __len__(self) -> int: ...
    def training(self, share: Share, batch_size: int) -> tf.data.Dataset: ...


@dataclass
class Task:
    """What to train. `validate(run)` gives the metrics of each validation set."""

    model_fn: ModelFn
    source: Source
    starting_weights: Callable[[], Arrays] = dict
    validate: Callable[["Run"], dict[str, Metrics]] | None = None
    miner: EpochMiner | None = None
    hooks: Sequence[Hook] = ()


@dataclass
class Run:
    task: Task
    config: TrainingConfig
    engine: Engine
    folder: ModelFolder
    step: int = 0
    # What hooks want to find again after a resume; it is saved as JSON with each checkpoint.
    state: dict[str, Any] = field(default_factory=dict)
    stop_reason: str = ""
    interrupted: bool = False  # Stopped on request, with training left to do.
    signalled: bool = False

    def __post_init__(self) -> None:
        self.clock = Clock.of(
            len(self.task.source),
            self.config.batch_size,
            self.task.miner.share if self.task.miner else 1,
        )
        self.is_chief = self.engine.cluster.is_chief
        self.store: VariableStore | None = None
        self._checkpoints = Checkpoints(self.folder.path)
        self._history = History()
        self._hooks: list[Hook] = []
        self._values: Arrays = {}  # The state while no engine holds it.
        self._reader: Reader | None = None
        self._pause_at, self._resumed, self._over = 0, False, False
        self._end_watch: Callable[[], None] = lambda: None

    @property
    def epoch(self) -> int:
        """The number of finished epochs."""
        return self.clock.locate(self.step)[0]

    def stop(self, reason: str = "a hook asked to stop", interrupted: bool = False) -> None:
        """Saves and ends the run after this step; across machines, after the next."""
        if not self.stop_reason:
            self.stop_reason, self.interrupted = reason, interrupted

    def read(self, names: Iterable[str] | None = None) -> Arrays:
        """Variables by name, or all of them: weights, optimizer state and counters."""
        if self._reader is None or self.store is None:
            return {name: self._values[name] for name in names or self._values}
        return self._reader(self.store.variables if names is None else names)

    def weights(self, averaged: bool = True) -> Arrays:
        """The model's weights; their moving average, if the run keeps one."""
        live = self.store.variables if self._reader and self.store else self._values
        sources = model_weights(live, self.task.model_fn.training_only, averaged)
        values = self.read(sources.values())
        return {name: values[source] for name, source in sources.items()}

    def export(self, path: Any) -> None:
        weights = self.weights()
        check_finite(weights, self.step)
        write_weights(path, weights, self.step)

    def _save(self) -> None:
        values = self.read() | (self.task.miner.state if self.task.miner else {})
        self._checkpoints.save(Checkpoint(self.step, values, self.state), self.config.max_to_keep)

    def _notify(self, event: str, *arguments: Any) -> None:
        for hook in self._hooks:
            getattr(hook, event)(self, *arguments)

    def _due(self, interval: int) -> bool:
        return self.step % interval == 0

    def started(self, store: VariableStore, read: Reader) -> None:
        self.store, self._reader = store, read
        if self._hooks:
            return
        missing = sorted(model_weights(store.initialized, self.task.model_fn.training_only))
        if self._resumed and (
            odd := missing or list(model_weights(store.unused(), self.task.model_fn.training_only))
        ):
            raise UserError(f"{self.folder.path} is from another architecture: {odd[0]} differs")
        self._hooks = [self._history, *filter(None, [self.task.miner])]
        if self.is_chief:
            self._hooks += [BestModel(), Summaries(), Progress(), Profiler()]
            self._hooks += [StopFile(), ContinuePrompt()]
        self._hooks += [*self.task.hooks, *self.task.model_fn.specs[TRAIN].train_hooks]
        self._notify("begin")

    def is_logged(self, step: int) -> bool:
        return step % self.config.log_interval == 0 or step in (1, self.config.max_iter)

    def before_step(self) -> tuple[bool, bool]:
        return bool(self.stop_reason), self.is_chief and self.is_logged(self.step + 1)

    def _result(self, outputs: dict[str, Any], input_seconds: float) -> StepResult:
        control = outputs["control"]
        if control["steps"] != self.engine.replicas * (self.step % STEP_MODULUS):
            raise UserError("the workers are at different steps: they must share one --model_dir")
        scalars = {name: float(value) for name, value in outputs["scalars"].items()}
        if not np.isfinite(scalars["loss"]):
            raise DivergedError(
                f"the loss is {scalars['loss']} at step {self.step + 1}, which was not saved; "
                "lower --lr or set --clip_norm"
            )
        images, summaries = int(control["images"]), outputs["summaries"]
        return StepResult(
            self.step + 1, scalars, images, summaries, outputs["reported"], input_seconds
        )

    def after_step(self, outputs: dict[str, Any], input_seconds: float) -> bool:
        config, result = self.config, self._result(outputs, input_seconds)
        self.step = result.step
        last, voted = self.step >= config.max_iter, outputs["control"]["stop_votes"] > 0
        if voted:
            self.stop("another worker asked to stop", interrupted=True)
        if last or voted:
            self._end_watch()  # The others may leave while the chief still validates and saves.
        self._notify("after_step", result)
        epoch_ends = self.clock.locate(self.step)[1] == 0
        check = self._due(config.test_interval) if config.test_interval else epoch_ends
        if self.is_chief and self.task.validate and (check or last):
            self._notify("after_validation", self.task.validate(self))
        if epoch_ends or last:
            self._notify("after_epoch", self._history.close_epoch(self))
        alone = self.engine.cluster.workers == 1
        self._over = bool(last or voted or (self.stop_reason and alone))
        if self.is_chief and (self._over or self._due(config.snapshot)):
            self._save()
            if not self._over:
                self.export(self.folder.last)
        if self._over:
            self._notify("end")
            if self.is_chief:
                self.export(self.folder.last)
        if self._over or self.step == self._pause_at:  # An Estimator's session ends here.
            self._values, self._reader = self.read(), None
        return not self._over and self.step < self._pause_at

    def restore(self) -> None:
        """Loads the newest checkpoint, or else the starting weights."""
        checkpoint = self._checkpoints.latest(tidy=self.is_chief)
        if checkpoint is None:
            self._values = self.task.starting_weights()
            return
        self.step, self._values, self.state = checkpoint
        self._resumed = True
        if self.task.miner:
            self.task.miner.restore(self._values)

    def _train_until_pause(self, step: TrainStep) -> None:
        """Epoch mining pauses at each epoch's end, to choose the next one's images."""
        config, miner, cluster = self.config, self.task.miner, self.engine.cluster
        epoch, skip = self.clock.locate(self.step)
        keep = miner.selection(epoch, self.weights(averaged=False)) if miner and epoch else None
        self._pause_at = self.clock.step_at(epoch + 1) if miner else config.max_iter
        order = Order(
            len(self.task.source), config.batch_size, config.random_seed, config.shuffle_buffer
        )

        def input_fn(context: tf.distribute.InputContext) -> tf.data.Dataset:
            share = Share(order, epoch, skip, cluster.index, cluster.workers, keep)
            per_device = context.get_per_replica_batch_size(config.batch_size)
            # Declared endless, so that the workers need not agree each step that data is left.
            return self.task.source.training(share, per_device).repeat()

        self.engine.train(step, input_fn, self._values, self)

    def train(self) -> None:
        """Trains from the restored state up to `max_iter`."""
        if self.step >= self.config.max_iter or BestModel.out_of_patience(self):
            log.info(
                "nothing to train: the run in %s ended at step %d", self.folder.path, self.step
            )
            if self.is_chief:
                self._history.begin(self)
                if not self.folder.has_weights_of(self.step):
                    self.export(self.folder.last)
            return
        if self.step:
            log.info("resuming from step %d", self.step)
        step = TrainStep(self.task.model_fn, self.config, self.clock)
        with stop_on_signals(self), self.engine.cluster.watched() as watch_over:
            self._end_watch = watch_over.set
            while not self._over:
                self._train_until_pause(step)
        self.interrupted &= self.step < self.config.max_iter
        if self.stop_reason:
            again = "; run the same command to continue" if self.interrupted else ""
            log.info("stopped at step %d: %s%s", self.step, self.stop_reason, again)
