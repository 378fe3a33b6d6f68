"""Chooses the prior adjustment with the best CF1@5, and tells what it gives on other images."""

from typing import NamedTuple

import numpy as np

from polytag.data_processing.records.labels import POSITIVE_FROM
from polytag.evaluation.metrics import TopCounts, pooled_metrics
from polytag.evaluation.ranking import prior_offsets
from polytag.support.arrays import FOLDS

STRENGTHS = [step / 10 for step in range(11)]


class TunedPrior(NamedTuple):
    strength: float
    # CF1@5 at 0, at that strength, and with each fold at the strength that the others choose.
    unadjusted: float
    in_sample: float
    cross_fitted: float


class PriorTrials:
    """`positives` and `known` are the training set's; `folds` has one for each image to come."""

    def __init__(self, positives: list[int], known: list[int], folds: np.ndarray) -> None:
        self._offsets = [prior_offsets(positives, known, strength) for strength in STRENGTHS]
        self._counts = [[TopCounts(len(known)) for _ in STRENGTHS] for _ in range(FOLDS)]
        self._support, self._folds = np.zeros((FOLDS, len(known)), np.int64), folds

    def add(self, logits: np.ndarray, labels: np.ndarray) -> None:
        folds, self._folds = np.split(self._folds, [len(labels)])
        for fold in np.unique(folds):
            own_logits, own_labels = logits[folds == fold], labels[folds == fold]
            positive = own_labels >= POSITIVE_FROM
            self._support[fold] += positive.sum(0)
            for offsets, counts in zip(self._offsets, self._counts[fold], strict=True):
                counts.add(own_logits + offsets, own_labels, positive.sum(1))

    def result(self) -> TunedPrior:
        def scores(trials: np.ndarray, support: np.ndarray) -> list[float]:
            return [pooled_metrics(hits, predicted, support)["CF1"] for hits, predicted in trials]

        counts = np.array([[(c.hits, c.predicted) for c in fold] for fold in self._counts])
        total, support = counts.sum(0), self._support.sum(0)
        held_out = [
            own[np.argmax(scores(total - own, support - own_support))]
            for own, own_support in zip(counts, self._support, strict=True)
        ]
        found, (crossed,) = scores(total, support), scores(np.sum(held_out, 0)[None], support)
        return TunedPrior(STRENGTHS[int(np.argmax(found))], found[0], max(found), crossed)
