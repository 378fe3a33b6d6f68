"""Kernel ridge regression from features to labels, with an out-of-fold estimate for each image.

An estimate is made without the labels of the image's group, which includes its copies. An unknown
label counts as the class's mean, and so says nothing either way.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from scipy import linalg

from polytag.models.heads.examples import Labels
from polytag.support.arrays import FOLDS
from polytag.support.console import progress
from polytag.support.vectors import Scaling, rbf_kernel

# The exact solution takes memory for images squared, and the model for images times classes.
MAX_EXACT_IMAGES, MAX_EXACT_CELLS = 16_000, 50_000_000
LANDMARKS = 4096
RIDGES, _FIRST_RIDGE = (0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0), 2
_BLOCK, _CLASSES = 4096, 1024  # Images and classes at a time.
_LEAST_GAIN = 2e-4  # In the share of the labels' variance that is explained.
_COMMON_CHANCE = 0.1
NOISE = 1e-6
_JITTER = 1e-3  # Keeps the landmarks' system solvable where some of them are copies.


def noisy_solver(system: np.ndarray, noise: float) -> Callable[[np.ndarray], np.ndarray]:
    """Factors a system that would be positive semi-definite if it had not been summed in float32.

    Its diagonal is raised by `noise` times its mean, and by more if copies have added up their
    errors. Only its lower triangle is read.
    """
    if not len(system):
        return lambda values: values
    diagonal = system.diagonal().copy()
    while True:
        raised = system.astype(np.float64)
        np.fill_diagonal(raised, diagonal + noise * max(diagonal.sum(), 1e-30) / len(system))
        try:
            factor = linalg.cho_factor(raised.T, overwrite_a=True, check_finite=False)
        except linalg.LinAlgError:
            if noise > 1:
                raise
            noise = max(10 * noise, NOISE)
        else:
            return functools.partial(linalg.cho_solve, factor, check_finite=False)


def solve_noisy(system: np.ndarray, values: np.ndarray, noise: float) -> np.ndarray:
    return noisy_solver(system, noise)(values)


def solve_exactly(
    similarities: np.ndarray, targets: np.ndarray, ridge: float
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the coefficients, and the system's Cholesky factor, in place of `similarities`."""
    system = similarities.T  # LAPACK works in place on this layout.
    system[np.diag_indices(len(system))] += ridge
    factor = linalg.cholesky(system, lower=True, overwrite_a=True, check_finite=False)
    return linalg.cho_solve((factor, True), targets, check_finite=False), factor


def _targets(labels: np.ndarray, prior: np.ndarray) -> np.ndarray:
    return np.where(labels < 0, 0, labels - prior)


class Basis(NamedTuple):
    """All that the normal equations need beside the images."""

    scaling: Scaling
    prior: np.ndarray
    landmarks: np.ndarray  # Their unit vectors.


class NormalSums:
    """The normal equations of each fold. They are sums over images, so parts of a set add up."""

    def __init__(self, basis: Basis) -> None:
        self._basis, count = basis, len(basis.landmarks)
        self.grams = np.zeros((FOLDS, count, count))
        self.moments = np.zeros((FOLDS, len(basis.prior), count), np.float32)

    def add(self, features: np.ndarray, labels: Labels, advance: Callable[[int], Any]) -> None:
        """`advance` is told the size of each block that is done."""
        (scaling, prior, landmarks), folds = self._basis, labels.folds
        for fold in range(FOLDS):
            members = np.flatnonzero(folds == fold)
            for rows in (members[at : at + _BLOCK] for at in range(0, len(members), _BLOCK)):
                similarities = rbf_kernel(scaling.unit_vectors(features[rows]), landmarks)
                self.grams[fold] += similarities.T @ similarities
                usual, kinds, changes = labels.mapped(rows, lambda v, at: _targets(v, prior[at]))
                of_kind = np.equal.outer(np.arange(len(usual)), kinds).astype(np.float32)
                moments = changes.T.tocsr() @ similarities
                moments += usual.T @ (of_kind @ similarities)
                self.moments[fold] += moments
                advance(len(rows))


Summing = Callable[[Labels, Basis], NormalSums]  # It knows the features of the labels' images.


