"""How often the best tag of a group is the labelled one, and which it is otherwise."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from polytag.evaluation.table import ScoreTable


class GroupResult(NamedTuple):
    """It counts the images that are labelled with exactly one tag of the group."""

    names: list[str]
    confusion: sparse.csr_matrix  # Images by their labelled tag, and then by the model's.
    images: int

    @property
    def accuracy(self) -> float | None:
        return float(self.confusion.diagonal().sum() / self.images) if self.images else None

    def content(self) -> dict[str, Any]:
        return {"tags": self.names, "images": self.images, "accuracy": self.accuracy}


def group_results(table: ScoreTable, names: list[str]) -> list[GroupResult]:
    if not (groups := table.structure.one_of):
        return []
    places = {index: (g, at) for g, group in enumerate(groups) for at, index in enumerate(group)}
    labelled, best = np.full((2, len(groups), table.images), -1, np.int32)
    counts = np.zeros(labelled.shape, np.int32)
    for index, scores, _, images in table.for_tuning().by_image():
        if index in places:
            group, at = places[index]
            labelled[group, images], best[group, scores >= 0] = at, at
            counts[group, images] += 1
    found = []
    for members, truth, guess, count in zip(groups, labelled, best, counts, strict=True):
        rows, shape = (count == 1) & (guess >= 0), (len(members),) * 2
        matrix = sparse.csr_matrix((np.ones(rows.sum(), int), (truth[rows], guess[rows])), shape)
        found.append(
            GroupResult([names[index] for index in members], matrix, int((count == 1).sum()))
        )
    return found
