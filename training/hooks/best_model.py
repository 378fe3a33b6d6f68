"""`--keep_best` and `--early_stop_patience`."""

from collections.abc import Mapping

from polytag.data_processing.records.identity import Identified
from polytag.evaluation.names import main_metric
from polytag.support.console import log
from polytag.support.errors import UsageError
from polytag.training.hooks.base import Hook
from polytag.training.run import Results, Run

# In the run's state: the best value, the validations since, and the set that it was measured on.
_BEST, _SINCE, _ON = "best", "checks_since_best", "best_on"
CHOSEN_ON = "chosen_on"  # A note of the best weights: a sample of that set.


class BestModel(Hook):
    """Losses should fall and other metrics rise."""

    def __init__(self, validation_sets: Mapping[str, Identified]) -> None:
        self._sets = validation_sets

    @staticmethod
    def out_of_patience(run: Run) -> bool:
        return 0 < run.config.early_stop_patience <= run.state.get(_SINCE, 0)

    @staticmethod
    def is_kept(run: Run) -> bool:
        return run.keeps_best and _BEST in run.state

    def _judge(self, run: Run) -> str:
        """The name of the validation set that decides."""
        named = (name for name in self._sets if run.config.keep_best.startswith(f"{name}/"))
        return next(named, next(iter(self._sets)))

    def _has_changed(self, run: Run) -> bool:
        data = self._sets[name := self._judge(run)]
        if _ON in run.state:
            return not data.has_content(run.state[_ON])
        # Version 1 recorded only the sets' names and, of images, their number.
        checks = [line["validation"] for line in run.state["history"] if line["validation"]]
        return bool(checks) and (
            name not in checks[-1] or checks[-1][name].get("images", len(data)) != len(data)
        )

    def restore(self, run: Run) -> None:
        """Forgets the best value if the steps to come cannot be compared with it."""
        if _BEST not in run.state or run.step >= run.config.max_iter:
            return
        if run.keeps_best and self._has_changed(run):
            log.info("the validation set has changed, so the best score starts anew")
        elif run.keeps_best and not run.folder.best.exists():
            log.warning("%s is missing, so the best score starts anew", run.folder.best)
        elif run.keeps_best:
            run.state.setdefault(_ON, self._sets[self._judge(run)].content())
            return
        for key in (_BEST, _SINCE, _ON):
            run.state.pop(key, None)

    def after_validation(self, run: Run, metrics: Results) -> None:
        if not run.keeps_best:
            return
        first = next(iter(metrics.values()))
        watched = run.config.keep_best or main_metric(first)
        choices = first | {f"{s}/{m}": v for s, found in metrics.items() for m, v in found.items()}
        if watched not in choices:
            raise UsageError(f"--keep_best={watched} is none of {', '.join(choices)}")
        lower_is_better = watched.endswith(("loss", "error", "mae", "mse"))
        value = -choices[watched] if lower_is_better else choices[watched]
        if value > run.state.get(_BEST, float("-inf")):
            judge = self._sets[self._judge(run)]
            run.export(run.folder.best, **{CHOSEN_ON: judge.sample()})
            run.state |= {_BEST: value, _SINCE: 0, _ON: judge.content()}
            log.info(
                "best %s so far: %.4f (in-sample: these images choose it)",
                watched,
                choices[watched],
            )
            return
        run.state[_SINCE] = run.state.get(_SINCE, 0) + 1
        if self.out_of_patience(run):
            run.stop(f"{watched} has not improved in {run.config.early_stop_patience} validations")
