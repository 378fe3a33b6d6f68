"""Decision thresholds per class, tuned for F1 on validation data, and what they give on others."""

from collections.abc import Iterable

import numpy as np

from polytag.data_processing.records.split import Split
from polytag.evaluation.metrics import pooled_metrics, ratio
from polytag.evaluation.table import ClassScores, ScoreTable

FOLDS = 5
_LOGITS = np.linspace(-8, 8, 129)
# A class with this many positives lands half-way between its own threshold and the global one.
_HALF_TRUST_POSITIVES = 10


def folds_of(split: Split) -> np.ndarray:
    """For cross-fitting. Identical images share a fold."""
    return (split.fingerprints() % np.uint64(FOLDS)).astype(np.int8)


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return (1 / (1 + np.exp(-logits))).astype(np.float32)


def _middle_of_best(values: np.ndarray) -> float:
    best = _LOGITS[values >= values.max() - 1e-12]
    return float(np.median(best))


def _tuned(
    hits: np.ndarray, predicted: np.ndarray, support: np.ndarray
) -> tuple[np.ndarray, float]:
    """From each class's counts at each of `_LOGITS`."""
    overall = [
        pooled_metrics(*pair, support)["CF1"] for pair in zip(hits.T, predicted.T, strict=True)
    ]
    shared = _middle_of_best(np.array(overall))
    own = np.array([_middle_of_best(f1) for f1 in ratio(2 * hits, predicted + support[:, None])])
    trust = support / (support + _HALF_TRUST_POSITIVES)
    return _sigmoid(trust * own + (1 - trust) * shared), float(_sigmoid(np.array(shared)))


def _counts(
    classes: Iterable[list[ClassScores]], thresholds: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Hits, predictions and positives by fold and class, at thresholds [folds, classes, any]."""
    hits, predicted = np.zeros((2, *thresholds.shape), np.int32)
    support = np.zeros(thresholds.shape[:2], np.int64)
    for columns in classes:
        for fold, column in enumerate(columns):
            at = fold, column.class_index
            hits[at], predicted[at] = column.counts_at(thresholds[at])
            support[at] = len(column.positive)
    return hits, predicted, support


def _grid(folds: int, table: ScoreTable) -> np.ndarray:
    return np.broadcast_to(_sigmoid(_LOGITS), (folds, table.class_num, len(_LOGITS)))


def tune_thresholds(table: ScoreTable) -> tuple[np.ndarray, float]:
    """Returns each class's threshold, and the single one with the best CF1.

    A class's own best threshold is noisy when it has few positives, so it is shrunk toward
    the global one, in log-odds.
    """
    counts = _counts(([column] for column in table.by_class()), _grid(1, table))
    return _tuned(*(count[0] for count in counts))


def cross_fitted(table: ScoreTable, folds: np.ndarray) -> dict[str, float]:
    """The pooled metrics when each fold is cut at the thresholds that the other folds tune."""
    counts = _counts(table.by_class_and_fold(folds, FOLDS), _grid(FOLDS, table))
    others = ([count.sum(0) - count[fold] for count in counts] for fold in range(FOLDS))
    thresholds = np.stack([_tuned(*rest)[0] for rest in others])[..., None]
    hits, predicted, support = _counts(table.by_class_and_fold(folds, FOLDS), thresholds)
    return pooled_metrics(hits.sum((0, 2)), predicted.sum((0, 2)), support.sum(0), "@crossfit")
