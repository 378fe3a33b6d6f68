"""Decides when a run validates, saves and stops, and calls its hooks. An engine takes the steps."""

import contextlib
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from polytag.settings.clock import Clock
from polytag.settings.config import TrainingConfig
from polytag.support.arrays import Arrays
from polytag.support.console import log
from polytag.support.errors import UserError
from polytag.training.checkpoints import Checkpoint, Checkpoints
from polytag.training.cluster import Cluster
from polytag.training.hooks.base import Hook, Selector, StepResult
from polytag.training.hooks.guards import BestModel, ContinuePrompt, StopFile, stop_on_signals
from polytag.training.hooks.history import History
from polytag.training.hooks.monitors import Profiler, Progress
from polytag.training.hooks.summaries import Summaries
from polytag.training.model_folder import ModelFolder
from polytag.training.resume import check_same_data
from polytag.training.run import Results, Run


@dataclass
class Controller:
    """Nothing is written before `in_charge`, so a refusal leaves the model folder as it was."""

    config: TrainingConfig
    cluster: Cluster
    images: int
    data_digest: str
    description: dict[str, Any]  # For model.json.
    starting_weights: Callable[[], Arrays] = dict
    validate: Callable[[Run], Results] | None = None
    selector: Selector | None = None
    hooks: Sequence[Hook] = ()

    def __post_init__(self) -> None:
        config, folder = self.config, ModelFolder(self.config.model_dir)
        if (config.keep_best or config.early_stop_patience) and not self.validate:
            raise UserError("--keep_best and --early_stop_patience need a validation set")
        check_same_data(folder, self.data_digest)
        clock = Clock.of(
            self.images, config.batch_size, self.selector.share if self.selector else 1
        )
        self.run = Run(config, clock, folder, self.cluster.is_chief)
        self.finished = False
        self._checkpoints, self._history = Checkpoints(folder.path), History()
        self._selection = self.selector.state if self.selector else {}
        self._active: list[Hook] = []

    def _restore(self) -> None:
        run, checkpoint = self.run, self._checkpoints.latest(tidy=self.run.is_chief)
        if checkpoint is None:
            run.variables.at_rest = self.starting_weights()
            return
        run.step, run.variables.at_rest, run.state = checkpoint
        for name in self._selection.keys() & checkpoint.values.keys():
            self._selection[name][...] = checkpoint.values.pop(name)

    @contextlib.contextmanager
    def in_charge(self, engine: str) -> Iterator[None]:
        """Holds the folder and the signals, and loads the newest checkpoint or the start."""
        run, config, folder = self.run, self.config, self.run.folder
        with folder.locked() if run.is_chief else contextlib.nullcontext():
            self._restore()
            if run.is_chief:
                folder.write_description(
                    {"engine": engine, "data": self.data_digest} | self.description
                )
                log.info(
                    "watch with: tensorboard --logdir %s",
                    shlex.quote(config.log_dir or str(folder.path)),
                )
            self.finished = run.step >= config.max_iter or BestModel.out_of_patience(run)
            if self.finished:
                log.info("nothing to train: the run in %s ended at step %d", folder.path, run.step)
                self._history.begin(run)
                if run.is_chief and not folder.has_weights_of(run.step):
                    run.export(folder.last)
            elif run.step:
                log.info("resuming from step %d", run.step)
            with stop_on_signals(run), self.cluster.watched() as self._end_of_watch:
                yield
        run.interrupted &= run.step < config.max_iter
        if run.stop_reason:
            again = "; run the same command to continue" if run.interrupted else ""
            log.info("stopped at step %d: %s%s", run.step, run.stop_reason, again)

    def _notify(self, event: str, *arguments: Any) -> None:
        for hook in self._active:
            getattr(hook, event)(self.run, *arguments)

    def begin(self, model_hooks: Sequence[Hook]) -> None:
        """Called once, when the variables exist and the model function has named its hooks."""
        self._active = [self._history, *filter(None, [self.selector])]
        if self.run.is_chief:
            self._active += [BestModel(), Summaries(), Progress(), Profiler()]
            self._active += [StopFile(), ContinuePrompt()]
        self._active += [*self.hooks, *model_hooks]
        self._notify("begin")

    def after_step(self, result: StepResult, stop_voted: bool) -> None:
        """`stop_voted` tells every worker, at the same step, that one of them wants to stop."""
        run, config = self.run, self.config
        run.step = result.step
        last, epoch_ends = run.step >= config.max_iter, run.clock.locate(run.step)[1] == 0
        if stop_voted:
            run.stop("another worker asked to stop", interrupted=True)
        if last or stop_voted:  # The others may leave while the chief still validates and saves.
            self._end_of_watch.set()
        self._notify("after_step", result)
        due = run.step % config.test_interval == 0 if config.test_interval else epoch_ends
        if run.is_chief and self.validate and (due or last):
            self._notify("after_validation", self.validate(run))
        if epoch_ends or last:
            self._notify("after_epoch", self._history.close_epoch(run))
        self.finished = last or stop_voted or (bool(run.stop_reason) and self.cluster.workers == 1)
        saves = run.is_chief and (self.finished or run.step % config.snapshot == 0)
        if saves:
            values = run.variables.read() | self._selection
            self._checkpoints.save(Checkpoint(run.step, values, run.state), config.max_to_keep)
        if self.finished:
            self._notify("end")  # A hook may still change the weights that are written.
        if saves:
            run.export(run.folder.last)
