"""Corrects the logits of tags that are learned apart, by the labels of an image's other tags.

An image that has another tag against all expectation is less likely to have this one too, the more
so where most images have one tag. One curve is fitted for all tags, so it needs few labels, and it
also calibrates them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from polytag.support.arrays import evenly
from polytag.support.logistic import fit_logistic

# For the slope on the logit, the offset, and the slope on the other tags' errors.
_USUAL, _PULL = np.array([1.0, 0.0, 0.0]), np.array([10.0, 2.0, 0.5])
_MOST_CELLS = 30_000


class Errors(NamedTuple):
    """One tag's known rows, with logits that owe nothing to their labels."""

    rows: np.ndarray
    logits: np.ndarray
    labels: np.ndarray
    errors: np.ndarray

    @classmethod
    def of(cls, held_out_logits: np.ndarray, rows: np.ndarray, labels: np.ndarray) -> "Errors":
        logits = held_out_logits[rows]
        return cls(rows, logits, labels, labels - special.expit(logits))


class OtherTags:
    def __init__(self, tags: Sequence[Errors], images: int) -> None:
        self._sums = np.zeros(images, np.float32)
        for tag in tags:
            self._sums[tag.rows] += tag.errors
        share, parts = _MOST_CELLS / max(1, sum(len(tag.rows) for tag in tags)), [np.zeros((0, 4))]
        for tag in tags:
            at = evenly(np.arange(len(tag.rows)), int(share * len(tag.rows)))
            others = self._sums[tag.rows[at]] - tag.errors[at]
            parts.append(
                np.column_stack([tag.logits[at], np.ones(len(at)), others, tag.labels[at]])
            )
        cells = np.concatenate(parts)
        self._curve = fit_logistic(cells[:, :3], cells[:, 3], _USUAL, _PULL)[0].astype(np.float32)

    def corrected(self, logits: np.ndarray, first: int = 0) -> np.ndarray:
        """Takes one tag's, from the image `first` on. The result holds where it is unknown."""
        (slope, offset, weight), sums = self._curve, self._sums[first : first + len(logits)]
        return max(slope, np.float32(0.1)) * logits + offset + weight * sums
