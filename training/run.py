"""The state of a run, which is what hooks are shown."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from polytag.settings.clock import Clock
from polytag.settings.config import TrainingConfig
from polytag.support.arrays import Arrays
from polytag.training.checkpoints import check_finite
from polytag.training.model_folder import ModelFolder
from polytag.training.step.variable_store import VariableStore
from polytag.training.variable_names import model_weights
from polytag.training.weights_file import write_weights

Results = dict[str, dict[str, float]]  # The metrics of each validation set.
Reader = Callable[[Iterable[str]], Arrays]


@dataclass
class Variables:
    """Weights, optimizer state and counters. Between an engine's steps, `reader` fetches them."""

    at_rest: Arrays = field(default_factory=dict)
    training_only: tuple[str, ...] = ()
    store: VariableStore = field(default_factory=lambda: VariableStore(0, {}))
    reader: Reader | None = None

    def names(self) -> Collection[str]:
        return self.store.variables if self.reader else self.at_rest

    def read(self, names: Iterable[str] | None = None) -> Arrays:
        names = self.names() if names is None else names
        return self.reader(names) if self.reader else {name: self.at_rest[name] for name in names}


@dataclass
class Run:
    config: TrainingConfig
    clock: Clock
    folder: ModelFolder
    is_chief: bool
    step: int = 0  # The updates made so far.
    variables: Variables = field(default_factory=Variables)
    # What hooks want to find again after a resume; it is saved as JSON with each checkpoint.
    state: dict[str, Any] = field(default_factory=dict)
    stop_reason: str = ""
    interrupted: bool = False  # Stopped on request, with training left to do.
    signalled: bool = False

    @property
    def epoch(self) -> int:
        """The number of finished epochs."""
        return self.clock.locate(self.step)[0]

    def is_logged(self, step: int) -> bool:
        return step % self.config.log_interval == 0 or step in (1, self.config.max_iter)

    def stop(self, reason: str = "a hook asked to stop", interrupted: bool = False) -> None:
        """Saves and ends the run after this step; across machines, after the next."""
        if not self.stop_reason:
            self.stop_reason, self.interrupted = reason, interrupted

    def weights(self, averaged: bool = True) -> Arrays:
        """The model's weights; their moving average, if the run keeps one."""
        sources = model_weights(self.variables.names(), self.variables.training_only, averaged)
        values = self.variables.read(sources.values())
        return {name: values[source] for name, source in sources.items()}

    @property
    def keeps_best(self) -> bool:
        return bool(self.config.keep_best or self.config.early_stop_patience)

    def export(self, path: Path, **notes: str) -> None:
        weights = self.weights()
        check_finite(weights, self.step)
        write_weights(path, weights, self.step, **notes)
