"""`history.json`: a line per epoch."""

from typing import Any

from polytag.training.hooks.base import Hook, StepResult
from polytag.training.model_folder import HISTORY
from polytag.training.run import Results, Run

_RENAMED = {"cross_entropy": "data_loss", "regularization": "regularization_loss"}
_COUNTS = ("train_accuracy", "_images")


class Averages:
    """Means of a step's scalars, kept in `sums` so that they can be checkpointed."""

    def __init__(self, sums: dict[str, float]) -> None:
        self.sums = sums

    def add(self, result: StepResult, batch_size: int) -> None:
        """A short batch counts as part of a step."""
        for name, value in (result.scalars | {"_steps": 1, "_images": result.images}).items():
            weight = 1 if name in _COUNTS else result.images / batch_size
            self.sums[name] = self.sums.get(name, 0) + weight * value
        self.sums["learning_rate"] = result.scalars["learning_rate"]

    def means(self) -> dict[str, float]:
        """The rate is the latest; all else is a mean over the images."""
        divisors = {"learning_rate": 1.0, "train_accuracy": self.sums["_images"]}
        return {
            name: total / divisors.get(name, self.sums["_steps"])
            for name, total in self.sums.items()
            if not name.startswith("_")
        }


class History(Hook):
    """The checkpoint holds the truth, and the file is rewritten from it, so nothing repeats."""

    def _write(self, run: Run) -> None:
        if run.is_chief:
            HISTORY.write(run.folder.history, {"epochs": run.state["history"]})

    def begin(self, run: Run) -> None:
        run.state.setdefault("history", [])
        run.state.setdefault("epoch_sums", {})
        self._write(run)

    def after_step(self, run: Run, result: StepResult) -> None:
        Averages(run.state["epoch_sums"]).add(result, run.config.batch_size)

    def after_validation(self, run: Run, metrics: Results) -> None:
        run.state["validation"] = metrics

    def close_epoch(self, run: Run) -> dict[str, Any]:
        """Records the epoch so far. If a later launch finishes it, its line is replaced."""
        epoch = run.clock.locate(run.step - 1)[0]
        means = Averages(run.state["epoch_sums"]).means()
        entry: dict[str, Any] = {
            "epoch": epoch,
            "step": run.step,
            "images": int(run.state["epoch_sums"]["_images"]),
        }
        entry |= {_RENAMED.get(name, name): value for name, value in means.items()}
        entry["validation"] = run.state.pop("validation", {})
        earlier = [line for line in run.state["history"] if line["epoch"] < epoch]
        run.state["history"] = [*earlier, entry]
        if run.epoch > epoch:
            run.state["epoch_sums"] = {}
        self._write(run)
        return entry