@dataclass(frozen=True)
class Problem:
    """Holds features, which may lie on the disk, and their labels."""

    features: np.ndarray
    labels: Labels
    emphasis: np.ndarray | float = 1.0  # Multiplies the standardised features.
    summing: Summing | None = None

    def take(self, rows: np.ndarray) -> "Problem":
        return Problem(self.features[rows], self.labels.take(rows), self.emphasis)

    def with_labels(self, labels: Labels) -> "Problem":
        return Problem(self.features, labels, self.emphasis, self.summing)

    @functools.cached_property
    def prior(self) -> np.ndarray:
        return self.labels.means()

    @functools.cached_property
    def scaling(self) -> Scaling:
        centre, scale = Scaling.of(self.features)
        return Scaling(centre, scale * self.emphasis)

    def vectors(self, rows: Any) -> np.ndarray:
        return self.scaling.unit_vectors(self.features[rows])

    def targets(self, rows: Any) -> np.ndarray:
        return _targets(self.labels.dense(rows), self.prior)

    def sums(self, landmarks: np.ndarray) -> NormalSums:
        basis = Basis(self.scaling, self.prior, landmarks)
        if self.summing:
            return self.summing(self.labels, basis)
        with progress(total=len(self.labels), desc="fitting") as bar:
            (sums := NormalSums(basis)).add(self.features, self.labels, bar.update)
        return sums


@dataclass(frozen=True)
class Solution:
    ridge: float
    support_vectors: np.ndarray
    coefficients: np.ndarray
    # For rows of the problem: the out-of-fold estimate, less the prior.
    out_of_fold: Callable[[np.ndarray], np.ndarray]


def _exact(problem: Problem) -> Callable[[float], Solution]:
    """A group's out-of-fold errors are inverse[group, group]^-1 coefficients, with no new solve."""
    vectors, targets = problem.vectors(slice(None)), problem.targets(slice(None))
    order = np.argsort(problem.labels.groups, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(problem.labels.groups[order])) + 1)
    similarities = rbf_kernel(vectors, vectors)

    def solve(ridge: float) -> Solution:
        coefficients, factor = solve_exactly(similarities.copy(), targets, ridge)
        inverse = linalg.lapack.spotri(factor, lower=True, overwrite_c=True)[0]
        errors = coefficients / inverse.diagonal()[:, None]
        for group in (group for group in groups if len(group) > 1):
            errors[group] = solve_noisy(inverse[np.ix_(group, group)], coefficients[group], 0)
        return Solution(ridge, vectors, coefficients, (targets - errors).__getitem__)

    return solve


def _landmarks(labels: Labels, count: int) -> np.ndarray:
    """Draws rows, and favours images with rare tags, which are known by few others."""
    positive = (labels.listed > 0).astype(np.float32)
    rarity = positive @ (1 / np.maximum(np.ravel(positive.sum(0)), 1))
    chances = rarity + _COMMON_CHANCE * rarity.mean() + 1e-12
    lots = np.random.RandomState(0).exponential(size=len(chances)) / chances
    return np.sort(np.argsort(lots)[:count])


def _with_landmarks(problem: Problem, count: int) -> Callable[[float], Solution]:
    """Nyström's method: every image's labels count, but only `count` images are compared with.

    The normal equations are summed per fold, and a fold is estimated from the others' sums.
    """
    folds, classes = problem.labels.folds, problem.labels.class_num
    chosen = _landmarks(problem.labels, count)
    sums = problem.sums(vectors := problem.vectors(chosen))
    penalty = rbf_kernel(vectors, vectors) + _JITTER * np.eye(count, dtype=np.float32)

    def solve(ridge: float) -> Solution:
        def coefficients(left_out: int) -> np.ndarray:
            """Labels chose the landmarks, so a fold does without its own."""
            used, others = folds[chosen] != left_out, [f for f in range(FOLDS) if f != left_out]
            system = sum((sums.grams[fold] for fold in others), ridge * penalty)
            solved = noisy_solver(system[np.ix_(used, used)], NOISE)
            found = np.zeros((count, classes), np.float32)
            for part in (slice(at, at + _CLASSES) for at in range(0, classes, _CLASSES)):
                found[used, part] = solved(sums.moments[others, part].sum(0, float)[:, used].T)
            return found

        # Scoring every image is the largest product of a fit, which a GPU can take over.
        without = [tf.constant(coefficients(fold)) for fold in range(FOLDS)]

        def out_of_fold(rows: np.ndarray) -> np.ndarray:
            found = np.empty((len(rows), classes), np.float32)
            for fold, at in itertools.product(range(FOLDS), range(0, len(rows), _BLOCK)):
                own = at + np.flatnonzero(folds[rows[at : at + _BLOCK]] == fold)
                if len(own):
                    similarities = rbf_kernel(problem.vectors(rows[own]), vectors)
                    found[own] = tf.matmul(similarities, without[fold]).numpy()
            return found

        return Solution(ridge, vectors, coefficients(-1), out_of_fold)

    return solve


