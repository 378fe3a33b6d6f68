"""Mixes a trained head's votes into the regression's estimate, by as much as they help each tag."""

from typing import NamedTuple

import numpy as np
from scipy import special

from polytag.models.heads.attention import KEPT, MIX, prefix_of
from polytag.models.heads.examples import Labels, Votes
from polytag.models.heads.kernel import Regressed, choosing_rows
from polytag.support.arrays import FOLDS, as_folds, ratio

_OWN_STRENGTH = 50  # With this many positives and negatives, a tag's weight is half its own.
LEAST_GAIN = 0.01  # The share of the squared error that a head must remove.


class Trial(NamedTuple):
    """Each has a row for each validation image, and a column for each tag that the head knows."""

    estimates: np.ndarray  # Out of fold, as the votes are.
    chances: np.ndarray  # The head's.
    labels: np.ndarray
    shares: np.ndarray | float = 1.0  # Of the true tags, those that the labels list.

    def take(self, rows: np.ndarray) -> "Trial":
        return Trial(self.estimates[rows], self.chances[rows], self.labels[rows], self.shares)


def chances_of(logits: np.ndarray, shares: np.ndarray | float = 1.0) -> np.ndarray:
    """A head that has learned from listed tags finds only their share of the true ones."""
    return special.expit(logits) / shares


def mix_weights(trial: Trial) -> tuple[np.ndarray, float]:
    """Returns each tag's weight, and the share of the error that the common weight removes.

    The weights are those of least squares: for all tags, each of which counts alike, and from there
    for each. They are all 0 if the head adds next to nothing.
    """
    known, estimates = trial.labels >= 0, trial.estimates.clip(0, 1)
    errors, steps = (
        (each - estimates) * known for each in (trial.labels / trial.shares, trial.chances)
    )
    products, squares, totals = (
        (a * b).sum(0) for a, b in ((errors, steps), (steps, steps), (errors, errors))
    )
    positives = (trial.labels >= 0.5).sum(0)
    counts = np.minimum(positives, known.sum(0) - positives)
    importance = (counts > 0) / (totals + 1)
    product, square, total = (importance @ each for each in (products, squares, totals))
    common = float(np.clip(ratio(product, square), 0, 1))
    gain = float(ratio(common * (2 * product - common * square), total))
    own = ratio(products, squares).clip(0, 1)
    weights = common + (own - common) * counts / (counts + _OWN_STRENGTH)
    return weights.astype(np.float32) * (gain >= LEAST_GAIN), gain


def mixing_folds(labels: Labels) -> np.ndarray:
    """These cut across the members' folds, since only one of those may have votes."""
    return as_folds(labels.groups // np.uint64(FOLDS))


def mixed_in(before: Regressed, votes: Votes, labels: Labels, rows: np.ndarray) -> Regressed | None:
    """Chooses the weights on `rows`, which have votes. Returns None if the votes add nothing.

    An image's estimate uses the weights that the other folds choose.
    """
    own, folds = np.flatnonzero(votes.classes >= 0), mixing_folds(labels)
    if not (len(own) and len(rows)):
        return None
    classes, rows = votes.classes[own], choosing_rows(rows, labels.class_num)
    shares = before.shares[classes]

    def chances(at: np.ndarray) -> np.ndarray:
        return chances_of(votes.logits[np.ix_(at, own)], shares)

    trial = Trial(
        before.estimate(rows)[:, classes], chances(rows), labels.dense(rows)[:, classes], shares
    )
    weights, gain = mix_weights(trial)
    if not weights.any():
        return None
    by_fold = np.stack([mix_weights(trial.take(folds[rows] != fold))[0] for fold in range(FOLDS)])

    def estimate(at: np.ndarray) -> np.ndarray:
        found = np.array(before.estimate(at))
        found[:, classes] += by_fold[folds[at]] * np.nan_to_num(chances(at) - found[:, classes])
        return found

    mix, kept = (
        np.zeros((len(votes.classes), labels.class_num), "f"),
        np.ones(labels.class_num, "f"),
    )
    mix[own, classes], kept[classes] = weights / shares, 1 - weights
    added = {prefix_of(votes.name) + name: value for name, value in ((MIX, mix), (KEPT, kept))}
    facts = before.facts | {
        f"{votes.name}_weight": float(weights.mean()),
        f"{votes.name}_gain": gain,
    }
    return before._replace(
        weights=before.weights | votes.weights | added, estimate=estimate, facts=facts
    )
