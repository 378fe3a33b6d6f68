"""Decision thresholds per class, tuned for F1 on validation data."""

import numpy as np

from polytag.evaluation.metrics import pooled_metrics, ratio
from polytag.evaluation.table import ScoreTable

_LOGITS = np.linspace(-8, 8, 129)
# A class with this many positives lands half-way between its own threshold and the global one.
_HALF_TRUST_POSITIVES = 10


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return (1 / (1 + np.exp(-logits))).astype(np.float32)


def _middle_of_best(values: np.ndarray) -> float:
    best = _LOGITS[values >= values.max() - 1e-12]
    return float(np.median(best))


def tune_thresholds(table: ScoreTable) -> tuple[np.ndarray, float]:
    """Returns each class's threshold, and the single one with the best CF1.

    A class's own best threshold is noisy when it has few positives, so it is shrunk toward
    the global one, in log-odds.
    """
    hits, predicted = np.zeros((2, table.class_num, len(_LOGITS)), np.int32)
    support, grid = np.zeros(table.class_num, np.int64), _sigmoid(_LOGITS)
    for column in table.by_class():
        hits[column.class_index], predicted[column.class_index] = column.counts_at(grid)
        support[column.class_index] = len(column.positive)
    overall = [
        pooled_metrics(*pair, support)["CF1"] for pair in zip(hits.T, predicted.T, strict=True)
    ]
    shared = _middle_of_best(np.array(overall))
    own = np.array([_middle_of_best(f1) for f1 in ratio(2 * hits, predicted + support[:, None])])
    trust = support / (support + _HALF_TRUST_POSITIVES)
    return _sigmoid(trust * own + (1 - trust) * shared), float(_sigmoid(np.array(shared)))
