"""Fits the kernel head. Its ridge, the names' weight and its calibration are all chosen on
out-of-sample estimates, so no image is set aside for them.
"""

from dataclasses import dataclass

import numpy as np
import tensorflow as tf
from scipy import optimize, special

from polytag.models.heads import kernel
from polytag.models.heads.exemplars import soft_log_odds
from polytag.support.arrays import Arrays
from polytag.tagger.fit.class_names import NameVectors
from polytag.tagger.fit.regression import Problem, Solution, regress

_MOST_JUDGED_CELLS, _MOST_CALIBRATED_CELLS = 20_000_000, 2_000_000
# A name speaks for an image that lies this many deviations above the class's mean similarity.
_NAME_MIDPOINT, _NAME_STEEPNESS = 3.5, 2.0
# Before any label: the deviation of SigLIP's logits, and the names' weight. Each has a strength,
# in images and in images that a name speaks for.
_USUAL_DEVIATION, _DEVIATION_STRENGTH = 3.0, 10
_USUAL_WEIGHT, _WEIGHT_STRENGTH, _SHARED_WEIGHT_STRENGTH = 0.5, 0.5, 5.0
_LEAST_WEIGHT = 0.002  # So that a tag without photos is always ranked by its name.


def evenly(rows: np.ndarray, most: int) -> np.ndarray:
    return rows[:: -(-len(rows) // max(1, most))]


def from_names(names: NameVectors) -> Arrays:
    """The weights of a head that has seen no image."""
    bias = np.full(names.kernel.shape[1], names.bias, np.float32)
    return {kernel.NAME_KERNEL: names.kernel, kernel.NAME_BIAS: bias}


def _name_logits(weights: Arrays, features: np.ndarray) -> np.ndarray:
    names = weights[kernel.NAME_KERNEL], weights[kernel.NAME_BIAS]
    return kernel.name_logits(features, *names).numpy()


def _standardised(names: NameVectors, features: np.ndarray) -> Arrays:
    """Some names resemble every picture, so each class gets its own centre and scale."""
    logits, count = _name_logits(from_names(names), features), len(features)
    spread = count * logits.var(0) + _DEVIATION_STRENGTH * _USUAL_DEVIATION**2
    scale = _NAME_STEEPNESS / np.sqrt(spread / (count + _DEVIATION_STRENGTH))
    bias = (names.bias - logits.mean(0)) * scale - _NAME_STEEPNESS * _NAME_MIDPOINT
    return {kernel.NAME_KERNEL: names.kernel * scale, kernel.NAME_BIAS: bias}


def name_weights(evidence: np.ndarray, errors: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Least squares on what the regression leaves: for all classes, and from there for each."""
    centred = (evidence - evidence.mean(0)) * known
    products, squares = (centred * errors).sum(0), np.square(centred).sum(0)
    shared = (products.sum() + _WEIGHT_STRENGTH * _USUAL_WEIGHT) / (
        squares.sum() + _WEIGHT_STRENGTH
    )
    own = (products + _SHARED_WEIGHT_STRENGTH * shared) / (squares + _SHARED_WEIGHT_STRENGTH)
    return np.clip(own, _LEAST_WEIGHT, 1)


def calibration(odds: np.ndarray, labels: np.ndarray, single_label: bool) -> np.ndarray:
    """The slope and offset of greatest likelihood. A weak pull to (1, 0) keeps them finite."""
    if single_label:
        odds, labels = (part[labels.max(1) > 0] for part in (odds, np.maximum(labels, 0)))
    else:
        odds, labels = odds[labels >= 0], labels[labels >= 0]
    odds = odds.astype(np.float64)

    def loss(line: np.ndarray) -> tuple[float, np.ndarray]:
        logits, pull = line[0] * odds + line[1], line - [1, 0]
        if single_label:
            totals = special.logsumexp(logits, 1, keepdims=True)
            mass = labels.sum(1, keepdims=True)
            totals, errors = mass * totals, mass * np.exp(logits - totals) - labels
        else:
            totals, errors = np.logaddexp(0, logits), special.expit(logits) - labels
        slopes = np.array([(errors * odds).sum(), errors.sum()])
        return totals.sum() - (labels * logits).sum() + pull @ pull, slopes + 2 * pull

    return optimize.minimize(loss, [1.0, 0.0], jac=True, bounds=[(0.25, 3), (-10, 10)]).x


@dataclass
class HeadFit:
    problem: Problem
    solution: Solution
    weights: Arrays

    def _odds(self, rows: np.ndarray) -> np.ndarray:
        estimate = self.solution.left_out(rows) + self.problem.prior
        if kernel.NAME_WEIGHT in self.weights:
            evidence = special.expit(_name_logits(self.weights, self.problem.features[rows]))
            estimate += self.weights[kernel.NAME_WEIGHT] * evidence
        return soft_log_odds(tf.constant(estimate, tf.float32)).numpy()

    def logits(self, rows: np.ndarray) -> np.ndarray:
        """Out of sample."""
        slope, offset = self.weights[kernel.CALIBRATION]
        return slope * self._odds(rows) + offset


def fit_head(
    problem: Problem, names: NameVectors | None, judged: np.ndarray, single_label: bool
) -> HeadFit:
    """`judged` are the rows whose labels the features themselves have not learned from."""
    classes = problem.labelled.class_num
    judged = evenly(judged, min(20_000, _MOST_JUDGED_CELLS // classes))
    solution = regress(problem, judged)
    weights = {
        kernel.CENTRE: problem.scaling[0],
        kernel.SCALE: problem.scaling[1],
        kernel.POINTS: solution.points,
        kernel.COEFFICIENTS: solution.coefficients,
        kernel.PRIOR: problem.prior,
    }
    if names:
        features, known = problem.features[judged], problem.labelled.dense(judged) >= 0
        weights |= _standardised(names, features)
        errors = problem.targets(judged) - solution.left_out(judged)
        evidence = special.expit(_name_logits(weights, features))
        weights[kernel.NAME_WEIGHT] = name_weights(evidence, errors, known)
    fit = HeadFit(problem, solution, {name: np.asarray(v, "f") for name, v in weights.items()})
    few = evenly(judged, _MOST_CALIBRATED_CELLS // classes)
    line = calibration(fit._odds(few), problem.labelled.dense(few), single_label)
    fit.weights[kernel.CALIBRATION] = line.astype(np.float32)
    return fit
