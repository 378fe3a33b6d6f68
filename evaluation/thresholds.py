"""Decision thresholds per class, for F1 or for a target, and what they give on other images."""

import numpy as np
from scipy import special

from polytag.evaluation import operating_point
from polytag.evaluation.metrics import pooled_metrics
from polytag.evaluation.operating_point import Counts, OperatingPoint, Target
from polytag.evaluation.structure import NOMINAL_THRESHOLD
from polytag.evaluation.table import ScoreTable
from polytag.support.arrays import FOLDS, ratio

_LOGITS = np.linspace(-8, 8, 129)
# A class with this many positives lands half-way between its own threshold and the global one.
_HALF_TRUST_POSITIVES = 10
_NEARLY_ALL = 0.95
_LEAST_EXPECTED = 0.15  # Below this, a tag that is hardly known would be given to every image.


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return (1 / (1 + np.exp(-logits))).astype(np.float32)


def _middle_of_best(values: np.ndarray) -> float:
    best = _LOGITS[values >= values.max() - 1e-12]
    return float(np.median(best))


def _tuned(counts: Counts) -> tuple[np.ndarray, float]:
    """From each class's counts at each of `_LOGITS`."""
    hits, predicted, support, known, distinct, images = counts
    # Where labels are unknown, a false positive stands for between 1 and this many, depending on
    # whether the known negatives are a fair sample. Their geometric mean is never far wrong.
    most = np.maximum(1, ratio(images - support, known - support))
    predicted = hits + np.sqrt(most)[:, None] * (predicted - hits)
    overall = [
        pooled_metrics(*pair, support)["CF1"] for pair in zip(hits.T, predicted.T, strict=True)
    ]
    shared = _middle_of_best(np.array(overall))
    own = np.array([_middle_of_best(f1) for f1 in ratio(2 * hits, predicted + support[:, None])])
    trust = distinct / (distinct + _HALF_TRUST_POSITIVES)
    logits = trust * own + (1 - trust) * shared
    given = counts.predicted[np.arange(len(hits)), np.searchsorted(_LOGITS, logits - 1e-9)]
    if given.sum() > _NEARLY_ALL * known.sum():
        # Without any skill, F1 is best when every image gets every tag. Each is then given as
        # often as it occurs.
        logits = np.array(
            [_middle_of_best(-gaps) for gaps in abs(counts.predicted - support[:, None])]
        )
    return _sigmoid(logits), float(_sigmoid(np.array(shared)))


def _of_true_tags(counts: Counts, table: ScoreTable) -> Counts:
    """With missing tags, each listed one stands for several true ones."""
    if (shares := table.listed_shares) is None:
        return counts
    return counts._replace(hits=counts.hits / shares[:, None], support=counts.support / shares)


def _counts(table: ScoreTable, folds: np.ndarray | None, thresholds: np.ndarray) -> Counts:
    """By fold, at thresholds [folds, classes, any]."""
    hits, predicted = np.zeros((2, *thresholds.shape), np.int32)
    support, known, distinct = np.zeros((3, *thresholds.shape[:2]), np.int64)
    whole = ([column] for column in table.by_class())
    for columns in whole if folds is None else table.by_class_and_fold(folds, FOLDS):
        for fold, column in enumerate(columns):
            at = fold, column.class_index
            hits[at], predicted[at] = column.counts_at(thresholds[at])
            support[at], known[at] = len(column.positive), len(column.known)
            distinct[at] = table.distinct(column.positive_images)
    images = np.array([table.images]) if folds is None else np.bincount(folds, minlength=FOLDS)
    return _of_true_tags(Counts(hits, predicted, support, known, distinct, images), table)


def _grid(folds: int, table: ScoreTable, target: Target | None) -> np.ndarray:
    logits = operating_point.LOGITS if target else _LOGITS
    return np.broadcast_to(_sigmoid(logits), (folds, table.class_num, len(logits)))


def _whole_counts(table: ScoreTable, target: Target | None) -> Counts:
    if table.population:
        logits = operating_point.LOGITS if target else _LOGITS
        return _of_true_tags(table.population.counts(logits, table.structure), table)
    counts = _counts(table.for_tuning(), None, _grid(1, table, target))
    return Counts(*(count[0] for count in counts))


def tune_thresholds(table: ScoreTable) -> tuple[np.ndarray, float]:
    """Returns each class's threshold, and the single one with the best CF1.

    A class's own best threshold is noisy when it has few positives, so it is shrunk toward
    the global one, in log-odds.
    """
    thresholds, shared = _tuned(_whole_counts(table, None))
    thresholds[table.structure.chosen_classes] = NOMINAL_THRESHOLD
    return thresholds, shared


def expected_best(chances: np.ndarray) -> float:
    """Returns the threshold with the best F1 that one class's chances lead one to expect.

    That is half of this F1, since a further tag raises F1 only if its chance is higher.
    """
    falling = -np.sort(-chances.astype(float))
    f1 = 2 * falling.cumsum() / (np.arange(1, len(falling) + 1) + falling.sum())
    return max(_LEAST_EXPECTED, float(f1.max()) / 2)


def thresholds_for(target: Target, table: ScoreTable) -> tuple[np.ndarray, OperatingPoint]:
    point = target.thresholds(_whole_counts(table, target))
    thresholds = _sigmoid(point.logits)
    thresholds[table.structure.chosen_classes] = NOMINAL_THRESHOLD
    return thresholds, point


def matched_thresholds(thresholds: np.ndarray, scores: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Returns thresholds at which the `other` scores of the same images give each tag as often.

    That keeps whatever they were chosen for. A tag that is rarely given moves as all do together.
    """
    before, after = (
        special.logit(each.astype(float).clip(1e-30, 1 - 1e-9)) for each in (scores, other)
    )
    movable = (thresholds > 0) & (thresholds < 1)
    cuts = special.logit(thresholds[movable].astype(float))
    given, margins = before[:, movable] >= cuts, after[:, movable] - cuts

    def shift(margins: np.ndarray, given: np.ndarray, prior: float) -> float:
        count, falling = int(given.sum()), -np.sort(-margins, None)
        if not (cases := min(count, given.size - count)):
            return prior
        own = np.clip(prior, falling[count] + 1e-6, falling[count - 1] - 1e-6)  # The least move.
        return prior + (own - prior) * cases / (cases + _HALF_TRUST_POSITIVES)

    shared, moved = shift(margins, given, 0.0), thresholds.copy()
    moved[movable] = _sigmoid(
        cuts + [shift(*pair, shared) for pair in zip(margins.T, given.T, strict=True)]
    )
    return moved


def cross_fitted(
    table: ScoreTable, folds: np.ndarray, target: Target | None = None
) -> dict[str, float]:
    """The pooled metrics when each fold is cut at the thresholds that the other folds tune."""
    counts = _counts(table.for_tuning(), folds, _grid(FOLDS, table, target))
    whole = _whole_counts(table, target) if table.population else [each.sum(0) for each in counts]
    others = (
        Counts(*((total - own[fold]).clip(0) for total, own in zip(whole, counts, strict=True)))
        for fold in range(FOLDS)
    )
    chosen = [_sigmoid(target.thresholds(c).logits) if target else _tuned(c)[0] for c in others]
    found = _counts(table.decided(np.stack(chosen), folds), folds, np.stack(chosen)[..., None])
    totals = found.hits.sum((0, 2)), found.predicted.sum((0, 2)), found.support.sum(0)
    metrics = pooled_metrics(*totals, "@crossfit")
    return {name: min(1.0, value) for name, value in metrics.items()}  # Missing tags add noise.
