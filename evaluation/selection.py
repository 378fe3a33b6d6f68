"""Which of an image's tags are listed, and in which order."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from polytag.evaluation.ranking import Hierarchy, top_k
from polytag.support.errors import DivergedError


@dataclass
class Selection:
    """A tag is listed if it is among the best `most` and reaches its threshold."""

    names: list[str]
    most: int
    thresholds: Any
    offsets: Any = 0.0
    parents: list[int] | None = None  # With them, a class gets its descendants' scores.

    def __post_init__(self) -> None:
        self.hierarchy = Hierarchy(self.parents) if self.parents else None

    def __call__(self, scores: np.ndarray, logits: np.ndarray) -> Iterator[dict[str, float]]:
        if np.isnan(scores).any():
            raise DivergedError("the model's scores are not finite; its training has diverged")
        keys, passing = logits + self.offsets, scores >= self.thresholds
        if self.hierarchy:
            scores, keys = self.hierarchy.lift(scores), self.hierarchy.lift(keys)
            passing = self.hierarchy.lift(scores >= self.thresholds)
        most = self.most or max(1, int(passing.sum(1).max()))
        for row, best in enumerate(top_k(np.where(passing, keys, -np.inf), most)):
            yield {self.names[i]: float(f"{scores[row, i]:.7g}") for i in best if passing[row, i]}
