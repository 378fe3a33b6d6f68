"""Chooses the photos to ask about for one tag, when the model's guesses are already marked.

A right guess costs no click and still teaches. So a photo is drawn with a weight that grows with
its chance of having the tag, and falls with the chance that its guess must be flipped. Taking only
the least certain photos gives a worse model for the same clicks.
"""

import numpy as np

from polytag.support.vectors import NEAR_COPY

GRID, _RANDOM, _RANDOM_IN_A_SEARCH, _CANDIDATES = 48, 4, 8, 1000
_POWER, _COST_OF_LOOKING, _NOISE = 0.8, 0.04, 0.8  # The cost is in clicks.


def _varied(weights: np.ndarray, vectors: np.ndarray, seen: np.ndarray, count: int) -> list[int]:
    """Takes the heaviest in turn, and lowers those that resemble it.

    Near-copies of those that are taken or `seen` come only when there is nothing else.
    """
    is_new, is_left = (vectors @ seen.T).max(1, initial=0) < NEAR_COPY, np.ones(len(vectors), bool)
    chosen = list[int]()
    for _ in range(min(count, len(vectors))):
        offered = is_left & is_new if (is_left & is_new).any() else is_left
        chosen.append(at := int(np.where(offered, weights, -1).argmax()))
        cosines = (vectors @ vectors[at]).clip(0, NEAR_COPY)
        weights, is_left[at] = weights * (1 - cosines**4), False
        is_new &= cosines < NEAR_COPY
    return chosen


def best_fitting(
    relevance: np.ndarray,
    vectors: np.ndarray,
    unknown: np.ndarray,
    seen: np.ndarray,
    random: np.random.RandomState,
) -> np.ndarray:
    """Returns those of the rows `unknown` that fit a search best, in that order.

    The last are taken at random. From the best alone, a model would learn that all have the tag.
    """
    ranked = unknown[np.argsort(-relevance[unknown], kind="stable")]
    weights = 0.8 ** np.arange(len(first := ranked[:_CANDIDATES]))
    best = _varied(weights, vectors[first], vectors[seen], GRID - _RANDOM_IN_A_SEARCH)
    others = random.permutation(np.setdiff1d(np.arange(len(ranked)), best))[:_RANDOM_IN_A_SEARCH]
    return ranked[np.sort(np.append(others, best).astype(int))]


def next_grid(
    chances: np.ndarray,
    vectors: np.ndarray,
    unknown: np.ndarray,
    seen: np.ndarray,
    random: np.random.RandomState,
    best: int = 0,
) -> np.ndarray:
    """Returns some of the rows `unknown`, the likeliest first. `seen` are rows that have labels.

    The `best` likeliest are among them. So are a few at random, which keep the estimate of the
    tag's quality true for the photos that the model would never ask about.
    """
    own = np.maximum(chances[unknown].astype(float), 1e-30)
    weights = own**_POWER / (np.minimum(own, 1 - own) + _COST_OF_LOOKING)
    weights /= random.exponential(size=len(own)) ** _NOISE
    firsts = np.append(np.argsort(-own)[:best], random.permutation(len(own))[:_RANDOM])
    weights[firsts] = 1e6 * weights.max(initial=0)
    heaviest = np.argsort(-weights)[:_CANDIDATES]
    if not len(candidates := unknown[heaviest]):
        return candidates
    chosen = candidates[_varied(weights[heaviest], vectors[candidates], vectors[seen], GRID)]
    return chosen[np.argsort(-chances[chosen], kind="stable")]
