"""Learns tags that are unknown for many images, as the labelling page leaves them.

Their known labels are no fair sample, so their mean cannot stand in for the others. A classifier
for each such tag gives every unknown label its chance, and the regression learns from those.
That holds only for `Labels.sampled` ones: where people verify mostly true tags, the chances are far
too high.
"""

import dataclasses

import numpy as np
import scipy.sparse
from scipy import special

from polytag.models.heads.examples import Labels
from polytag.models.heads.gaussian_process import MOST_LABELS, Projection, TagClassifier
from polytag.models.heads.kernel_ridge import Problem, Solution, across_folds, solver
from polytag.models.heads.missing_tags import MOST_CELLS
from polytag.models.heads.other_tags import Errors, OtherTags
from polytag.support.console import progress

RIDGE = 0.3  # Filled-in labels are too smooth to choose one.
_LEAST_UNKNOWN_SHARE = 0.2
_LABELS_IN_ALL, _FEWEST_LABELS = 60_000, 200  # With many such tags, each takes fewer labels.


def partial_classes(labels: Labels, has_names: bool) -> np.ndarray:
    """Returns a mask of the classes to fill in. It takes a known label or a name to do so."""
    if labels.sampled is None:
        return np.zeros(labels.class_num, bool)
    known = labels.totals(lambda cells: cells >= 0)
    found = labels.sampled & (known <= (1 - _LEAST_UNKNOWN_SHARE) * len(labels))
    found &= (known > 0) | has_names
    return found & (len(labels) * found.sum() <= MOST_CELLS)


def _columns(labels: Labels, classes: np.ndarray) -> np.ndarray:
    return labels.listed[:, classes].toarray() + labels.unlisted[:, None]


def with_chances(labels: Labels, partial: np.ndarray, chances: np.ndarray) -> Labels:
    """Puts `chances`, with a column for each `partial` class, in place of its unknown labels."""
    classes = np.flatnonzero(partial)
    changes = np.where(_columns(labels, classes) < 0, chances + 1, 0).astype(np.float32)
    places = scipy.sparse.identity(labels.class_num, np.float32, "csr")[classes]
    listed = labels.listed + scipy.sparse.csr_matrix(changes) @ places
    return dataclasses.replace(labels, listed=listed.tocsr())


class Filling:
    """`by_name` has each image's `name_contrasts` for all `partial` classes, or zeros."""

    def __init__(self, problem: Problem, partial: np.ndarray, by_name: np.ndarray) -> None:
        self._problem, self._partial, self._by_name = problem, partial, by_name
        self._vectors = Projection.of(problem.features, problem.scaling)(problem.features)

    def _filled(self, rows: np.ndarray) -> Labels:
        """Returns the labels of these rows, filled in from themselves alone."""
        labels, vectors = self._problem.labels.take(rows), self._vectors[rows]
        cells = _columns(labels, np.flatnonzero(self._partial))
        most = min(MOST_LABELS, max(_FEWEST_LABELS, _LABELS_IN_ALL // cells.shape[1]))
        errors = []
        for at in progress(range(cells.shape[1]), desc="filling in labels", unit="tag"):
            known = np.flatnonzero(cells[:, at] >= 0)
            found = TagClassifier(vectors, self._by_name[rows, at], known, cells[known, at], most)
            errors.append(Errors.of(found.held_out_logits(), known, cells[known, at]))
            cells[:, at] = found.logits
        logits = np.apply_along_axis(OtherTags(errors, len(rows)).corrected, 0, cells)
        return with_chances(labels, self._partial, special.expit(logits))

    def problem(self) -> Problem:
        return self._problem.with_labels(self._filled(np.arange(len(self._vectors))))

    def cross_fitted(self, filled: Problem, solution: Solution) -> Solution:
        """An image's label helps to fill in its neighbours', so each fold gets a run without it."""

        def learn(rows: np.ndarray) -> tuple[Problem, Solution]:
            inner = self._problem.take(rows).with_labels(self._filled(rows))
            return inner, solver(inner)(solution.ridge)

        estimates = across_folds(filled, learn, "scoring filled-in tags", self._partial)

        def out_of_fold(rows: np.ndarray) -> np.ndarray:
            found = solution.out_of_fold(rows).copy()
            found[:, self._partial] = estimates[rows]
            return found

        return dataclasses.replace(solution, out_of_fold=out_of_fold)
