"""A classifier for one tag, from few labels that are no fair sample, such as a model has asked for.

It is a Gaussian process with a logistic link and Laplace's approximation (Rasmussen and Williams,
"Gaussian Processes for Machine Learning", chapter 3). Its prior mean follows the tag's name. Unlike
a regression, it needs no example of the many images that are plainly negative. It takes only NumPy.
"""

from typing import NamedTuple

import numpy as np
from scipy import special
from scipy.sparse import csgraph

from polytag.support.arrays import evenly
from polytag.support.vectors import NEAR_COPY, Scaling, principal_axes, rbf_kernel, unit_length

WIDTH, PROJECTION_SAMPLE = 768, 4096
MOST_LABELS = 1200  # For one tag. Solving takes their cube in time.
# The prior variances of the logit: through the kernel, of its slope on the name, and of its offset.
_KERNEL_VARIANCE, _SLOPE_VARIANCE, _OFFSET_VARIANCE = 150.0, 1.5, 12.0
_NAME_SLOPE, _NAME_MIDPOINT = 1.25, 4.0  # Without labels, this many deviations make an even chance.
_BLOCK, _MOST_STEPS, _LEAST_GAIN = 4096, 40, 0.01
_FEWEST_SCENES = 30  # Fewer families of near-copies are kinds of things, and stay in.


class Projection(NamedTuple):
    """Turns the end of each feature into a unit vector of at most `WIDTH` values."""

    scaling: Scaling
    axes: np.ndarray

    @classmethod
    def of(cls, features: np.ndarray, scaling: Scaling) -> "Projection":
        sample = scaling.unit_vectors(evenly(features, PROJECTION_SAMPLE))
        if sample.shape[1] <= WIDTH:
            return cls(scaling, np.eye(sample.shape[1], dtype=np.float32))
        start = np.random.RandomState(0).randn(sample.shape[1], min(WIDTH, len(sample)))
        return cls(scaling, principal_axes(sample, start.astype(np.float32), 2))

    def __call__(self, features: np.ndarray) -> np.ndarray:
        own = features[:, -len(self.axes) :]
        blocks = (own[at : at + _BLOCK] for at in range(0, len(own), _BLOCK))
        parts = [unit_length(self.scaling.standardised(each) @ self.axes) for each in blocks]
        return np.concatenate(parts, dtype=np.float32)


