"""`--keep_best` and `--early_stop_patience`."""

import contextlib
import math
from collections.abc import Mapping

from polytag.data_processing.records.identity import Identified
from polytag.evaluation.names import main_metric
from polytag.support.console import log
from polytag.support.errors import UsageError, UserError
from polytag.training.hooks.base import Hook
from polytag.training.run import Results, Run
from polytag.training.weights_file import read_saved

# In the run's state: the best value, the validations since, and the set that it was measured on.
_BEST, _SINCE, _ON = "best", "checks_since_best", "best_on"
CHOSEN_ON = "chosen_on"  # A note of the best weights: a sample of that set.
_VALUE, _CONTEST = "value", "contest"  # Further notes: their value, and which metric on which set.

_NONE = math.inf, -math.inf


class BestModel(Hook):
    """Losses should fall and other metrics rise."""

    def __init__(self, validation_sets: Mapping[str, Identified]) -> None:
        self._sets = validation_sets
        # The step and the value of best weights from after the checkpoint that the run resumes.
        self._later: tuple[float, float] = _NONE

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

    def _contest(self, run: Run) -> str:
        return f"{run.config.keep_best} {self._sets[self._judge(run)].content()}"

    def _find_later(self, run: Run) -> None:
        """An earlier launch may have validated where the replay does not: within an epoch."""
        with contextlib.suppress(UserError, FileNotFoundError):
            saved = read_saved(run.folder.best)
            is_later = run.step < saved.step <= run.config.max_iter
            if is_later and saved.notes.get(_CONTEST) == self._contest(run):
                self._later = saved.step, float(saved.notes[_VALUE])

    def restore(self, run: Run) -> None:
        """Forgets the best value if the steps to come cannot be compared with it."""
        if run.keeps_best and run.step:
            self._find_later(run)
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
        judge, (later_step, later_value) = self._sets[self._judge(run)], self._later
        if later_step < run.step and later_value > run.state.get(_BEST, -math.inf):
            run.state |= {_BEST: later_value, _SINCE: 0, _ON: judge.content()}
        if value > run.state.get(_BEST, -math.inf):
            if value >= later_value:
                notes = {_VALUE: repr(float(value)), _CONTEST: self._contest(run)}
                run.export(run.folder.best, **{CHOSEN_ON: judge.sample()}, **notes)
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
