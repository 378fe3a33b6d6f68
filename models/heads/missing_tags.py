"""Learns from labels that list only a share of the true tags.

As in Elkan and Noto, "Learning classifiers from only positive and unlabeled data" (2008), that
share is the same for all images and tags, so it shows among the surest scores. An unlisted tag then
counts as its chance of having been left out, and the regression is solved again.
"""

import dataclasses

import numpy as np
import scipy.sparse
import tensorflow as tf
from scipy import optimize, special

from polytag.models.heads.examples import Labels, ListedShare
from polytag.models.heads.exemplars import soft_log_odds
from polytag.models.heads.kernel_ridge import Problem, Solution, across_folds, solver
from polytag.support.arrays import FOLDS

MOST_CELLS = 20_000_000  # The images times the tags that a second solve holds in memory.
_ROUNDS = 2
# The work in all, as a multiple of `regress`'s three solves. A fold's solve takes about 0.6 of one.
COST = 1 + (_ROUNDS + 0.6 * FOLDS * (_ROUNDS + 1)) / 3
_SUREST_RECALL, _LEAST_SHARE, _FEWEST_SUREST = 0.25, 0.1, 30
_MOST_DECLINE, _LEAST_LIFT = 0.04, 1.5
_COMPANY_PULL, _MOST_COMPANY, _MOST_FITTED_CELLS = 1000, 2000, 1_000_000


def listed_share(scores: np.ndarray, labels: np.ndarray) -> ListedShare:
    """Takes out-of-fold scores. It counts among the best, as far as a quarter of the true tags."""
    ranked = labels[labels >= 0][np.argsort(-scores[labels >= 0], kind="stable")] >= 0.5
    if not ranked.any():
        return ListedShare(1.0, 0.0, False)
    share = 1.0
    for _ in range(4):
        count = max(_FEWEST_SUREST, int(_SUREST_RECALL * ranked.sum() / share))
        share = max(_LEAST_SHARE, float(ranked[:count].mean()))
    error, following = (share * (1 - share) / count) ** 0.5, ranked[count : count * 3 // 2]
    decline = share - following.sum() / max(len(following), 1)
    is_level = decline <= _MOST_DECLINE * share + 3 * error and share > _LEAST_LIFT * ranked.mean()
    return ListedShare(share, error, bool(is_level and share > _LEAST_SHARE))


def _from_company(errors: np.ndarray) -> np.ndarray:
    """Predicts each tag's error from the image's other errors. A listed tag rules out a rival."""
    if errors.shape[1] > _MOST_COMPANY:
        return np.zeros_like(errors)
    spread = np.sqrt(np.square(errors).mean(0) + 1e-3)
    scaled = errors / spread
    inverse = np.linalg.inv(scaled.T @ scaled + _COMPANY_PULL * np.eye(len(spread), dtype="f"))
    return (scaled - scaled @ inverse / inverse.diagonal()) * spread


def _chances(estimate: np.ndarray, cells: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Takes out-of-fold estimates of the listed labels. Returns each tag's chance to apply."""
    errors = np.where(cells < 0, 0, cells - estimate.clip(0, 1))
    both = np.stack([estimate + _from_company(errors), estimate], -1) / shares[:, None]
    odds = soft_log_odds(tf.constant(both, tf.float32)).numpy()
    fitted = np.flatnonzero(cells >= 0)
    fitted = fitted[:: 1 + len(fitted) // _MOST_FITTED_CELLS]
    inputs = np.column_stack([odds.reshape(-1, 2)[fitted], np.ones(len(fitted))])
    listed, share, usual = cells.ravel()[fitted], shares[fitted % len(shares)], [0.5, 0.5, 0]

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        losses, slopes = listing_loss(inputs @ weights, listed, share)
        pull = weights - usual
        return losses.sum() + pull @ pull, slopes @ inputs + 2 * pull

    weights = optimize.minimize(loss, usual, jac=True).x.astype(np.float32)
    return special.expit(odds @ weights[:2] + weights[2])


def listing_loss(
    logits: np.ndarray, listed: np.ndarray, share: np.ndarray | float
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the cross entropy, and its slope, if a tag that applies is listed at this rate."""
    with np.errstate(divide="ignore"):
        unlisted = np.logaddexp(0, logits + np.log1p(-share))
    losses = np.logaddexp(0, logits) - listed * (logits + np.log(share)) - (1 - listed) * unlisted
    return losses, special.expit(logits) - listed + (1 - listed) * np.expm1(-unlisted)


def filled_in(labels: Labels, chances: np.ndarray, shares: np.ndarray) -> Labels:
    """Gives each unlisted tag its chance to apply, now that it is known not to be listed.

    A label that was stated, such as a correction, stays as it is.
    """
    cells, stated = labels.dense(), labels.listed.copy()
    stated.data[:] = 1
    left_out = (1 - shares) * chances / np.maximum(1 - shares * chances, 1e-9)
    cells = np.where((cells == 0) & (stated.toarray() == 0), left_out, cells).astype(np.float32)
    return Labels(scipy.sparse.csr_matrix(cells), np.zeros(len(cells), "f"), labels.groups)


def _relearned(
    problem: Problem, first: Solution, shares: np.ndarray, evidence: np.ndarray
) -> tuple[Problem, Solution]:
    rows, current, solution = np.arange(len(problem.labels)), problem, first
    ridge = first.ridge * float(shares.min()) ** 3  # Filled-in labels are less noisy.
    for number in range(_ROUNDS):
        estimate = (solution.out_of_fold(rows) + current.prior) * (shares if number else 1)
        chances = _chances(estimate + evidence, problem.labels.dense(), shares)
        labels = filled_in(problem.labels, chances, shares)
        solution = solver(current := problem.with_labels(labels))(ridge)
    return current, solution


def relearn(
    problem: Problem, first: Solution, shares: np.ndarray, evidence: np.ndarray
) -> tuple[Problem, Solution]:
    """Returns the problem with its labels filled in, and the solution for those.

    `evidence` is added to the estimates of the listed labels, and owes nothing to any label. An
    image's label helps to fill in its neighbours', so each fold is estimated from a whole run
    without it.
    """
    final, solution = _relearned(problem, first, shares, evidence)

    def learn(rows: np.ndarray) -> tuple[Problem, Solution]:
        inner = problem.take(rows)
        return _relearned(inner, solver(inner)(first.ridge), shares, evidence[rows])

    estimates = across_folds(final, learn, "allowing for missing tags")
    return final, dataclasses.replace(solution, out_of_fold=estimates.__getitem__)


def rescaled(problem: Problem, first: Solution, shares: np.ndarray) -> tuple[Problem, Solution]:
    """Returns what `relearn` does, for labels too many to fill in: the first solution, scaled."""
    listed = problem.labels.listed.copy()
    listed.data = np.where(listed.data > 0, listed.data / shares[listed.indices], listed.data)
    scaled = problem.with_labels(dataclasses.replace(problem.labels, listed=listed))
    coefficients = first.coefficients / shares
    return scaled, dataclasses.replace(
        first, coefficients=coefficients, out_of_fold=lambda rows: first.out_of_fold(rows) / shares
    )