def name_contrasts(names: np.ndarray, summaries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns a kernel and a bias that give, in deviations, how well each name fits an image.

    `names` has a column for each, and `summaries` are a sample of the images' unit vectors. Some
    images fit every name, so part of an image's mean over the other names is taken off.
    """
    own = names / ((summaries @ names).std(0) + 1e-6)
    contrasts = own - (own.sum(1, keepdims=True) - own) / (names.shape[1] + 2)
    contrasts /= (summaries @ contrasts).std(0) + 1e-6
    return contrasts, -(summaries @ contrasts).mean(0)


def _prior_logits(by_name: np.ndarray) -> np.ndarray:
    return _NAME_SLOPE * (by_name - _NAME_MIDPOINT)


def _curvature(covariance: np.ndarray, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the roots of the loss's second derivatives, and the system of Newton's step.

    NumPy solves it. SciPy's threads and NumPy's would take the cores from each other at every step.
    """
    roots = np.sqrt(np.maximum(special.expit(logits) * special.expit(-logits), 1e-6))
    system = roots[:, None] * covariance * roots
    system[np.diag_indices(len(roots))] += 1
    return roots, system


def _posterior_mode(covariance: np.ndarray, prior: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns the coefficients, by Newton's method with steps that are halved until they help."""

    def loss(coefficients: np.ndarray) -> float:
        logits = prior + (moves := covariance @ coefficients)
        return float((np.logaddexp(0, logits) - labels * logits).sum() + coefficients @ moves / 2)

    lowest = loss(coefficients := np.zeros(len(labels)))
    for _ in range(_MOST_STEPS if len(labels) else 0):
        logits = prior + (moves := covariance @ coefficients)
        roots, system = _curvature(covariance, logits)
        slopes = roots**2 * moves + labels - special.expit(logits)
        newton = slopes - roots * np.linalg.solve(system, roots * (covariance @ slopes))
        steps = (coefficients + (newton - coefficients) / 2**halvings for halvings in range(20))
        coefficients = next((step for step in steps if loss(step) < lowest), coefficients)
        before, lowest = lowest, loss(coefficients)
        if before - lowest < _LEAST_GAIN:
            break
    return coefficients


def _some_of_each(labels: np.ndarray, most: int) -> np.ndarray:
    """Returns at most so many positions, of which the rarer kind of label may take half."""
    rarer, others = sorted((np.flatnonzero(labels >= 0.5), np.flatnonzero(labels < 0.5)), key=len)
    rarer = evenly(rarer, max(most // 2, most - len(others)))
    return np.sort(np.append(rarer, evenly(others, most - len(rarer))))


def _log_odds(labels: np.ndarray) -> float:
    return float(np.log(((labels >= 0.5).sum() + 1) / ((labels < 0.5).sum() + 1)))


class TagClassifier:
    """It learns from the `labels` of the rows `known`, and has the `logits` of all images.

    `by_name` is from `name_contrasts`, or zeros. Of more than `most` labels it takes some of each
    kind as its `support`, and allows for the shares that it has taken.
    """

    def __init__(
        self,
        vectors: np.ndarray,
        by_name: np.ndarray,
        known: np.ndarray,
        labels: np.ndarray,
        most: int = MOST_LABELS,
    ) -> None:
        self.vectors, self._by_name = vectors, by_name
        self.support = known[taken := _some_of_each(labels, most)]
        offset = _log_odds(labels[taken]) - _log_odds(labels)
        self._prior = _prior_logits(by_name[self.support]) + offset
        self.coefficients = _posterior_mode(self._covariance(), self._prior, labels[taken])
        self.logits = self.logits_of(vectors, by_name)

    def _covariance(self) -> np.ndarray:
        vectors, by_name = self.vectors[self.support], self._by_name[self.support].astype(float)
        of_the_line = _SLOPE_VARIANCE * np.outer(by_name, by_name) + _OFFSET_VARIANCE
        return _KERNEL_VARIANCE * rbf_kernel(vectors, vectors) + of_the_line

    def logits_of(self, vectors: np.ndarray, by_name: np.ndarray) -> np.ndarray:
        own, support = self.coefficients.astype(np.float32), self.vectors[self.support]
        slope = _SLOPE_VARIANCE * (own @ self._by_name[self.support])
        logits = _prior_logits(by_name) + slope * by_name + _OFFSET_VARIANCE * own.sum()
        for at in range(0, len(vectors), _BLOCK):
            similarities = rbf_kernel(vectors[at : at + _BLOCK], support)
            logits[at : at + _BLOCK] += _KERNEL_VARIANCE * (similarities @ own)
        return logits

    def held_out_logits(self) -> np.ndarray:
        """Returns `logits`, with those of `support` as they would be without their own labels.

        An image's near-copies are left out with it. It takes one Newton step, and no new solve.
        """
        logits, covariance = self.logits.copy(), self._covariance()
        if not len(self.support):
            return logits
        roots, system = _curvature(covariance, self._prior + covariance @ self.coefficients)
        inverse = np.linalg.inv(system)
        vectors = self.vectors[self.support]
        count, groups = csgraph.connected_components(vectors @ vectors.T >= NEAR_COPY)
        scaled = self.coefficients / roots
        pulls = scaled / inverse.diagonal()
        for group in np.flatnonzero(np.bincount(groups) > 1) if count >= _FEWEST_SCENES else ():
            own = np.flatnonzero(groups == group)
            pulls[own] = np.linalg.solve(inverse[np.ix_(own, own)], scaled[own])
        logits[self.support] -= (pulls - scaled) / roots
        return logits
