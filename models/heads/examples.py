"""The arrays that a `FittedHead` learns from, and what its fit returns."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import scipy.sparse

from polytag.support.arrays import Arrays, as_folds

if TYPE_CHECKING:
    from polytag.models.heads.kernel_ridge import Summing

_CELLS_AT_A_TIME, _ROWS_AT_A_TIME = 1 << 22, 1 << 16
# Takes labels with the class of each, and returns a number for each.
CellFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Mapped(NamedTuple):
    """A function of the labels, in sparse form: row i is `usual[kinds[i]] + changes[i]`."""

    usual: np.ndarray  # A row for each value of `unlisted`.
    kinds: np.ndarray
    changes: scipy.sparse.csr_matrix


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
    # A mask of the classes whose labels were asked for by the image alone, as the labelling page
    # does. Elsewhere, that a label is unknown may itself speak against the tag.
    sampled: np.ndarray | None = None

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
        parts = self.listed[rows], self.unlisted[rows], self.groups[rows]
        return Labels(*parts, self.closed, self.sampled)

    def in_parts(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Cuts the rows into parts that are small enough to be made dense."""
        step = max(1, _CELLS_AT_A_TIME // self.class_num)
        return (rows[start : start + step] for start in range(0, len(rows), step))

    def mapped(self, rows: np.ndarray | slice, function: CellFunction) -> Mapped:
        """Applies a function to the labels of these rows, in time that follows the listed ones."""

        def of(cells: np.ndarray, classes: np.ndarray) -> np.ndarray:
            if self.closed is not None:
                cells = np.where(self.closed[classes], cells.clip(0), cells)
            return function(cells, classes).astype(np.float32)

        listed, classes = self.listed[rows], np.arange(self.class_num)
        values, kinds = np.unique(self.unlisted[rows], return_inverse=True)
        usual = of(*np.broadcast_arrays(values[:, None], classes))
        own = np.repeat(kinds, np.diff(listed.indptr))
        changes = of(listed.data + values[own], listed.indices) - usual[own, listed.indices]
        matrix = scipy.sparse.csr_matrix((changes, listed.indices, listed.indptr), listed.shape)
        return Mapped(usual, kinds, matrix)

    def totals(self, value: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Sums a function of the labels over all images, for each class."""
        found = np.zeros(self.class_num)
        for start in range(0, len(self), _ROWS_AT_A_TIME):
            rows = slice(start, start + _ROWS_AT_A_TIME)
            usual, kinds, changes = self.mapped(rows, lambda cells, _: value(cells))
            found += np.bincount(kinds) @ usual
            found += np.bincount(changes.indices, changes.data, self.class_num)
        return found

    def groups_with(self, chosen: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Counts, for each class, the groups that have an image with such a listed label."""
        _, places, sizes = np.unique(self.groups, return_inverse=True, return_counts=True)
        rows = np.flatnonzero(sizes[places] > 1)  # Only these can be counted twice.
        images, classes = self.mapped(rows, lambda cells, _: chosen(cells)).changes.nonzero()
        distinct = np.unique(places[rows[images]] * self.class_num + classes) % self.class_num
        every, once = (np.bincount(each, minlength=self.class_num) for each in (classes, distinct))
        return self.totals(chosen).astype(int) - every + once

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
    summing: "Summing | None" = None  # It shares the sums over all rows out among machines.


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
    # A mask of the classes whose many unknown labels it has filled in, if there are any. Their
    # known labels are no fair sample.
    filled_in: np.ndarray | None = None
