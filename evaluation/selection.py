"""Which of an image's tags are listed, and in which order."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from polytag.evaluation.ranking import top_k
from polytag.evaluation.structure import Structure
from polytag.support.errors import DivergedError


@dataclass
class Selection:
    """A tag is listed if it is among the best `most`, and is given at its threshold.

    A parent is listed before its children.
    """

    names: list[str]
    most: int
    thresholds: Any
    offsets: Any = 0.0
    structure: Structure = field(default_factory=Structure)
    raises_scores: bool = False  # A class then shows the highest score among its descendants.
    counts_parents: bool = True  # Otherwise the best tags' ancestors are listed beside the `most`.

    def _ranked(self, keys: np.ndarray, passing: np.ndarray) -> np.ndarray:
        keys = np.where(passing, keys, -np.inf)
        most = self.most or max(1, int(passing.sum(1).max()))
        if not self.structure.parents:
            return top_k(keys, most)
        hierarchy = self.structure.hierarchy
        order = np.argsort(hierarchy.depths, kind="stable")  # A tie goes to the earlier class.
        return order[top_k(hierarchy.lift(keys)[:, order], most)]

    def __call__(self, scores: np.ndarray, logits: np.ndarray) -> Iterator[dict[str, float]]:
        if np.isnan(scores).any():
            raise DivergedError("the model's scores are not finite; its training has diverged")
        keys, passing = logits + self.offsets, self.structure.given(scores, self.thresholds)
        if self.raises_scores:
            scores = self.structure.hierarchy.lift(scores)
        selection = self
        if self.most and self.structure.parents and not self.counts_parents:
            best = np.zeros(passing.shape, bool)
            np.put_along_axis(best, top_k(np.where(passing, keys, -np.inf), self.most), True, 1)
            passing = self.structure.hierarchy.lift(passing & best)
            selection = dataclasses.replace(self, most=0)
        for row, ranked in enumerate(selection._ranked(keys, passing)):
            yield {self.names[i]: float(f"{scores[row, i]:.7g}") for i in ranked if passing[row, i]}
