"""The protocol through which everything outside the graph follows a run, on either engine."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from polytag.support.arrays import Arrays
from polytag.training.run import Results, Run


@dataclass
class StepResult:
    """One optimizer step or one validation batch. `step` counts the updates made so far."""

    step: int
    scalars: dict[str, float]
    images: int = 0
    summaries: dict[str, Any] = field(default_factory=dict)  # Only on logged steps.
    reported: dict[str, Any] = field(default_factory=dict)
    input_seconds: float = 0.0


class Hook:
    """Override any of these. `run` offers `step`, `epoch`, `is_chief`, `weights()` and `stop()`.

    Train hooks run on every worker, except `after_validation`, which runs on the chief.
    Validation hooks get `begin`, `after_step` for each batch, `after_validation` and `end`.
    """

    def begin(self, run: Run) -> None:
        """Before the first step of this process."""

    def after_step(self, run: Run, result: StepResult) -> None:
        """After each update."""

    def after_validation(self, run: Run, metrics: Results) -> None:
        """`metrics` holds each validation set's results."""

    def after_epoch(self, run: Run, entry: dict[str, Any]) -> None:
        """`entry` is the epoch's line of `history.json`."""

    def end(self, run: Run) -> None:
        """After the last step, before the final weights are written."""


class Selector(Hook):
    """Chooses the images of each epoch after the first."""

    share: float  # Of the images, those that such an epoch uses.
    state: Arrays  # Saved with each checkpoint, and restored in place.

    def select(self, run: Run) -> np.ndarray:
        """A mask of the images for the epoch that `run` is in."""
        raise NotImplementedError
