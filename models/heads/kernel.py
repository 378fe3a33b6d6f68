"""Kernel ridge regression on frozen features, with class names as further evidence.

Its ridge, the names' weight and its calibration are chosen on out-of-fold estimates, so no image is
set aside for them. docs/methods.md has the formulas, which are part of the model folder's format.
"""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from scipy import optimize, special

from polytag.models.backbones.base import Features
from polytag.models.context import Context
from polytag.models.heads import distilled, missing_tags, partial_labels
from polytag.models.heads.base import HEAD, FittedHead
from polytag.models.heads.examples import Examples, HeadFit, ListedShare, NameVectors
from polytag.models.heads.exemplars import regression, soft_log_odds
from polytag.models.heads.gaussian_process import name_contrasts
from polytag.models.heads.kernel_ridge import Problem, Solution, regress, solver
from polytag.support.arrays import Arrays, evenly
from polytag.support.vectors import unit_length

PREFIX = f"{HEAD}regression/"
CENTRE, SCALE, SUPPORT_VECTORS, COEFFICIENTS, PRIOR, CALIBRATION = (
    PREFIX + name for name in ("centre", "scale", "points", "coefficients", "prior", "calibration")
)
NAME_KERNEL, NAME_BIAS, NAME_WEIGHT = (f"{HEAD}names/{n}" for n in ("kernel", "bias", "weight"))
_MOST_VALIDATED_CELLS, _MOST_CALIBRATED_CELLS = 20_000_000, 2_000_000
# A name speaks for an image that lies this many deviations above the class's mean similarity.
_NAME_MIDPOINT, _NAME_STEEPNESS = 3.5, 2.0
# Before any label: the deviation of SigLIP's logits, and the names' weight. Each has a strength,
# in images and in images that a name speaks for.
_USUAL_DEVIATION, _DEVIATION_STRENGTH = 3.0, 10
_USUAL_WEIGHT, _WEIGHT_STRENGTH, _SHARED_WEIGHT_STRENGTH = 0.5, 0.5, 5.0
_NAME_SAMPLE = 20_000
_LEAST_WEIGHT = 0.002  # So that a tag without photos is always ranked by its name.


