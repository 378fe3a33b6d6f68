"""The difference in AP between two models on the same images, with a paired 95 % interval.

The images are resampled with Poisson weights, the same for both models and for all tags, so what
the models have in common cancels. The interval is the spread times Student's t, which widens it
where there are few positives.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse, special

from polytag.evaluation.table import ScoreTable
from polytag.support.console import progress
from polytag.support.errors import quoted

_FEWEST_DRAWS, _MOST_DRAWS, _DRAWN_CELLS = 100, 1000, 50_000_000
# Resampling sees no spread where both models rank a tag's few positives first, though the next
# positive may part them. So a tag's deviation gets this too, over its number of positives.
_LEAST_DEVIATION = 0.14
# It also misses much of a rare tag's own variance: of a single positive's, all. The rare tags'
# median distance from the mean difference, times this, stands in for one positive's deviation.
_RARE_UP_TO, _DEVIATIONS_PER_MEDIAN = 3, 1.4
_ALL_SHOWN_UP_TO, _MOST_SHOWN = 30, 15


class Difference(NamedTuple):
    """The first model's figure, the second's, and the interval of first minus second."""

    first: float
    second: float
    low: float
    high: float

    @property
    def gain(self) -> float:
        return self.first - self.second

    @property
    def is_clear(self) -> bool:
        return self.low > 0 or self.high < 0

    def __str__(self) -> str:
        return (
            f"{self.first:.4f} against {self.second:.4f}: {self.gain:+.4f} "
            f"(95 %: {self.low:+.4f} to {self.high:+.4f})"
        )


def _resampled(scores: np.ndarray, positives: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """AP under each column of `weights`; NaN where that leaves no positive."""
    thresholds = np.unique(-scores[positives])
    # An image counts from the first threshold that it reaches. NaN, an unknown label, reaches none.
    firsts = np.searchsorted(thresholds, -scores)

    def at_thresholds(images: np.ndarray) -> np.ndarray:
        cells = np.ones(len(images), np.float32), (firsts[images], images)
        return (sparse.csr_matrix(cells, (len(thresholds), len(scores))) @ weights).astype(float)

    new = at_thresholds(positives)
    predicted = at_thresholds(np.flatnonzero(firsts < len(thresholds))).cumsum(0)
    with np.errstate(invalid="ignore"):
        return (new * new.cumsum(0) / np.maximum(predicted, 1)).sum(0) / new.sum(0)


def _difference(figures: np.ndarray, positives: int, added: float) -> Difference:
    """`figures` has a row for each model: its own figure, and then the resampled ones.

    `added` is a deviation that resampling does not see.
    """
    first, second = figures[:, 0].tolist()
    if positives < 2:
        return Difference(first, second, -1.0, 1.0)
    variance = np.nanvar(figures[0, 1:] - figures[1, 1:], ddof=1) + added**2
    half = float(special.stdtrit(positives - 1, 0.975) * np.sqrt(variance))
    return Difference(first, second, max(first - second - half, -1), min(first - second + half, 1))


def _missed_deviation(tags: Iterable[tuple[int, Difference]]) -> float:
    counts, gains = np.array([(count, each.gain) for count, each in tags]).T
    if not len(distances := np.abs(gains - gains.mean())[counts <= _RARE_UP_TO]):
        return 0.0
    of_one = _DEVIATIONS_PER_MEDIAN * np.median(distances)
    return float(np.linalg.norm(of_one / counts)) / len(counts)


@dataclass
class Comparison:
    overall: Difference
    by_tag: dict[str, tuple[int, Difference]]  # With its positives, of which it has some.
    images: int

    def verdict(self, first: str, second: str) -> str:
        if self.overall.is_clear:
            better, worse = (first, second) if self.overall.gain > 0 else (second, first)
            return f"{better} is better than {worse}, by more than noise"
        if self.overall.low == self.overall.high:
            return "the two models rank these images equally well"
        return "the difference is within noise: these images do not show that either is better"

    def lines(self, first: str, second: str) -> list[str]:
        lines = [
            f"{first} against {second}, on {self.images} images and the {len(self.by_tag)} tags "
            "that both have and that occur:",
            f"  mAP {self.overall}",
            f"  {self.verdict(first, second)}",
        ]
        ranked = sorted(self.by_tag.items(), key=lambda pair: -abs(pair[1][1].gain))
        clear = [pair for pair in ranked if pair[1][1].is_clear]
        gains = sum(difference.gain > 0 for _, (_, difference) in clear)
        lines.append(
            f"{gains} tags gain and {len(clear) - gains} lose by more than noise; chance alone "
            "would do that to about one tag in twenty"
        )
        shown = ranked if len(ranked) <= _ALL_SHOWN_UP_TO else clear[:_MOST_SHOWN]
        for name, (count, difference) in shown:
            note = "" if difference.is_clear else ", within noise"
            lines.append(f"  {quoted(name)}, {count} positives: AP {difference}{note}")
        return lines + ["  --result lists every tag"] * (len(shown) < len(ranked))

    def content(self) -> dict[str, Any]:
        """The overall difference, and each tag's."""
        overall = self.overall
        by_tag = {
            name: {"positives": count, "AP": d.first, "other_AP": d.second, "difference": d.gain}
            | {"low": d.low, "high": d.high}
            for name, (count, d) in self.by_tag.items()
        }
        return {
            "difference": {"mAP": overall.gain, "low": overall.low, "high": overall.high},
            "difference_by_tag": by_tag,
        }


def compare(first: ScoreTable, second: ScoreTable, names: Sequence[str]) -> Comparison:
    """The tables have the same labels, with at least one positive."""
    draws = int(np.clip(_DRAWN_CELLS // first.images, _FEWEST_DRAWS, _MOST_DRAWS))
    weights, random = np.ones((first.images, 1 + draws), np.float32), np.random.RandomState(0)
    for start in range(0, len(weights), 4096):
        rows = weights[start : start + 4096, 1:]
        rows[...] = random.poisson(1, rows.shape)
    sums, tags = np.zeros((2, 2, 1 + draws))
    by_tag, has_tag = {}, np.zeros(first.images, bool)
    pairs = zip(first.by_image(), second.by_image(), strict=True)
    for one, other in progress(pairs, total=len(names), desc="comparing", unit="tag"):
        if count := len(positives := one.positive_images):
            figures = np.stack([_resampled(c.scores, positives, weights) for c in (one, other)])
            difference = _difference(figures, count, _LEAST_DEVIATION / count)
            by_tag[names[one.class_index]], has_tag[positives] = (count, difference), True
            sums, tags = sums + np.nan_to_num(figures), tags + ~np.isnan(figures)
    missed = _missed_deviation(by_tag.values())
    with np.errstate(invalid="ignore"):
        return Comparison(
            _difference(sums / tags, int(has_tag.sum()), missed), by_tag, first.images
        )
