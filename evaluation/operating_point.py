"""Thresholds for a stated precision or recall.

A threshold must reach the target even with one more mistake than its photos show: it was picked
among many, so the plain count would flatter it. All tags share one, unless each is to reach the
target by itself. Then only those with too few photos for that share one.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from polytag.support.arrays import ratio
from polytag.support.errors import quoted
from polytag.support.json_formats import misfit

PRECISION, RECALL = _MEASURES = "precision", "recall"
LOGITS = np.linspace(-24, 16, 321)
_NEVER = np.inf  # As a score, 1.
_SLACK = 1e-9


class Counts(NamedTuple):
    """By class. The first two are also by threshold."""

    hits: np.ndarray
    predicted: np.ndarray
    support: np.ndarray
    known: np.ndarray
    distinct: np.ndarray  # The groups among its positives.
    images: np.ndarray  # One number for all classes.


class OperatingPoint(NamedTuple):
    logits: np.ndarray  # Each class's threshold.
    out_of_reach: np.ndarray  # A mask, as is the next.
    too_few: np.ndarray


class Target(NamedTuple):
    measure: str  # PRECISION or RECALL
    value: float
    per_tag: bool = False

    def __str__(self) -> str:
        return f"{self.measure} {self.value:g}{' per tag' if self.per_tag else ''}"

    def _threshold(self, hits: np.ndarray, trials: np.ndarray) -> float | None:
        passes = ratio(hits, trials) >= self.value - _SLACK
        if not passes.any():
            return None
        if self.measure == RECALL:
            return float(LOGITS[passes][-1])
        return float(np.median(LOGITS[passes & (hits == hits[passes].max())]))

    def thresholds(self, counts: Counts) -> OperatingPoint:
        """`counts` are at each of `LOGITS`.

        Out of reach for precision means that the tag is not given. Any recall can be had by giving
        a tag to all photos, so there it means that most photos without the tag get it.
        """
        hits, support = counts.hits, counts.support
        trials = counts.predicted if self.measure == PRECISION else support[:, None]
        too_few = counts.distinct / (counts.distinct + 1) < self.value - _SLACK
        fallback = _NEVER if self.measure == PRECISION else -np.inf
        if not self.per_tag:
            shared = self._threshold(hits.sum(0), trials.sum(0) + 1)
            logits = np.full(len(hits), fallback if shared is None else shared)
            return OperatingPoint(logits, np.isinf(logits), np.zeros(len(hits), bool))
        own = [self._threshold(found, tried + 1) for found, tried in zip(hits, trials, strict=True)]
        pooled = too_few | (not support[too_few].any())
        shared = self._threshold(hits[pooled].sum(0), trials[pooled].sum(0))
        chosen = [shared if is_rare else each for each, is_rare in zip(own, too_few, strict=True)]
        logits = np.array([fallback if each is None else each for each in chosen])
        out_of_reach = np.isinf(logits)
        if self.measure == RECALL:
            at = np.arange(len(logits)), np.searchsorted(LOGITS, logits)
            out_of_reach |= 2 * (counts.predicted - hits)[at] > counts.known - support
        return OperatingPoint(logits, out_of_reach & ~too_few, too_few)


def stored_target(content: Mapping[str, Any]) -> Target | None:
    """From a JSON file's "target". Raises ValueError if that is none."""
    if (stored := content.get("target")) is None:
        return None
    if misfit(stored, {"measure": str, "value": float}) or stored["measure"] not in _MEASURES:
        raise ValueError(f"its target cannot be {quoted(stored)}")
    # A target that was saved without the key is each tag's own.
    return Target(stored["measure"], stored["value"], bool(stored.get("per_tag", True)))