def name_logits(pooled: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
    """The feature begins with the summary that texts are compared with."""
    return tf.matmul(tf.math.l2_normalize(pooled[:, : kernel.shape[0]], 1), kernel) + bias


def from_names(names: NameVectors) -> Arrays:
    """Returns the weights of a head that has seen no image."""
    bias = np.full(names.kernel.shape[1], names.bias, np.float32)
    return {NAME_KERNEL: names.kernel, NAME_BIAS: bias}


def _name_logits(weights: Arrays, features: np.ndarray) -> np.ndarray:
    names = weights[NAME_KERNEL], weights[NAME_BIAS]
    return name_logits(features, *names).numpy()


def _standardised(names: NameVectors, features: np.ndarray) -> Arrays:
    """Some names resemble every picture, so each class gets its own centre and scale."""
    logits, count = _name_logits(from_names(names), features), len(features)
    spread = count * logits.var(0) + _DEVIATION_STRENGTH * _USUAL_DEVIATION**2
    scale = _NAME_STEEPNESS / np.sqrt(spread / (count + _DEVIATION_STRENGTH))
    bias = (names.bias - logits.mean(0)) * scale - _NAME_STEEPNESS * _NAME_MIDPOINT
    return {NAME_KERNEL: names.kernel * scale, NAME_BIAS: bias}


def _for_partial_labels(
    names: NameVectors, features: np.ndarray, partial: np.ndarray
) -> tuple[Arrays, np.ndarray]:
    """Returns `_standardised` with the `partial` classes' contrasts, and those of each image."""
    weights = _standardised(names, sample := evenly(features, _NAME_SAMPLE))
    kernel, bias = name_contrasts(names.kernel, unit_length(sample[:, : len(names.kernel)]))
    weights[NAME_KERNEL][:, partial] = kernel[:, partial]
    weights[NAME_BIAS][partial] = bias[partial] - _NAME_MIDPOINT
    return weights, name_logits(features, kernel[:, partial], bias[partial]).numpy()


def name_weights(evidence: np.ndarray, errors: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Fits the names to the regression's errors: for all classes, and from there for each."""
    centred = (evidence - evidence.mean(0)) * known
    products, squares = (centred * errors).sum(0), np.square(centred).sum(0)
    shared = (products.sum() + _WEIGHT_STRENGTH * _USUAL_WEIGHT) / (
        squares.sum() + _WEIGHT_STRENGTH
    )
    own = (products + _SHARED_WEIGHT_STRENGTH * shared) / (squares + _SHARED_WEIGHT_STRENGTH)
    return np.clip(own, _LEAST_WEIGHT, 1)


def calibration(
    odds: np.ndarray, labels: np.ndarray, single_label: bool, shares: np.ndarray | float = 1.0
) -> np.ndarray:
    """Returns the most likely slope and offset. A weak pull to (1, 0) keeps them finite.

    The labels list these `shares` of each class's true tags.
    """
    if single_label:
        odds, labels = (part[labels.max(1) > 0] for part in (odds, np.maximum(labels, 0)))
    else:
        shares = np.broadcast_to(shares, labels.shape)[labels >= 0]
        odds, labels = odds[labels >= 0], labels[labels >= 0]
    odds = odds.astype(np.float64)

    def loss(line: np.ndarray) -> tuple[float, np.ndarray]:
        logits, pull = line[0] * odds + line[1], line - [1, 0]
        if single_label:
            totals = special.logsumexp(logits, 1, keepdims=True)
            errors = labels.sum(1, keepdims=True) * np.exp(logits - totals) - labels
            losses = labels * (totals - logits)
        else:
            losses, errors = missing_tags.listing_loss(logits, labels, shares)
        slopes = np.array([(errors * odds).sum(), errors.sum()])
        return losses.sum() + pull @ pull, slopes + 2 * pull

    return optimize.minimize(loss, [1.0, 0.0], jac=True, bounds=[(0.25, 3), (-10, 10)]).x


def regression_weights(problem: Problem, solution: Solution) -> Arrays:
    weights = dict(zip((CENTRE, SCALE), problem.scaling, strict=True)) | {PRIOR: problem.prior}
    return weights | {
        SUPPORT_VECTORS: solution.support_vectors,
        COEFFICIENTS: solution.coefficients,
    }


class _Solved:
    """A regression, with the names' weights as the validation `rows` choose them.

    `names` are the other weights for the names, unless they are to be `_standardised`.
    """

    def __init__(
        self,
        examples: Examples,
        problem: Problem,
        solution: Solution,
        rows: np.ndarray,
        names: Arrays | None = None,
        shares: np.ndarray | float = 1.0,
    ) -> None:
        self._examples, self._prior, self.solution = examples, problem.prior, solution
        weights = regression_weights(problem, solution)
        if examples.names:
            features = examples.features[rows]
            weights |= names or _standardised(examples.names, features)
            cells = examples.labels.dense(rows)
            errors = np.where(cells < 0, 0, cells / shares - self._prior) - solution.out_of_fold(
                rows
            )
            evidence = special.expit(_name_logits(weights, features))
            weights[NAME_WEIGHT] = name_weights(evidence, errors, cells >= 0)
        self.weights = {name: np.asarray(value, np.float32) for name, value in weights.items()}

    def by_name(self, rows: np.ndarray) -> np.ndarray:
        if not self._examples.names:
            return np.zeros((len(rows), len(self._prior)), np.float32)
        logits = _name_logits(self.weights, self._examples.features[rows])
        return self.weights[NAME_WEIGHT] * special.expit(logits)

    def estimate(self, rows: np.ndarray) -> np.ndarray:
        """Returns that of the labels, out of fold."""
        return self.solution.out_of_fold(rows) + self._prior + self.by_name(rows)


class Regressed(NamedTuple):
    """A head before its calibration."""

    weights: Arrays
    estimate: Callable[[np.ndarray], np.ndarray]  # Of the labels of these rows, out of fold.
    facts: dict[str, float]
    listed: ListedShare | None
    shares: np.ndarray  # Of each class's true tags, those that the labels list.
    filled_in: np.ndarray | None = None  # As in `HeadFit`.


def choosing_rows(validation_rows: np.ndarray, classes: int) -> np.ndarray:
    return evenly(validation_rows, min(20_000, _MOST_VALIDATED_CELLS // classes))


def calibrated(found: Regressed, examples: Examples) -> HeadFit:
    def odds(rows: np.ndarray) -> np.ndarray:
        return soft_log_odds(tf.constant(found.estimate(rows), tf.float32)).numpy()

    labels = examples.labels
    rows = choosing_rows(examples.validation_rows, labels.class_num)
    few = evenly(rows, _MOST_CALIBRATED_CELLS // labels.class_num)
    line = calibration(odds(few), labels.dense(few), examples.single_label, found.shares)
    slope, offset = line = line.astype(np.float32)
    return HeadFit(
        found.weights | {CALIBRATION: line},
        lambda at: slope * odds(at) + offset,
        found.facts,
        bool(examples.names),
        found.listed,
        filled_in=found.filled_in,
    )


@dataclass(frozen=True)
class Kernel(FittedHead):
    support_vectors: int = 0
    units: int = (
        0  # Of the network that takes their place in an export. With neither, names decide.
    )
    name_width: int = 0  # Of the names' vectors; 0 without any.

    @classmethod
    def sizes_in(cls, weights: Arrays) -> Mapping[str, Any]:
        return {
            "support_vectors": len(weights.get(SUPPORT_VECTORS, ())),
            "units": distilled.hidden_units(weights, PREFIX),
            "name_width": len(weights.get(NAME_KERNEL, ())),
        }

    @property
    def held_images(self) -> int:
        return self.support_vectors

    def settings_for(self, examples: Examples) -> dict[str, float]:
        """Chooses what `problem` needs. These go into fit.json."""
        return {}

    def problem(self, examples: Examples, settings: Mapping[str, float]) -> Problem:
        return Problem(examples.features, examples.labels, summing=examples.summing)

    def _with_missing_tags(
        self, examples: Examples, problem: Problem, solved: _Solved, may_lack: np.ndarray
    ) -> tuple[Problem, Solution, ListedShare, np.ndarray]:
        labels, shares = problem.labels, np.ones(len(may_lack), np.float32)
        rows = choosing_rows(examples.validation_rows, labels.class_num)
        own = solved.estimate(rows)[:, may_lack], labels.dense(rows)[:, may_lack]
        shares[may_lack] = (listed := missing_tags.listed_share(*own)).value
        if len(labels) * labels.class_num > missing_tags.MOST_CELLS:
            return *missing_tags.rescaled(problem, solved.solution, shares), listed, shares
        evidence = solved.by_name(np.arange(len(labels)))
        evidence -= evidence.mean(0)
        return *missing_tags.relearn(problem, solved.solution, shares, evidence), listed, shares

    def _regressed(self, examples: Examples) -> Regressed:
        labels, facts = examples.labels, self.settings_for(examples)
        problem = self.problem(examples, facts)
        rows = choosing_rows(examples.validation_rows, labels.class_num)
        partial = partial_labels.partial_classes(labels, bool(examples.names))
        names, filling = None, None
        if partial.any():
            by_name = np.zeros((len(labels), partial.sum()), np.float32)
            if examples.names:
                names, by_name = _for_partial_labels(examples.names, examples.features, partial)
            ridge = partial_labels.RIDGE if partial.mean() > 0.5 else regress(problem, rows).ridge
            problem = (filling := partial_labels.Filling(problem, partial, by_name)).problem()
            solution = solver(problem)(ridge)
            examples = dataclasses.replace(examples, labels=problem.labels)
        else:
            solution = regress(problem, rows)
        solved = _Solved(examples, problem, solution, rows, names)
        listed, shares = None, np.ones(labels.class_num, np.float32)
        may_lack = None if examples.missing_tags is None else examples.missing_tags & ~partial
        if may_lack is not None and may_lack.any():
            problem, solution, listed, shares = self._with_missing_tags(
                examples, problem, solved, may_lack
            )
            solved = _Solved(examples, problem, solution, rows, names, shares)
        if filling:
            solved.solution = filling.cross_fitted(problem, solution)
        facts |= {"points": len(solution.support_vectors), "ridge": solution.ridge}
        if examples.names:
            facts["name_weight"] = float(solved.weights[NAME_WEIGHT].mean())
        filled_in = partial if filling else None
        return Regressed(solved.weights, solved.estimate, facts, listed, shares, filled_in)

    def fit(self, examples: Examples) -> HeadFit:
        return calibrated(self._regressed(examples), examples)

    def _estimate(self, features: Features, context: Context) -> tf.Tensor:
        return self._with_names(self._regression(features.pooled, context), features, context)

    def _regression(self, inputs: tf.Tensor, context: Context) -> tf.Tensor:
        sizes = self.support_vectors, self.units
        return regression(inputs, context, PREFIX, sizes, self.class_num)

    def _by_name(self, features: Features, context: Context) -> tf.Tensor:
        kernel = context.variable(NAME_KERNEL, [self.name_width, self.class_num], trainable=False)
        bias = context.variable(NAME_BIAS, [self.class_num], trainable=False)
        return name_logits(features.pooled, kernel, bias)

    def _with_names(self, estimate: tf.Tensor, features: Features, context: Context) -> tf.Tensor:
        if not self.name_width:
            return estimate
        weight = context.variable(NAME_WEIGHT, [self.class_num], trainable=False)
        return estimate + weight * tf.sigmoid(self._by_name(features, context))

    def __call__(self, features: Features, context: Context) -> tf.Tensor:
        if self.name_width and not (self.support_vectors or self.units):
            return self._by_name(features, context)
        slope, offset = tf.unstack(context.variable(CALIBRATION, [2], trainable=False), 2)
        return slope * soft_log_odds(self._estimate(features, context)) + offset
