"""A split's scores, kept by class for the tags' pages and by image for the photos'."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import sparse

from polytag.data_processing.records.split import Split
from polytag.evaluation.ranking import top_k
from polytag.evaluation.structure import Structure
from polytag.evaluation.table import ScoreTable

_BEST = np.dtype([("tag", "<i4"), ("score", "<f4"), ("label", "<f2")])
_TAGS_PER_IMAGE = 5


@dataclass
class ScoredSplit:
    name: str
    split: Split
    places: np.ndarray | None = None  # As in `Matched`, if its classes are not the model's.
    structure: Structure = field(default_factory=Structure)
    table: ScoreTable = field(init=False)
    _best: list[np.ndarray] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.table = ScoreTable(0)

    def add(self, scores: np.ndarray, labels: np.ndarray) -> None:
        """Takes the split's images in order, by the model's classes."""
        if not self._best:
            self.table = ScoreTable(scores.shape[1], structure=self.structure)
        labels = self.structure.implied(labels)
        self.table.add(scores := np.asarray(scores, np.float32), labels)
        best = np.empty((tags := top_k(scores, _TAGS_PER_IMAGE)).shape, _BEST)
        best["tag"] = tags
        best["score"], best["label"] = (np.take_along_axis(v, tags, 1) for v in (scores, labels))
        self._best.append(best)

    def filled(self, batches: Iterable[Any]) -> "ScoredSplit":
        for batch in batches:
            self.add(batch.scores, batch.labels)
        return self

    @functools.cached_property
    def best(self) -> np.ndarray:
        """Each image's highest scores, with their tags and labels."""
        return np.concatenate(self._best)

    def cells(self, values: np.ndarray, images: np.ndarray, tags: np.ndarray) -> sparse.csr_matrix:
        shape = self.table.images, self.table.class_num
        return sparse.csr_matrix((values, (images, tags)), shape)

    def marked(self, images: list[np.ndarray]) -> sparse.csr_matrix:
        """Takes some images for each class, and returns a 1 in each of those cells."""
        tags = np.repeat(np.arange(len(images)), list(map(len, images)))
        return self.cells(np.ones(len(tags), int), np.concatenate(images), tags)

    @functools.cached_property
    def positives(self) -> sparse.csr_matrix:
        """The score of each positive label. One of 0 is stored too."""
        tags, scores, images = self.table.positive_cells()
        return self.cells(scores, images, tags)

    def mistakes(
        self, thresholds: np.ndarray
    ) -> Iterator[tuple[int, np.ndarray, np.ndarray, np.ndarray]]:
        """Each class, with its scores by image, its false positives and its misses."""
        decided = self.table.decided(thresholds)
        others = None if decided is self.table else decided.by_image()
        for index, scores, _, images in self.table.by_image():
            given = (next(others).scores if others else scores) >= thresholds[index]
            missed, given[images] = images[~given[images]], False
            yield index, scores, np.flatnonzero(given), missed
