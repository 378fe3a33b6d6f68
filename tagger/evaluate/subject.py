"""A model or an export, as far as measuring it needs to know."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from polytag.data_processing.images.pixel_range import PixelRange
from polytag.data_processing.records.seen_images import SeenImages
from polytag.data_processing.records.split import Split
from polytag.evaluation.matching import ModelClasses
from polytag.evaluation.operating_point import Target


class Scored(NamedTuple):
    """A batch, by the model's classes."""

    scores: np.ndarray
    labels: np.ndarray
    keys: np.ndarray  # They rank an image's classes.
    loss: float | None = None  # Summed over the images. An export has none.


@dataclass
class Subject:
    path: str
    classes: ModelClasses
    pixel_range: PixelRange | None
    thresholds: np.ndarray | None
    target: Target | None
    seen: SeenImages | None  # None if it does not say.
    choices: Mapping[str, str]  # As a `TrainedModel`'s.
    origin: dict[str, Any]  # For the result: which weights these are.
    score: Callable[[Split, np.ndarray], Iterator[Scored]]  # Takes `Matched.places`.
