"""The collection's features in memory, reduced so that a tag's model scores all photos at once."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from polytag.models.heads.gaussian_process import PROJECTION_SAMPLE, Projection
from polytag.support.vectors import Scaling, unit_length
from polytag.tagger.label.collection import MOST_PHOTOS


class Space(NamedTuple):
    """Its arrays have a row for each photo that may come. Untouched ones take no memory."""

    projection: Projection
    vectors: np.ndarray
    summaries: np.ndarray  # The unit vectors that texts are compared with, or no columns.
    keys: np.ndarray  # Of the features that each row was made from, or 0.
    sample: np.ndarray  # The rows that the projection was fitted to.

    def has(self, keys: np.ndarray) -> np.ndarray:
        """Returns a mask of the first rows, whose features have these keys."""
        return self.keys[: len(keys)] == keys


class FeatureSpace:
    """One thread adds to it. `space` is replaced as the first photos come, and then only grows.

    `scaling_of` gives that of the head's input for some features, and `summary` is the part of a
    feature that texts are compared with.
    """

    def __init__(self, scaling_of: Callable[[np.ndarray], Scaling], summary: slice) -> None:
        self._scaling_of, self._summary = scaling_of, summary
        self.space: Space | None = None
        self._first: list[tuple[np.ndarray, np.ndarray, np.ndarray]] | None = []

    def _put(self, space: Space, rows: np.ndarray, keys: np.ndarray, features: np.ndarray) -> None:
        space.vectors[rows] = space.projection(features)
        space.summaries[rows] = unit_length(features[:, self._summary])
        space.keys[rows] = keys

    @property
    def is_settled(self) -> bool:
        count = sum(len(rows) for rows, _, _ in self._first or ())
        return self.space is not None and count <= len(self.space.sample)

    def settle(self) -> None:
        """Fits the projection to all photos so far, unless it has enough already."""
        if self.is_settled or not self._first:
            return
        rows, keys, features = map(np.concatenate, zip(*self._first, strict=True))
        self._first = [(rows, keys, features)]
        scaling = self._scaling_of(features)
        projection = Projection.of(features[:, -len(scaling.scale) :], scaling)
        widths = projection.axes.shape[1], features[:, self._summary].shape[1]
        vectors, summaries = (np.zeros((MOST_PHOTOS, width), np.float32) for width in widths)
        space = Space(projection, vectors, summaries, np.zeros(MOST_PHOTOS, np.uint64), rows)
        self._put(space, rows, keys, features)
        self.space, self._first = space, self._first if len(rows) < PROJECTION_SAMPLE else None

    def add(self, rows: np.ndarray, keys: np.ndarray, features: np.ndarray) -> None:
        if self.space:
            self._put(self.space, rows, keys, features)
        if self._first is not None:
            self._first.append((rows, keys, features))
            count = sum(len(rows) for rows, _, _ in self._first)
            if not self.space or count >= min(2 * len(self.space.sample), PROJECTION_SAMPLE):
                self.settle()

    def has(self, keys: np.ndarray) -> np.ndarray:
        return self.space.has(keys) if self.space else np.zeros(len(keys), bool)
