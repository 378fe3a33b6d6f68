"""The one path from scores to metrics. It alone marks the figures that are in-sample."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from polytag.data_processing.records.split import Split
from polytag.evaluation.figures import THRESHOLDS, Figures, chosen_on
from polytag.evaluation.metrics import Evaluator
from polytag.evaluation.structure import Structure
from polytag.evaluation.thresholds import cross_fitted
from polytag.support.arrays import as_folds
from polytag.support.errors import DivergedError
from polytag.tagger.model.description import Description

Choices = Mapping[str, str]  # As a `TrainedModel`'s.


class Labelled(NamedTuple):
    name: str
    split: Split
    places: np.ndarray | None = None  # As in `Matched`; None if its classes are the model's.
    groups: np.ndarray | None = None  # As in `Labels`, if more than copies belong together.

    @property
    def folds(self) -> np.ndarray:
        return as_folds(self.split.fingerprints() if self.groups is None else self.groups)


class Scored(NamedTuple):
    """A batch of images, by the model's classes."""

    scores: np.ndarray
    logits: np.ndarray
    labels: np.ndarray
    loss: float | None = None  # Summed over the images. An export has none.


class Measurement(NamedTuple):
    evaluator: Evaluator
    loss: float | None  # Per image.

    def metrics(self, thresholds: np.ndarray | None = None) -> dict[str, float]:
        loss = {} if self.loss is None else {"loss": self.loss}
        return self.evaluator.result(thresholds) | loss


def measure(
    batches: Iterable[Scored],
    offsets: np.ndarray | float = 0.0,
    groups: np.ndarray | None = None,
    structure: Structure | None = None,
) -> Measurement:
    """Takes at least one batch. `offsets` are added to the logits to rank an image's classes."""
    evaluator, losses = None, []
    for batch in batches:
        if not np.isfinite(batch.logits).all():
            raise DivergedError("the model's outputs are not finite; lower --lr or set --clip_norm")
        evaluator = evaluator or Evaluator(batch.labels.shape[1], groups, structure)
        evaluator.add(batch.scores, batch.labels, batch.logits + offsets)
        losses += [] if batch.loss is None else [batch.loss]
    assert evaluator
    return Measurement(evaluator, sum(losses) / evaluator.table.images if losses else None)


def evaluate(found: Measurement, about: Description, choices: Choices, data: Labelled) -> Figures:
    """Returns the metrics, marked where the images have helped to make one of the `choices`.

    If they chose the thresholds, cross-fitted figures are added.
    """
    figures = Figures(found.metrics(about.thresholds), chosen_on(choices, data.name, data.split))
    if THRESHOLDS in figures.chosen_here and about.thresholds is not None:
        folds = data.folds
        figures.metrics |= cross_fitted(found.evaluator.table, folds, about.target)
    return figures
