"""A tag's average precision on a whole folder, of which only some photos have labels.

The labelled photos were chosen by their scores, so their own AP says nothing. But among photos of
one score they are as likely to have the tag as any other. So a curve from score to chance is fitted
to them, and labels for all other photos are drawn from it.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from polytag.support.logistic import fit_logistic

FEWEST_OF_EACH = 10  # An estimate takes so many labels that say yes, and as many that say no.
_DRAWS = 40
_USUAL_CURVE, _PULL = np.array([1.1, 0.0]), np.array([30.0, 0.5])  # Its slope and its offset.
_MOST_DEVIATION, _LEAST_GAIN = 0.052, 0.02
_FEWEST_TO_STOP = 140  # Labels. With fewer, the gain is mostly noise.


class Quality(NamedTuple):
    value: float
    deviation: float
    gain: float  # Over a model that has learned from half of the labels.
    labels: int

    @property
    def is_clear(self) -> bool:
        return self.deviation <= _MOST_DEVIATION

    @property
    def still_gains(self) -> bool:
        return self.gain >= _LEAST_GAIN

    @property
    def may_stop(self) -> bool:
        return not self.still_gains and self.labels >= _FEWEST_TO_STOP

    @property
    def interval(self) -> tuple[float, float]:
        """Returns that of 90 %."""
        margin = 1.645 * self.deviation
        return max(0.0, self.value - margin), min(1.0, self.value + margin)


def _average_precision(ranked: np.ndarray, counts: np.ndarray) -> float:
    """Takes a mask of the positives, and how often each photo counts, from the best score down."""
    hits, places = counts[ranked], counts.cumsum()[ranked]
    return float(hits @ (hits.cumsum() / places.clip(1e-9)) / hits.sum())


def estimate_quality(logits: np.ndarray, from_half: np.ndarray, labels: np.ndarray) -> Quality:
    """Takes each photo's label, -1 if unknown, and two logits that owe nothing to that label.

    `from_half` are those of a model that has learned from half of the labels.
    """
    known, random = labels >= 0, np.random.RandomState(0)
    order, other = (np.argsort(-each, kind="stable") for each in (logits, from_half))
    ones, found = np.ones(len(logits)), []
    curve = fit_logistic(np.column_stack([logits, ones])[known], labels[known], _USUAL_CURVE, _PULL)
    for slope, offset in random.multivariate_normal(*curve, _DRAWS):
        drawn = random.random_sample(len(logits)) < special.expit(slope * logits + offset)
        whole = np.where(known, labels == 1, drawn)
        counts = random.exponential(size=len(logits))  # A bootstrap, for the luck of the photos.
        trials = (whole[order], ones), (whole[other], ones), (whole[order], counts)
        found.append([_average_precision(*trial) for trial in trials])
    (now, before, _), deviation = np.mean(found, 0), np.std(found, 0)[2]
    return Quality(float(now), float(deviation), float(now - before), int(known.sum()))
