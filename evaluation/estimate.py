"""What to expect of a model on new photos, from out-of-sample scores of its training photos.

mAP falls as a test set grows: a rare tag's few photos then have more others to outrank. So the
estimate is for test sets of a stated size, which is that of a usual held-out set.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy import special

from polytag.evaluation.table import ClassScores, ScoreTable

TEST_SET_SIZE, _MOST_SETS = 500, 20
# Leaving a photo out takes much from a tag that has few, and a tag without any is not measured.
FEWEST_GROUPS, _FEWEST_POSITIVES, _SHARE_OF_TAGS = 30, 3, 2 / 3
_FEWEST_TYPICALLY = 5  # As a harmonic mean. At 3, estimates were up to 0.16 too low.
MOST_ERROR = 0.1  # Half of mAP's 95 % interval. With more, there is no estimate.
CHOSEN = "the labelling page chose which photos to label, so those are no fair sample"


class Estimate(NamedTuple):
    mAP: float
    lowest: float  # A test set's mAP lies between this and the next 95 times in 100.
    highest: float
    sets: int
    images: int  # In each set.
    chance: float  # The mAP of scores that tell nothing, on the same sets.

    def __str__(self) -> str:
        spread = f"{self.lowest:.3f} to {self.highest:.3f}"
        return f"mAP {self.mAP:.3f} ({spread}) on a test set of {self.images} photos"


def too_few_labels(positives: np.ndarray, groups: np.ndarray) -> str:
    """Returns why there can be no estimate, or "". `positives` counts a group once."""
    if (count := len(np.unique(groups))) < FEWEST_GROUPS:
        return f"it takes {FEWEST_GROUPS} photos that share no scene and no group, not {count}"
    cases = "photos" if count == len(groups) else "scenes"
    if (enough := int((positives >= _FEWEST_POSITIVES).sum())) < _SHARE_OF_TAGS * len(positives):
        return f"only {enough} of {len(positives)} tags have {_FEWEST_POSITIVES} {cases} or more"
    chances = np.minimum(1, positives * TEST_SET_SIZE / count)  # That a test set has the tag.
    if (typical := chances.sum() / (chances / positives.clip(1)).sum()) < _FEWEST_TYPICALLY:
        return f"a typical tag has only {typical:.1f} {cases}, and it takes {_FEWEST_TYPICALLY}"
    return ""


def as_test_sets(groups: np.ndarray) -> list[np.ndarray]:
    """Returns positions in `groups`, whose values are as good as random.

    A group is dealt over the sets, since a set of few scenes would be an easy one.
    """
    count = max(1, round(len(groups) / TEST_SET_SIZE))
    order = np.argsort(groups, kind="stable")
    return [order[first::count] for first in range(min(count, _MOST_SETS))]


def _by_chance(column: ClassScores, share: float) -> float:
    """Returns the mean AP of random orders, which on few photos is well above the tag's share."""
    images = len(column.known)
    positives = min(images, 1 + (len(column.positive) - 1) / share)
    harmonic = special.digamma(images + 1) + np.euler_gamma
    return (positives - 1 + (images - positives) * harmonic / images) / max(images - 1, 1)


def estimate(
    sets: Iterable[tuple[np.ndarray, np.ndarray]],
    error: float,
    images: int,
    listed_shares: np.ndarray | None = None,
) -> Estimate:
    """From the scores and the labels of each test set.

    `error` is half the 95 % interval of mAP on all `images`. A smaller set adds its own.
    `listed_shares` are as in `ScoreTable`.
    """
    found, guessed, sizes = [], list[float](), []
    for scores, labels in sets:
        (table := ScoreTable(scores.shape[1])).add(scores, labels)
        table.listed_shares = listed_shares
        if columns := [column for column in table.by_class() if len(column.positive)]:
            each = [table.true_precision(c.class_index, *c.counts_at(c.positive)) for c in columns]
            found.append(float(np.mean(each)))
            chances = [_by_chance(c, table.listed_share(c.class_index)) for c in columns]
            guessed.append(float(np.mean(chances)))
        sizes.append(len(scores))
    found = found or [0.0]
    mean, margin = min(1.0, float(np.mean(found))), error * (1 + images / min(sizes)) ** 0.5
    lowest, highest = max(0.0, mean - margin), min(1.0, mean + margin)
    return Estimate(mean, lowest, highest, len(found), min(sizes), float(np.mean(guessed or [0])))
