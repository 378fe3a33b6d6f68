"""Tags that depend on each other: groups of which one applies, and parents that a tag implies."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from polytag.data_processing.records.labels import POSITIVE_FROM
from polytag.evaluation.ranking import Hierarchy

ALWAYS, NEVER = 2.0, -1.0  # As scores, these pass any threshold and none.
# Where a group's best tag is given whatever its score, this stands for its threshold. A program
# that knows only thresholds then still gives no two tags of one group.
NOMINAL_THRESHOLD = 0.5


@dataclass(frozen=True)
class Structure:
    """Its methods take arrays of [images, classes]."""

    one_of: Sequence[Sequence[int]] = ()
    parents: Sequence[int] = ()  # Empty without a hierarchy, in which -1 marks a root.
    must_choose: bool = True  # Otherwise a group's best tag must also reach its threshold.

    def __bool__(self) -> bool:
        return bool(self.one_of or self.parents)

    @functools.cached_property
    def hierarchy(self) -> Hierarchy:
        return Hierarchy(self.parents)

    @functools.cached_property
    def chosen_classes(self) -> list[int]:
        """Returns those that are given as their group's best, and not by a threshold."""
        return [index for group in self.one_of for index in group] if self.must_choose else []

    def grouped(self, class_num: int) -> np.ndarray:
        """Returns a mask of the classes that are in a group."""
        return np.isin(np.arange(class_num), [index for group in self.one_of for index in group])

    def implied(self, labels: np.ndarray) -> np.ndarray:
        """Returns the labels with the ancestors of each positive one."""
        if not self.parents:
            return labels
        return self.hierarchy.lift_marked(labels, labels >= POSITIVE_FROM)

    def agreeing(self, scores: np.ndarray) -> np.ndarray:
        """Makes each group sum to one, and raises the other classes to their descendants."""
        found = scores.copy()
        for members in map(list, self.one_of):
            found[:, members] /= found[:, members].sum(1, keepdims=True)
        if not self.parents:
            return found
        return np.where(self.grouped(found.shape[1]), found, self.hierarchy.lift(found))

    def losers(self, scores: np.ndarray) -> np.ndarray:
        """Returns a mask of the tags that are not their group's best, or lie below such a tag."""
        lost, groups, rows = np.zeros(scores.shape, bool), self.one_of, np.arange(len(scores))
        if self.parents:
            groups = sorted(groups, key=lambda group: self.hierarchy.depths[list(group)].min())
        for members in map(np.asarray, groups):
            best = members[np.where(lost[:, members], -np.inf, scores[:, members]).argmax(1)]
            lost[:, members] |= members != best[rows, None]
            if self.parents:
                lost = self.hierarchy.inherit(lost)
        return lost

    def contenders(self, scores: np.ndarray) -> np.ndarray:
        """Returns scores for which a threshold alone decides as the groups do."""
        found = scores.copy()
        found[:, self.chosen_classes] = ALWAYS
        found[self.losers(scores)] = NEVER
        return found

    def given(self, scores: np.ndarray, thresholds: Any) -> np.ndarray:
        """Returns a mask of the tags that each image gets."""
        passing = self.contenders(scores) >= thresholds
        return self.hierarchy.lift(passing) if self.parents else passing