def support_vector_count(images: int, classes: int) -> int:
    """All images are support vectors if the exact solution fits in memory, and else landmarks."""
    if images <= MAX_EXACT_IMAGES and images * classes <= MAX_EXACT_CELLS:
        return images
    return min(images - 1, LANDMARKS, MAX_EXACT_CELLS // classes)


def multiply_adds(images: int, width: int, classes: int) -> float:
    """Estimates the work of `regress` with three ridges, and of scoring all images."""
    if (count := support_vector_count(images, classes)) == images:
        return images**2 * (width + 3 * (images / 2 + classes))
    return images * count * (count / 2 + 2 * width + classes) + 36 * count**2 * (
        count / 6 + classes
    )


def solver(problem: Problem) -> Callable[[float], Solution]:
    """Returns a function of the ridge."""
    count = support_vector_count(images := len(problem.features), problem.labels.class_num)
    return _exact(problem) if count == images else _with_landmarks(problem, count)


def across_folds(
    problem: Problem,
    learn: Callable[[np.ndarray], tuple[Problem, Solution]],
    what: str,
    classes: np.ndarray | slice = slice(None),
) -> np.ndarray:
    """Returns `Solution.out_of_fold` of all rows, where `learn` makes a whole run on some rows."""
    prior, folds = problem.prior[classes], problem.labels.folds
    estimates = np.zeros((len(folds), len(prior)), np.float32)
    for fold in progress(np.unique(folds), desc=what, unit="fold"):
        own, rest = np.flatnonzero(folds == fold), np.flatnonzero(folds != fold)
        if len(rest) > 1:
            inner, found = learn(rest)
            for rows in np.array_split(own, -(-len(own) // _BLOCK)):
                vectors = inner.scaling.unit_vectors(problem.features[rows])
                similarities = rbf_kernel(vectors, found.support_vectors)
                estimates[rows] = similarities @ found.coefficients[:, classes]
            estimates[own] += inner.prior[classes] - prior
    return estimates


def validation_error(problem: Problem, validation_rows: np.ndarray) -> Callable[[Solution], float]:
    """Returns the share of the labels' variance that a solution leaves. Each class counts alike."""
    targets, known = problem.targets(validation_rows), problem.labels.dense(validation_rows) >= 0
    variances = np.square(targets).sum(0)
    varied = (variances > 0) & ((targets > 0).sum(0) > 1)

    def error(solution: Solution) -> float:
        """Measures at the best common scale, since unknown labels shrink all estimates."""
        estimates = (solution.out_of_fold(validation_rows) * known)[:, varied]
        shared = float(((estimates * targets[:, varied]).sum(0) / variances[varied]).sum())
        spread = float((np.square(estimates).sum(0) / variances[varied]).sum())
        return 1 - max(shared, 0) ** 2 / max(spread * varied.sum(), 1e-12)

    return error


def regress(problem: Problem, validation_rows: np.ndarray) -> Solution:
    """Solves with the ridge that best explains the validation rows."""
    solve, error = solver(problem), validation_error(problem, validation_rows)
    best = solve(RIDGES[_FIRST_RIDGE])
    lowest = error(best)
    for others in (RIDGES[_FIRST_RIDGE + 1 :], RIDGES[_FIRST_RIDGE - 1 :: -1]):
        for ridge in progress(others, desc="choosing the ridge", unit="solve"):
            if (found := error(tried := solve(ridge))) > lowest - _LEAST_GAIN:
                break
            best, lowest = tried, found
        tried = best  # A solution can take a gigabyte.
        if best.ridge != RIDGES[_FIRST_RIDGE]:
            break
    return best
