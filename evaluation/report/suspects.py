"""The labels that are most likely wrong.

A suspect is a label that the model contradicts at the tag's threshold. Its margin grows with the
log-odds by which it does, and with what the photo's other labels say: whether they go with this
tag, and whether photos with that many tags tend to have one more. docs/methods.md has the formula.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from polytag.evaluation.report.scored import ScoredSplit
from polytag.evaluation.thresholds import tune_thresholds
from polytag.support.console import progress

# Chosen on errors planted in Corel-5k's training labels, by whether the photo has the tag. Company
# says more against a tag than for it, since the scores have seen what else is in the picture.
_COMPANY_WEIGHT, _COUNT_WEIGHT = {False: 0.2, True: 1.0}, {False: 6.0, True: 2.0}
_FLATTENING = 4.5  # Beyond some point, a higher score hardly makes a missing tag more likely.
_SMOOTHING, _MOST_COUNTED, _MOST_FROM_COUNT = 0.1, 32, 1.5
_TAGS_TRUSTED = 3  # More than so many other tags largely repeat each other.
_CELL = np.dtype([("margin", "<f4"), ("image", "<i4"), ("tag", "<i4"), ("score", "<f4")])


class Suspect(NamedTuple):
    margin: float
    split: str
    position: int
    class_index: int
    score: float
    adds: bool  # The advice is to add the tag, and not to remove it.


def _log_odds(probabilities: np.ndarray) -> np.ndarray:
    return special.logit(np.clip(probabilities.astype(np.float64), 1e-12, 1 - 3e-8))


class _OtherLabels:
    """What a photo's other labels say about one more, in log-odds."""

    def __init__(self, scored: ScoredSplit) -> None:
        self._labels = scored.positives.copy()
        self._labels.data[:] = 1
        self._counts, self._support = self._labels.getnnz(1), self._labels.getnnz(0)
        found, expected = np.zeros((2, _MOST_COUNTED + 1))
        for _, scores, _, positives in scored.table.by_image():
            others = self._counts.copy()
            others[positives] -= 1
            found += self._by_others(others[positives])
            expected += self._by_others(others, np.nan_to_num(scores))
        expected *= found.sum() / max(expected.sum(), 1e-9)
        surplus = np.log((found + 1) / (expected + 1))
        surplus = surplus.clip(-_MOST_FROM_COUNT, _MOST_FROM_COUNT)
        # Only differences between photos count, so one tag each favours neither kind of suspect.
        self._by_count = {
            labelled: _COUNT_WEIGHT[labelled] * (surplus - surplus @ sizes / max(sizes.sum(), 1))
            for labelled, sizes in ((False, self._by_others(self._counts)), (True, found))
        }
        self._by_class = self._labels.T.tocsr()

    @staticmethod
    def _by_others(others: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        return np.bincount(np.minimum(others, _MOST_COUNTED), weights, _MOST_COUNTED + 1)

    def support(self, tag: int, images: np.ndarray, labelled: bool) -> np.ndarray:
        """`labelled` says that these images have the tag, which must not vouch for itself."""
        rows, others = self._labels[images], self._counts[images] - labelled
        together = np.maximum(self._labels[self._by_class[tag].indices].getnnz(0) - labelled, 0)
        by_chance = self._support * (self._support[tag] / len(self._counts))
        company = np.log((together + _SMOOTHING) / (by_chance + _SMOOTHING))
        company[tag] = 0
        total = rows @ company / np.sqrt(np.maximum(others / _TAGS_TRUSTED, 1))
        by_count = self._by_count[labelled][np.minimum(others, _MOST_COUNTED)]
        return _COMPANY_WEIGHT[labelled] * total + by_count


def _firmest(parts: list[np.ndarray], most: int) -> np.ndarray:
    cells = np.concatenate([np.zeros(0, _CELL), *parts])
    return cells[np.argsort(-cells["margin"], kind="stable")[:most]]


def _of_split(scored: ScoredSplit, thresholds: np.ndarray, most: int) -> Iterator[Suspect]:
    others, cuts = _OtherLabels(scored), _log_odds(thresholds)
    kept: dict[bool, list[np.ndarray]] = {True: [], False: []}
    classes = progress(scored.mistakes(thresholds), total=len(cuts), desc="checking", unit="tag")
    for tag, scores, *mistakes in classes:
        for adds, images in zip(kept, mistakes, strict=True):
            if len(images):
                past = _log_odds(scores[images]) - cuts[tag]
                odds = _FLATTENING * np.log1p(np.maximum(past, 0)) if adds else past
                odds += others.support(tag, images, not adds)
                cells = np.empty(len(images), _CELL)
                cells["margin"], cells["image"] = odds if adds else -odds, images
                cells["tag"], cells["score"] = tag, scores[images]
                kept[adds].append(_firmest([cells], most))
            if len(kept[adds]) > 100:
                kept[adds] = [_firmest(kept[adds], most)]
    return (
        Suspect(margin, scored.name, image, tag, score, adds)
        for adds, parts in kept.items()
        for margin, image, tag, score in _firmest(parts, most).tolist()
    )


def find_suspects(
    splits: Sequence[ScoredSplit], thresholds: np.ndarray | None, most: int
) -> list[Suspect]:
    """Up to `most` of each split and kind, the firmest first. Without thresholds it tunes some."""
    cuts = tune_thresholds(splits[0].table)[0] if thresholds is None else thresholds
    found = (suspect for scored in splits for suspect in _of_split(scored, cuts, most))
    return sorted(found, key=lambda suspect: -suspect.margin)
