"""Takes the rows of training photos out of a model's head, and finds out what that changes."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from polytag.data_processing.records.split import Split
from polytag.data_processing.records.statistics import lacks_negatives
from polytag.evaluation.comparison import compare
from polytag.evaluation.matching import by_name
from polytag.evaluation.structure import NOMINAL_THRESHOLD
from polytag.evaluation.table import ScoreTable
from polytag.evaluation.thresholds import matched_thresholds
from polytag.models.heads import distilled, exemplars, kernel
from polytag.support.arrays import FOLDS, as_folds, evenly
from polytag.tagger.evaluate.measurement import Labelled, Scored
from polytag.tagger.evaluate.out_of_fold import MOST_STORED_CELLS, OutOfFoldScores
from polytag.tagger.evaluate.scoring import score
from polytag.tagger.evaluate.tensorflow_scoring import from_means
from polytag.tagger.export.int8_cost import LARGE_COST
from polytag.tagger.fit.stored_fit import StoredFit
from polytag.tagger.inference.opening import OpenedModel, start_devices
from polytag.tagger.inference.tensorflow_runtime import TensorFlowRuntime
from polytag.tagger.inference.training_features import as_in_training
from polytag.tagger.model.own_records import own_splits
from polytag.tagger.model.trained_model import TrainedModel

_ENOUGH, _MOST = 350, 2000  # Photos that both heads are measured on.
Trial = list[list[Scored]]  # The exact head's batches, and the shipped one's.


def _distilled(model: TrainedModel) -> TrainedModel:
    weights = model.weights
    for prefix in (kernel.PREFIX, exemplars.PREFIX):
        if prefix + distilled.SUPPORT_VECTORS in weights:
            weights = distilled.distil(weights, prefix)
    return dataclasses.replace(model, weights=weights)


def _on_held_out(
    opened: OpenedModel, shipped: TrainedModel, name: str, split: Split
) -> list[Trial]:
    rows = (
        np.flatnonzero(~opened.seen.among(split.fingerprints()))
        if opened.seen
        else np.arange(len(split))
    )
    if not len(rows) or lacks_negatives(split):
        return []
    data = Labelled(name, split.subset(evenly(rows, _MOST)), by_name(shipped.classes, split).places)
    runtime = functools.partial(
        TensorFlowRuntime, shipped, opened.path, start_devices(opened.config).names
    )
    other = dataclasses.replace(opened, trained=shipped, start_runtime=runtime)
    return [[list(score(each, data)) for each in (opened, other)]]


def _across_folds(opened: OpenedModel, model: TrainedModel) -> Iterator[Trial]:
    """Makes both heads again without some of a fit's photos, until enough have been left out."""
    stored, training = OutOfFoldScores(opened), own_splits(model, opened.path)[0]
    if not (training and "ridge" in stored.fit):
        return
    if len(training) * training.class_num > MOST_STORED_CELLS:
        training = OutOfFoldScores(opened, frozen=True).covered(training) or training
    fit = StoredFit(opened, training, frozen := as_in_training(model, opened.path))
    means, labels, groups = fit.means, fit.labels, fit.labels.groups
    votes, is_judged = dict[str, np.ndarray](), fit.is_judged
    if fit.trained:
        for each in fit.trained.votes(frozen, training, groups, np.flatnonzero(is_judged)):
            votes[each.name], is_judged = each.logits, is_judged & each.voted
    folds, done = np.where(is_judged, as_folds(groups), -1), 0
    for fold in range(FOLDS):
        rest, held_out = np.flatnonzero(as_folds(groups) != fold), np.flatnonzero(folds == fold)
        if done >= _ENOUGH or not (len(rest) and len(held_out)):
            continue
        exact = fit.solved_on(rest)
        rows = evenly(held_out, _MOST)
        heads, cells = (exact, _distilled(exact)), [labels.dense(rows)]
        own = {name: logits[rows] for name, logits in votes.items()}
        yield [list(from_means(each, means[rows], frozen.widths, cells, own)) for each in heads]
        done += len(rows)


def _cost(model: TrainedModel, scores: list[np.ndarray], labels: np.ndarray) -> dict[str, Any]:
    tables = [ScoreTable(labels.shape[1], structure=model.describe().structure) for _ in scores]
    for table, own in zip(tables, scores, strict=True):
        table.add(own, labels)
    if not any(len(column.positive) for column in tables[0].by_class()):
        return {}
    lost = compare(tables[0], tables[1], model.classes.names).overall
    return {"images": len(labels), "mAP": lost.gain, "low": lost.low, "high": lost.high}


def shipped_model(
    opened: OpenedModel, held_out: tuple[str, Split] | None
) -> tuple[TrainedModel, dict[str, Any]]:
    """Returns the model to ship, and the mAP that it loses, if there are photos to measure that."""
    model = opened.trained
    assert model
    shipped = _distilled(model)
    trials = _on_held_out(opened, shipped, *held_out) if held_out else []
    if not (trials := trials or list(_across_folds(opened, model))):
        return shipped, {}
    sides = [[batch for trial in trials for batch in trial[side]] for side in range(2)]
    scores = [np.concatenate([batch.scores for batch in side]) for side in sides]
    if model.thresholds is not None:
        shipped.thresholds = matched_thresholds(model.thresholds, *scores)
        shipped.thresholds[model.describe().structure.chosen_classes] = NOMINAL_THRESHOLD
    return shipped, _cost(model, scores, np.concatenate([batch.labels for batch in sides[0]]))


def head_cost_in_words(cost: dict[str, Any]) -> list[str]:
    what = "The head is distilled, so that it holds nothing per training photo."
    if not cost:
        return [
            f"{what} For lack of labelled photos its cost is not known, and it has the model's "
            "thresholds; --images with --labels measures it and adapts them."
        ]
    change = f"{'costs' if cost['mAP'] > 0 else 'gains'} {abs(cost['mAP']):.4f} mAP"
    lines = [
        f"{what} That {change} on {cost['images']:,} held-out photos (95 %: a change of "
        f"{-cost['high']:+.4f} to {-cost['low']:+.4f})."
    ]
    if cost["mAP"] > LARGE_COST and cost["low"] > 0:
        lines.append("Where the training photos are no secret, --keep_exemplars avoids that loss.")
    return lines
