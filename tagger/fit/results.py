"""What follows from out-of-sample scores: thresholds, the ranking, the estimate and the report."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import special

from polytag.data_processing.records.split import Split
from polytag.evaluation.estimate import Estimate, as_test_sets, estimate, too_few_labels
from polytag.evaluation.figures import PRIOR, SETTINGS, THRESHOLDS, Figures
from polytag.evaluation.metrics import Evaluator
from polytag.evaluation.prior_tuning import PriorTrials
from polytag.evaluation.report.page import Report
from polytag.evaluation.report.scored import ScoredSplit
from polytag.evaluation.report.suspects import find_suspects
from polytag.evaluation.thresholds import FOLDS, cross_fitted, tune_thresholds
from polytag.support.console import progress
from polytag.tagger.fit.head import HeadFit, evenly
from polytag.tagger.model.trained_model import TrainedModel

SPLIT = "out-of-sample"
_CELLS_AT_A_TIME, _MOST_CELLS, _MOST_RANKED_CELLS = 1 << 22, 200_000_000, 20_000_000
_SUSPECTS = 500


@dataclass
class OutOfSample:
    """`rows` of `split` have scores that owe nothing to their own labels."""

    fit: HeadFit
    split: Split
    rows: np.ndarray
    softmax: bool

    def __post_init__(self) -> None:
        self.rows = evenly(self.rows, _MOST_CELLS // self.split.class_num)
        self._labelled = self.fit.problem.labelled

    def _scores(self, logits: np.ndarray) -> np.ndarray:
        return special.softmax(logits, 1) if self.softmax else special.expit(logits)

    def batches(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Logits and labels."""
        step = max(1, _CELLS_AT_A_TIME // self.split.class_num)
        with progress(total=len(rows), desc="scoring") as bar:
            for part in (rows[at : at + step] for at in range(0, len(rows), step)):
                yield self.fit.logits(part), self._labelled.dense(part)
                bar.update(len(part))

    def _folds(self, rows: np.ndarray) -> np.ndarray:
        return (self._labelled.units[rows] % np.uint64(FOLDS)).astype(np.int8)

    def _evaluated(self, offsets: np.ndarray | float = 0.0) -> Evaluator:
        evaluator = Evaluator(self.split.class_num)
        for logits, labels in self.batches(self.rows):
            evaluator.add(self._scores(logits), labels, logits + offsets)
        return evaluator

    def mean_average_precision(self) -> float:
        return self._evaluated().result()["mAP"]

    def estimate(self) -> Estimate | str:
        """Or else why there is none."""
        judged = self._labelled.take(self.rows)
        if cause := too_few_labels(judged.counts()[0], judged.units):
            some = len(self.rows) < len(self.split)
            among = f" among the {len(self.rows)} photos that judge the model" if some else ""
            return f"there are too few labels for an estimate{among}: {cause}"
        sets = (self.rows[part] for part in as_test_sets(judged.units))
        return estimate((self._scores(self.fit.logits(r)), self._labelled.dense(r)) for r in sets)

    def _prior_adjust(self, model: TrainedModel) -> float:
        rows = evenly(self.rows, _MOST_RANKED_CELLS // self.split.class_num)
        trials = PriorTrials(model.classes.positives, model.classes.known, self._folds(rows))
        for batch in self.batches(rows):
            trials.add(*batch)
        return trials.result().strength

    def tune(self, model: TrainedModel) -> Figures:
        """Gives `model` its thresholds and its prior adjustment."""
        chosen = [THRESHOLDS]
        if not self.softmax and "prior_adjust" not in model.config.given:
            model.config = dataclasses.replace(model.config, prior_adjust=self._prior_adjust(model))
            chosen.append(PRIOR)
        evaluator = self._evaluated(model.ranking_offsets())
        model.thresholds = tune_thresholds(evaluator.table)[0]
        model.choices |= dict.fromkeys(chosen, self.split.sample())
        metrics = evaluator.result(model.thresholds)
        metrics |= cross_fitted(evaluator.table, self._folds(self.rows))
        return Figures(metrics, [SETTINGS, *chosen])

    def _scored(self, name: str) -> ScoredSplit:
        pairs = ((self._scores(logits), labels) for logits, labels in self.batches(self.rows))
        return ScoredSplit(name, self.split.subset(self.rows)).filled(pairs)

    def report(
        self, model: TrainedModel, folder: Path, figures: Figures, frozen: "OutOfSample | None"
    ) -> Report:
        """A fine-tuned model scores few images, so the `frozen` one searches all labels for it."""
        assert model.thresholds is not None
        scored = [self._scored(SPLIT)]
        if frozen:
            scored.append(
                dataclasses.replace(frozen, rows=np.arange(len(self.split)))._scored("train")
            )
        expected = self.estimate()
        remark = f"Expect {expected}." if isinstance(expected, Estimate) else f"So far, {expected}."
        if isinstance(expected, Estimate) and expected.sets > 1:
            remark += " The figures below are for all photos at once, and mAP falls as a set grows."
        return Report(
            model_dir=folder,
            names=model.classes.names,
            training_positives=model.classes.positives,
            thresholds=model.thresholds,
            figures=figures,
            about="Each training photo is scored without its own labels; “in-sample” only means "
            "that it helped to choose a few settings",
            scored=scored,
            suspects=find_suspects(scored[-1:], None if frozen else model.thresholds, _SUSPECTS),
            remark=remark,
            shows_figures=isinstance(expected, Estimate),
        )
