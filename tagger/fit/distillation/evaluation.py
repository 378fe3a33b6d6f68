"""Gives a trained student its thresholds, and measures it against its teacher."""

import dataclasses
import time
from typing import Any, NamedTuple

import numpy as np

from polytag.data_processing.records.split import Split
from polytag.evaluation.comparison import compare
from polytag.evaluation.estimate import MOST_ERROR, Estimate, as_test_sets, estimate
from polytag.evaluation.familiarity import fit_familiarity
from polytag.evaluation.figures import THRESHOLDS, Figures
from polytag.evaluation.matching import label_batches
from polytag.evaluation.structure import NOMINAL_THRESHOLD
from polytag.evaluation.table import ScoreTable
from polytag.evaluation.thresholds import matched_thresholds, tune_thresholds
from polytag.models.heads.base import HEAD
from polytag.support.arrays import evenly
from polytag.support.console import log
from polytag.support.parallel import parallel_map
from polytag.tagger.evaluate.calibration import aim
from polytag.tagger.evaluate.measurement import Labelled, Scored, evaluate, measure
from polytag.tagger.evaluate.out_of_fold import as_scores
from polytag.tagger.fit.distillation.finishing import outputs_of
from polytag.tagger.fit.distillation.summary import Agreement, Cost, Quality
from polytag.tagger.fit.distillation.teacher import Teacher
from polytag.tagger.fit.distillation.transfer_set import HELD_OUT, ImagesWithTargets
from polytag.tagger.inference.runtime import Outputs, Runtime
from polytag.tagger.model.description import Description
from polytag.tagger.model.folder import MISSED_TARGET
from polytag.tagger.model.trained_model import TrainedModel

_SAMPLED = 1000  # Training photos, for the summary of their features.
_TIMED_SECONDS, _TIMED_BATCH = 1.5, 4


class Evaluated(NamedTuple):
    model: TrainedModel  # With its thresholds.
    quality: Quality
    threshold_notes: dict[str, Any]
    measured: dict[str, tuple[Split, Figures]]


def cost_of(runtime: Runtime, about: Description, size_in_bytes: int) -> Cost:
    """Times small batches, as a device would run them."""
    settings = about.preprocessing
    shape = _TIMED_BATCH, settings.size, settings.size, settings.channels
    batches = [np.random.default_rng(0).integers(0, 256, shape, np.uint8)] * runtime.concurrency
    times: list[float] = []  # The first round warms up.
    while len(times) < 2 or times[-1] - times[0] < _TIMED_SECONDS:
        list(parallel_map(runtime, batches, len(batches)))
        times.append(time.perf_counter())
    images = (len(times) - 1) * len(batches) * _TIMED_BATCH
    return Cost(size_in_bytes / 1e6, images / (times[-1] - times[0]))


class StudentEvaluator:
    def __init__(self, teacher: Teacher, student: TrainedModel, runtime: Runtime) -> None:
        self._teacher, self._runtime = teacher, runtime
        self._target = teacher.description.target or teacher.folder.read_target()
        self.model = dataclasses.replace(student)

    def _outputs(self, split: Split) -> Outputs:
        return outputs_of(self.model, self._runtime, split)

    def _teachers(self, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns its scores and its logits."""
        logits = targets["logits"].astype(np.float32)
        return as_scores(logits, self._teacher.description.softmax), logits

    def _estimate(
        self, scored: Scored, groups: np.ndarray, table: ScoreTable, figures: Figures
    ) -> Estimate | str:
        if figures.known_part:
            return f"it can be measured only on {figures.known_part}, and those are no fair sample"
        share = self._teacher.fit.get("listed_share", 1)
        error = (figures.metrics["mAP_high"] - figures.metrics["mAP_low"]) / 2 / share
        if not error <= MOST_ERROR:
            return f"the held-out photos are too few: an estimate could be off by {error:.2f}"
        sets = ((scored.scores[rows], scored.labels[rows]) for rows in as_test_sets(groups))
        return estimate(sets, error, len(groups), table.listed_shares)

    def _on_labels(self, held_out: ImagesWithTargets) -> Evaluated | None:
        """Returns None if no label of these photos is positive."""
        model, (images, targets) = self.model, held_out
        about, groups, own = model.describe(), np.array(targets["group"]), self._outputs(images)
        labels = np.concatenate(list(label_batches(images, None, model.config.class_num)))
        assert own.logits is not None
        sides = Scored(*self._teachers(targets), labels), Scored(own.scores, own.logits, labels)
        before, found = (measure([side], about.offsets, groups, about.structure) for side in sides)
        if not (table := found.evaluator.table).positives:
            return None
        comparison = compare(before.evaluator.table, table, model.classes.names)
        table.lacks_tags(self._teacher.fit.get("listed_share"))
        expected = self._estimate(sides[1], groups, table, figures := Figures(found.metrics()))
        model.thresholds, notes = tune_thresholds(table)[0], {}
        if self._target:
            has_estimate = isinstance(expected, Estimate)
            notes = aim(model, self._target, (HELD_OUT, table, figures), "", has_estimate)
        model.choices = {THRESHOLDS: images.sample()}
        data = Labelled(HELD_OUT, images, groups=groups)
        measured = {HELD_OUT: (images, evaluate(found, model.describe(), model.choices, data))}
        return Evaluated(model, Quality(expected, comparison), notes, measured)

    def _like_the_teacher(
        self, targets: np.ndarray, own: np.ndarray, why: str, is_unseen: bool
    ) -> Evaluated:
        """Without labels, its thresholds give each tag as often as the teacher's do."""
        model, teacher, scores = self.model, self._teacher.description, self._teachers(targets)[0]
        if teacher.thresholds is not None:
            model.thresholds = matched_thresholds(teacher.thresholds, scores, own)
            model.thresholds[model.describe().structure.chosen_classes] = NOMINAL_THRESHOLD
        notes, agreement = {}, None
        if target := self._target:
            notes = {MISSED_TARGET: target._asdict()}
            log.warning(
                "without held-out labels the student cannot promise %s; `polytag calibrate` "
                "with --images and --labels tunes for that",
                target,
            )
        if is_unseen:
            pairs = list(zip(teacher.tags(scores), model.describe().tags(own), strict=True))
            counts = np.sum([(len(a), len(b), len(a.keys() & b.keys())) for a, b in pairs], 0)
            agreement = Agreement(len(pairs), *counts.tolist())
        return Evaluated(model, Quality(why, agreement=agreement), notes, {})

    def evaluate(
        self, transfer: ImagesWithTargets, held_out: ImagesWithTargets | None, unmeasured: str
    ) -> Evaluated:
        """`unmeasured` says why the held-out photos have no labels, or is empty."""
        rows = evenly(np.arange(len(transfer.images)), _SAMPLED)
        sample = self._outputs(transfer.images.subset(rows))
        groups = np.array(transfer.targets["group"][rows])
        if familiarity := fit_familiarity(sample.features, groups):
            summary = {HEAD + name: value for name, value in familiarity.arrays().items()}
            self.model.weights = self.model.weights | summary
        if held_out and not unmeasured and (evaluated := self._on_labels(held_out)):
            return evaluated
        why = unmeasured or "no held-out photo has a tag"
        if held_out:
            own = self._outputs(held_out.images).scores
            return self._like_the_teacher(held_out.targets, own, why, is_unseen=True)
        return self._like_the_teacher(transfer.targets[rows], sample.scores, why, is_unseen=False)
