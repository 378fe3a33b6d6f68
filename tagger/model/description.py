"""What a user of a model must know beside its network, whether it is a folder or an export."""

import dataclasses
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from polytag.data_processing.images.pixel_range import PixelRange
from polytag.data_processing.images.preprocessing import Preprocessing
from polytag.evaluation.operating_point import PRECISION, Target
from polytag.evaluation.selection import Selection
from polytag.evaluation.structure import Structure

if TYPE_CHECKING:
    from polytag.data_processing.records.manifest import Manifest

DEFAULT_TAGS = 5
_FAR_AHEAD = 1e4  # Of any logit.


@dataclass
class Classes:
    names: list[str]
    named: bool = True  # False if the names are only indices.
    parents: list[int] = field(default_factory=list)
    positives: list[int] = field(default_factory=list)  # In the training set.
    known: list[int] = field(default_factory=list)
    renumbered: bool = False  # The indices in its annotations mean other classes than these.
    one_of: list[list[int]] = field(default_factory=list)  # Groups that exclude each other.
    implies_parents: bool = False  # No tag is given without its parent.

    @classmethod
    def of(cls, data: "Manifest") -> "Classes":
        counts = data.positives, data.known
        structure = data.one_of, bool(data.parents)
        return cls(data.classes, data.named, data.parents, *counts, data.renumbered, *structure)

    def structure(self, target: Target | None = None) -> Structure:
        must_choose = not (target and target.measure == PRECISION)
        return Structure(self.one_of, self.parents if self.implies_parents else (), must_choose)

    @classmethod
    def unnamed(cls, count: int) -> "Classes":
        return cls([str(index) for index in range(count)], named=False)


@dataclass(frozen=True)
class Description:
    classes: Classes
    preprocessing: Preprocessing
    pixel_range: PixelRange | None
    softmax: bool
    thresholds: np.ndarray | None
    target: Target | None  # What they were tuned for, if not F1.
    top_k: int  # An image gets its best so many tags. With 0, it gets those at their thresholds.
    ranking_offsets: np.ndarray | None

    @property
    def offsets(self) -> np.ndarray | float:
        """These are added to the logits when an image's classes are ranked."""
        return 0.0 if self.ranking_offsets is None else self.ranking_offsets

    @property
    def structure(self) -> Structure:
        """Returns what its scores agree with. A softmax over all classes has none."""
        return Structure() if self.softmax else self.classes.structure(self.target)

    @property
    def tag_structure(self) -> Structure:
        """Returns what its tags agree with. A single-label model's have their parents too."""
        own = self.classes.structure(self.target)
        return Structure((), own.parents) if self.softmax else own

    def as_scores(self, logits: np.ndarray) -> np.ndarray:
        """Takes the head's own logits, and does what the end of a network in floats does."""
        wide = logits.astype(np.float64)
        if self.softmax:
            powers = np.exp(wide - wide.max(1, keepdims=True))
            return (powers / powers.sum(1, keepdims=True)).astype(np.float32)
        return self.structure.agreeing(np.exp(-np.logaddexp(0, -wide))).astype(np.float32)

    def as_logits(self, scores: np.ndarray) -> np.ndarray:
        inside = scores.astype(np.float64).clip(1e-300, 1 - 1e-16)
        return np.log(inside) - (0 if self.softmax else np.log1p(-inside))

    def selection(self, top_k: int | None = None, threshold: float | None = None) -> Selection:
        """Returns the rule that lists an image's tags. Either argument replaces the model's own."""
        floors: Any = threshold or 0.0
        structure, offsets = self.tag_structure, self.offsets
        runners_up = sum(len(group) - 1 for group in structure.one_of)
        if top_k is None and threshold is None:
            top_k, floors = self.top_k, 0.0 if self.top_k else self.thresholds
            if top_k and structure.one_of:  # The groups' tags come first, and the top k besides.
                offsets = offsets + np.zeros(len(self.classes.names))
                offsets[structure.chosen_classes] += _FAR_AHEAD
                top_k += len(structure.one_of)
        elif threshold == 0 or (top_k or 0) > len(self.classes.names) - runners_up:
            structure = Structure((), structure.parents)  # They ask for more than the groups leave.
        elif threshold:
            structure = dataclasses.replace(structure, must_choose=False)
        rule = top_k or 0, floors, offsets, structure
        return Selection(self.classes.names, *rule, counts_parents=not self.softmax)

    def tags(
        self, scores: np.ndarray, top_k: int | None = None, threshold: float | None = None
    ) -> list[dict[str, float]]:
        return list(self.selection(top_k, threshold)(scores, self.as_logits(scores)))
