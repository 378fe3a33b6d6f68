"""The arrays that a `FittedHead` learns from, and what its fit returns."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import scipy.sparse

from polytag.support.arrays import Arrays, as_folds

_CELLS_AT_A_TIME = 1 << 22


@dataclass(frozen=True)
class Labels:
    """A label is the image's `unlisted` value plus its cell in `listed`. -1 means unknown."""

    listed: scipy.sparse.csr_matrix
    unlisted: np.ndarray
    # Copies, the shots of a scene and the images of one `--group_column` value share a number.
    # It follows from their content, and is as good as random.
    groups: np.ndarray
    closed: np.ndarray | None = (
        None  # A mask of the classes whose unknown labels count as negative.
    )

    def __len__(self) -> int:
        return len(self.unlisted)

    @property
    def class_num(self) -> int:
        return self.listed.shape[1]

    @property
    def folds(self) -> np.ndarray:
        return as_folds(self.groups)

    def dense(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        cells = self.listed[rows].toarray() + self.unlisted[rows, None]
        return cells if self.closed is None else np.where(self.closed, cells.clip(0), cells)

    def take(self, rows: np.ndarray) -> "Labels":
        return Labels(self.listed[rows], self.unlisted[rows], self.groups[rows], self.closed)

    def in_parts(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Cuts the rows into parts that are small enough to be made dense."""
        step = max(1, _CELLS_AT_A_TIME // self.class_num)
        return (rows[start : start + step] for start in range(0, len(rows), step))

    def totals(self, value: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Sums a function of the labels over all images, for each class."""
        parts = (value(self.dense(rows)).sum(0) for rows in self.in_parts(np.arange(len(self))))
        return sum(parts, np.zeros(self.class_num))

    def groups_with(self, chosen: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Counts, for each class, the groups that have an image with such a label."""
        places = np.unique(self.groups, return_inverse=True)[1]
        cells = [np.zeros(0, np.int64)]
        for rows in self.in_parts(np.arange(len(self))):
            images, classes = np.nonzero(chosen(self.dense(rows)))
            cells.append(places[rows[images]] * self.class_num + classes)
        return np.bincount(
            np.unique(np.concatenate(cells)) % self.class_num, minlength=self.class_num
        )

    def means(self) -> np.ndarray:
        """Returns the mean of each class's known labels, or 0 if it has none."""
        known = self.totals(lambda labels: labels >= 0)
        return (self.totals(lambda labels: labels.clip(0)) / known.clip(1)).astype(np.float32)


class NameVectors(NamedTuple):
    """A class's logit is the unit summary of an image times its column of `kernel`, plus `bias`."""

    kernel: np.ndarray
    bias: float


class ListedShare(NamedTuple):
    value: float  # The share of the true tags that the labels list.
    error: float  # Its standard error.
    # The surest scores are alike in how often they are listed. Otherwise the model's own mistakes
    # cannot be told from missing tags, and the true share may be higher.
    is_level: bool


class Votes(NamedTuple):
    """What a head that was trained on patches says of the images."""

    name: str
    weights: Arrays
    classes: np.ndarray  # For each of its tags, the class; -1 if there is no such class any more.
    logits: np.ndarray  # [images, its tags], out of fold. An image without a vote has NaN.

    @property
    def voted(self) -> np.ndarray:
        return ~np.isnan(self.logits[:, 0])


@dataclass(frozen=True)
class Examples:
    features: np.ndarray  # The pooled feature of each image. It may lie on the disk.
    labels: Labels
    # The rows whose labels the backbone has not learned from. Only these may choose settings.
    validation_rows: np.ndarray
    single_label: bool = False
    names: NameVectors | None = None  # The class names, if the backbone can read.
    # A mask of the classes that may apply to an image which does not list them.
    missing_tags: np.ndarray | None = None
    described: np.ndarray | None = None  # All that `Head.describe` gives, which ends in `features`.
    votes: Sequence[Votes] = ()


@dataclass(frozen=True)
class HeadFit:
    weights: Arrays
    # Takes rows, and returns logits that owe nothing to the labels of each row's own group.
    out_of_fold: Callable[[np.ndarray], np.ndarray]
    facts: Mapping[str, float] = field(default_factory=dict)  # They go into fit.json.
    uses_names: bool = False
    # Under `missing_tags`, the share that it has allowed for. Its scores are of true tags.
    listed: ListedShare | None = None
    # The validation rows, if it can score only some of them as it will score new images.
    validation_rows: np.ndarray | None = None
