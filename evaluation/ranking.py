"""Each image's best classes."""

import numpy as np


def top_k(keys: np.ndarray, k: int) -> np.ndarray:
    """Class indices, [images, min(k, classes)], best first. A tie goes to the lower index."""
    images, classes = keys.shape
    k = min(k, classes)
    if classes < 16 * k:
        return np.argsort(-keys, axis=1, kind="stable")[:, :k]
    # The k-th largest of the maxima of groups of classes is a floor for the k-th largest key.
    groups = 8 * k
    maxima = keys[:, : classes - classes % groups].reshape(images, -1, groups).max(1)
    floor = np.partition(maxima, groups - k, axis=1)[:, groups - k]
    rows, columns = np.divmod(np.flatnonzero(keys >= floor[:, None]), classes)
    order = np.lexsort((-keys[rows, columns], rows))
    return columns[order][np.searchsorted(rows, np.arange(images))[:, None] + np.arange(k)]


def prior_offsets(positives: list[int], known: list[int], strength: float) -> np.ndarray:
    """What the prior-adjusted ranking adds to each logit: -strength * log(class frequency)."""
    frequency = (np.asarray(positives) + 1) / (np.asarray(known) + 2)
    return (-strength * np.log(frequency)).astype(np.float32)


def _deepest_first(parents: list[int]) -> list[np.ndarray]:
    """The classes that have a parent, grouped by depth, deepest first."""
    parent = np.asarray(parents)
    depth, above = np.zeros(len(parent), int), parent.copy()
    while (climbing := above >= 0).any():
        depth += climbing
        above[climbing] = parent[above[climbing]]
    return [np.flatnonzero(depth == level) for level in range(depth.max(initial=0), 0, -1)]


class Hierarchy:
    def __init__(self, parents: list[int]) -> None:
        self._parents, self._levels = np.asarray(parents), _deepest_first(parents)

    def lift(self, values: np.ndarray) -> np.ndarray:
        """Raises each class to the highest value among its descendants; [images, classes]."""
        lifted = values.T.copy()
        for level in self._levels:
            np.maximum.at(lifted, self._parents[level], lifted[level])
        return lifted.T
