"""A classifier for each tag of the page, which is fitted again when its labels or photos change."""

from typing import NamedTuple

import numpy as np

from polytag.evaluation.tag_quality import FEWEST_OF_EACH, Quality, estimate_quality
from polytag.models.heads.gaussian_process import TagClassifier
from polytag.models.heads.other_tags import Errors
from polytag.tagger.label.feature_space import Space

_GROWTH = 1.2  # While features are computed, a tag's figures wait for this many times the photos.


class TagInputs(NamedTuple):
    space: Space
    usable: np.ndarray  # A mask of the rows that are shown, and have their features.
    labels: np.ndarray  # The tag's, for as many rows.


class TagModel:
    def __init__(self, inputs: TagInputs, by_name: np.ndarray) -> None:
        self.inputs, self.by_name = inputs, by_name
        self._known = np.flatnonzero(inputs.usable & (inputs.labels >= 0))
        self.classifier = self._fitted(self._known)
        self.errors: Errors | None = None
        self.quality: Quality | None = None

    def _fitted(self, rows: np.ndarray) -> TagClassifier:
        vectors = self.inputs.space.vectors[: len(self.by_name)]
        return TagClassifier(vectors, self.by_name, rows, self.inputs.labels[rows].astype(float))

    def is_for(self, inputs: TagInputs, roughly: bool = False) -> bool:
        """With `roughly`, it may lack the photos that have come lately."""
        own, count = self.inputs, len(self.inputs.labels)
        if own.space is not inputs.space or not np.array_equal(own.labels, inputs.labels[:count]):
            return False
        if roughly and (inputs.labels[count:] < 0).all():
            return own.usable.sum() <= inputs.usable.sum() < _GROWTH * own.usable.sum()
        return np.array_equal(own.usable, inputs.usable)

    def review(self) -> None:
        """Finds `errors` and `quality`, which the next grid does not wait for."""
        if self.errors:
            return
        usable, labels, logits = (
            self.inputs.usable,
            self.inputs.labels,
            self.classifier.held_out_logits(),
        )
        kinds = [self._known[labels[self._known] == value] for value in (0, 1)]
        if min(map(len, kinds)) >= FEWEST_OF_EACH:
            half = self._fitted(np.sort(np.concatenate([rows[::2] for rows in kinds])))
            from_half = half.held_out_logits()
            self.quality = estimate_quality(logits[usable], from_half[usable], labels[usable])
        self.errors = Errors.of(logits, self._known, labels[self._known])
