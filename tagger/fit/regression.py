"""Kernel ridge regression from features to labels, with an out-of-sample estimate for each image.

An estimate is made without the labels of the image's unit: itself, its copies and its group.
An unknown label counts as the class's mean, and so says nothing either way.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import linalg

from polytag.evaluation.thresholds import FOLDS
from polytag.models.heads.exemplars import SHARPNESS
from polytag.support.console import progress
from polytag.tagger.fit.labels import Labelled
from polytag.tagger.train.recipes import MAX_EXEMPLAR_CELLS, MAX_EXEMPLARS

LANDMARKS = 4096
RIDGES, _FIRST_RIDGE = (0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0), 2
_BLOCK = 4096  # Images at a time.
_LEAST_GAIN = 2e-4  # In the share of the labels' variance that is explained.
_COMMON_CHANCE = 0.1
_NOISE = 1e-6
_JITTER = 1e-3  # Keeps the landmarks' system solvable where some of them are copies.


def _rbf_kernel(points: np.ndarray, others: np.ndarray) -> np.ndarray:
    found = (SHARPNESS * points) @ others.T
    found -= SHARPNESS
    return np.exp(found, out=found)


@dataclass(frozen=True)
class Problem:
    """Features, which may lie on the disk, and their labels."""

    features: np.ndarray
    labelled: Labelled

    @functools.cached_property
    def prior(self) -> np.ndarray:
        return self.labelled.means()

    @functools.cached_property
    def scaling(self) -> tuple[np.ndarray, np.ndarray]:
        """The centre and the scale that standardise a feature."""
        sample = self.features[:: max(1, len(self.features) // MAX_EXEMPLARS)]
        return sample.mean(0), 1 / (sample.std(0) + 1e-3)

    def points(self, rows: Any) -> np.ndarray:
        scaled = (self.features[rows] - self.scaling[0]) * self.scaling[1]
        return scaled / np.maximum(np.linalg.norm(scaled, axis=1, keepdims=True), 1e-6)

    def targets(self, rows: Any) -> np.ndarray:
        labels = self.labelled.dense(rows)
        return np.where(labels < 0, 0, labels - self.prior)


@dataclass(frozen=True)
class Solution:
    ridge: float
    points: np.ndarray
    coefficients: np.ndarray
    # For rows of the problem: the out-of-sample estimate, less the prior.
    left_out: Callable[[np.ndarray], np.ndarray]


def _exact(problem: Problem) -> Callable[[float], Solution]:
    """Leaving a unit out needs no new solve: its errors are inverse[unit, unit]^-1 coefficients."""
    points, targets = problem.points(slice(None)), problem.targets(slice(None))
    order = np.argsort(problem.labelled.units, kind="stable")
    units = np.split(order, np.flatnonzero(np.diff(problem.labelled.units[order])) + 1)

    def solve(ridge: float) -> Solution:
        system = _rbf_kernel(points, points).T  # LAPACK works in place on this layout.
        system[np.diag_indices(len(system))] += ridge
        factor = linalg.cholesky(system, lower=True, overwrite_a=True, check_finite=False)
        coefficients = linalg.cho_solve((factor, True), targets, check_finite=False)
        inverse = linalg.lapack.spotri(factor, lower=True, overwrite_c=True)[0]
        errors = coefficients / inverse.diagonal()[:, None]
        for unit in (unit for unit in units if len(unit) > 1):
            block = inverse[np.ix_(unit, unit)].astype(np.float64)
            errors[unit] = linalg.cho_solve(linalg.cho_factor(block, True), coefficients[unit])
        return Solution(ridge, points, coefficients, (targets - errors).__getitem__)

    return solve


def _landmarks(labelled: Labelled, count: int) -> np.ndarray:
    """A draw that favours images with rare tags, which are known by few others."""
    positive = (labelled.listed > 0).astype(np.float32)
    rarity = positive @ (1 / np.maximum(np.ravel(positive.sum(0)), 1))
    chances = rarity + _COMMON_CHANCE * rarity.mean() + 1e-12
    lots = np.random.RandomState(0).exponential(size=len(chances)) / chances
    return np.sort(np.argsort(lots)[:count])


def _with_landmarks(problem: Problem, count: int) -> Callable[[float], Solution]:
    """Nyström's method: every image's labels count, but only `count` images are compared with.

    The normal equations are summed per fold, and a fold is estimated from the others' sums.
    """
    images, folds = len(problem.features), problem.labelled.units % np.uint64(FOLDS)
    chosen = _landmarks(problem.labelled, count)
    points = problem.points(chosen)
    grams = np.zeros((FOLDS, count, count))
    moments = np.zeros((FOLDS, count, problem.labelled.class_num), np.float32)
    step = max(1, min(_BLOCK, MAX_EXEMPLAR_CELLS // problem.labelled.class_num))
    with progress(total=images, desc="fitting") as bar:
        for fold in range(FOLDS):
            members = np.flatnonzero(folds == fold)
            for rows in (members[at : at + step] for at in range(0, len(members), step)):
                alike = _rbf_kernel(problem.points(rows), points)
                grams[fold] += alike.T @ alike
                moments[fold] += alike.T @ problem.targets(rows)
                bar.update(len(rows))
    penalty = _rbf_kernel(points, points) + _JITTER * np.eye(count)
    gram, moment = grams.sum(0), moments.sum(0, np.float64)

    def solve(ridge: float) -> Solution:
        def coefficients(gram: np.ndarray, moment: np.ndarray, used: np.ndarray) -> np.ndarray:
            system = (gram + ridge * penalty)[np.ix_(used, used)]
            # Summing in float32 leaves noise in the system, which must not make it singular.
            system[np.diag_indices(len(system))] += _NOISE * gram.diagonal().mean()
            factor = linalg.cho_factor(system.T, overwrite_a=True, check_finite=False)
            found = np.zeros(moment.shape, np.float32)
            found[used] = linalg.cho_solve(factor, moment[used], check_finite=False)
            return found

        # Labels chose the landmarks, so a fold does without its own.
        without = [
            coefficients(gram - grams[fold], moment - moments[fold], folds[chosen] != fold)
            for fold in range(FOLDS)
        ]

        def left_out(rows: np.ndarray) -> np.ndarray:
            found = np.empty((len(rows), moment.shape[1]), np.float32)
            for fold, at in itertools.product(range(FOLDS), range(0, len(rows), _BLOCK)):
                own = at + np.flatnonzero(folds[rows[at : at + _BLOCK]] == fold)
                found[own] = _rbf_kernel(problem.points(rows[own]), points) @ without[fold]
            return found

        return Solution(ridge, points, coefficients(gram, moment, chosen >= 0), left_out)

    return solve


def point_count(images: int, classes: int) -> int:
    """All images, where the exact solution fits in memory; else the number of landmarks."""
    if images <= MAX_EXEMPLARS and images * classes <= MAX_EXEMPLAR_CELLS:
        return images
    return min(images - 1, LANDMARKS, MAX_EXEMPLAR_CELLS // classes)


def multiply_adds(images: int, width: int, classes: int) -> float:
    """Roughly, for `regress` and the estimates of all images, if it tries three ridges."""
    if (count := point_count(images, classes)) == images:
        return 3 * images**2 * (images / 2 + width + classes)
    return images * count * (count / 2 + 2 * width + 2 * classes) + 36 * count**2 * (
        count / 6 + classes
    )


def regress(problem: Problem, judged: np.ndarray) -> Solution:
    """With the ridge that best explains the labels of the rows `judged`, each class alike."""
    images = len(problem.features)
    count = point_count(images, problem.labelled.class_num)
    solve = _exact(problem) if count == images else _with_landmarks(problem, count)
    targets, known = problem.targets(judged), problem.labelled.dense(judged) >= 0
    variances = np.square(targets).sum(0)
    varied = (variances > 0) & ((targets > 0).sum(0) > 1)

    def error(solution: Solution) -> float:
        """At the best common scale, since unknown labels shrink all estimates."""
        estimates = (solution.left_out(judged) * known)[:, varied]
        shared = float(((estimates * targets[:, varied]).sum(0) / variances[varied]).sum())
        spread = float((np.square(estimates).sum(0) / variances[varied]).sum())
        return 1 - max(shared, 0) ** 2 / max(spread * varied.sum(), 1e-12)

    best = solve(RIDGES[_FIRST_RIDGE])
    lowest = error(best)
    for others in (RIDGES[_FIRST_RIDGE + 1 :], RIDGES[_FIRST_RIDGE - 1 :: -1]):
        for ridge in progress(others, desc="choosing the ridge", unit="solve"):
            if (found := error(tried := solve(ridge))) > lowest - _LEAST_GAIN:
                break
            best, lowest = tried, found
        if best.ridge != RIDGES[_FIRST_RIDGE]:
            break
    return best
