"""A 95 % interval for mAP: how far it would move with other images of the same source and number.

The images are resampled. A positive image has one Poisson weight for all its classes, so tags that
occur together move together. A class's negatives matter only by how many lie between one positive
and the next, so those counts are resampled, and the cost does not grow with the negatives. The
spread becomes a Wilson interval, which stays within 0 and 1 and is not empty at either.
"""

import math

import numpy as np

from polytag.evaluation.table import ClassScores

_Z = 1.96
_FEWEST_DRAWS, _MOST_DRAWS, _DRAWN_CELLS = 40, 400, 20_000_000


class Resampling:
    def __init__(self, images: int, positives: int, groups: np.ndarray | None = None) -> None:
        draws = int(np.clip(_DRAWN_CELLS // max(1, images, positives), _FEWEST_DRAWS, _MOST_DRAWS))
        self._random, self._positives = np.random.RandomState(0), positives
        rows = (self._random.poisson(1, images).astype(np.uint8) for _ in range(draws))
        self._weights = np.stack(list(rows), 1)
        if groups is not None:  # The images of a group are drawn together.
            _, firsts, places = np.unique(groups, return_index=True, return_inverse=True)
            self._weights = self._weights[firsts[places]]
        self._sums, self._classes = np.zeros((2, draws))
        self._scored: list[tuple[float, int]] = []  # Each class's AP and number of positives.

    def add(self, column: ClassScores) -> None:
        if not len(column.positive):
            return
        hits, predicted = column.counts_at(column.positive[::-1])  # From the highest score down.
        self._scored.append((float(np.mean(hits / predicted)), len(hits)))
        weights = self._weights[column.positive_images[::-1]].astype(np.float32)
        between = np.diff(predicted - hits, prepend=0)
        negatives = np.zeros_like(weights)
        some = np.flatnonzero(between)
        negatives[some] = self._random.poisson(between[some, None], (len(some), weights.shape[1]))
        found = weights.cumsum(0)[hits - 1]  # Tied positives share one threshold.
        precisions = found / np.maximum(found + negatives.cumsum(0), 1)
        self._sums += (weights * precisions).sum(0) / np.maximum(found[-1], 1)
        self._classes += found[-1] > 0

    def interval(self, mean_ap: float) -> tuple[float, float]:
        if not self._positives:
            return 0.0, 1.0
        scored = self._classes > 0
        variance = float(np.var(self._sums[scored] / self._classes[scored], ddof=1))
        # Resampling n positives misses 1/n of their variance: for a single one, all of it. The
        # distance of a class's AP from the mean stands in for the deviation of one positive.
        precisions, counts = np.array(self._scored).T
        variance += float(np.square((precisions - mean_ap) / counts).sum()) / len(counts) ** 2
        # A mean of precisions is never taken as surer than a share of as many trials.
        trials = min(self._positives, mean_ap * (1 - mean_ap) / variance if variance else math.inf)
        pull = _Z**2 / max(trials, 1)
        half = math.sqrt(pull * mean_ap * (1 - mean_ap) + pull**2 / 4)
        low, high = ((mean_ap + pull / 2 + side) / (1 + pull) for side in (-half, half))
        return min(max(0.0, low), mean_ap), max(min(1.0, high), mean_ap)
