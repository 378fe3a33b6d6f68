"""Links the pictures of one scene: copies, the shots of a burst, and the frames of a clip.

In a narrow domain, such as shop photos, unrelated pictures are as close to each other as a burst's
are. But they fade into the rest, where a scene stands apart. So a family of close pictures counts
only if it hardly grows when further pairs are let in.
"""

from collections.abc import Iterable

import numpy as np

from polytag.data_processing.images.links import Links, connected, copy_pairs, joined
from polytag.data_processing.images.near_duplicates import Pairs
from polytag.data_processing.images.shifted_views import FARTHEST, shifted_pairs
from polytag.support.arrays import ratio
from polytag.support.neighbours import Rows, nearest

_STEP = 1.5
_LEVELS = [FARTHEST / _STEP**step for step in range(9)]
_SMALL = 20  # Linking so few pictures by mistake does little harm.
# A larger family must form at this level or a later one, and hardly grow over two levels.
_FIRST_FOR_LARGE, _MOST_GROWTH = 3, 1.1
_BURST_SECONDS = 5.0
# A feature's neighbours count if they are this much nearer than an ordinary look-alike.
_NEAR_SHARE, _NEIGHBOURS, _ORDINARY = 0.3, 8, 40


def label_key(positives: Iterable[int]) -> int:
    """Returns a number that pictures with the same tags share."""
    return hash(tuple(sorted(positives)))


def _labels_follow(family: np.ndarray, links: Links, keys: np.ndarray) -> np.ndarray:
    """Says of each family whether linked pictures have the same tags, as a clip's frames do.

    Forms or parts under a fixed camera look alike too, but their tags agree only by chance.
    """
    count, (left, right) = len(family), links
    kinds = np.unique(keys, return_inverse=True)[1]
    cells, sizes = np.unique(family * np.int64(count) + kinds, return_counts=True)
    pairs = np.bincount(family, minlength=count).astype(float) ** 2
    chance = ratio(np.bincount(cells // count, sizes.astype(float) ** 2, count), pairs)
    agreeing = np.bincount(family[left], keys[left] == keys[right], count)
    return 1 - ratio(agreeing, np.bincount(family[left], minlength=count)) <= (1 - chance) / 2


def _standing_apart(pairs: Pairs, keys: np.ndarray) -> Links:
    """Returns the pairs within such families. Their distances are on the scale of `_LEVELS`."""
    count, (left, right, distance) = len(keys), pairs
    kept, above = np.zeros(len(left), bool), list[tuple[np.ndarray, np.ndarray]]()
    for number, level in enumerate(_LEVELS):
        within = distance <= level
        family = connected(count, left[within], right[within])
        sizes = np.bincount(family, minlength=count)[family]
        follows = _labels_follow(family, (left[within], right[within]), keys)[family]
        if above:
            widest, follows_there = above[0]
            is_apart = widest <= _MOST_GROWTH * sizes
            counts = (sizes <= _SMALL) & (is_apart | (follows & (above[-1][0] <= 2 * sizes)))
            if number >= _FIRST_FOR_LARGE:
                counts |= is_apart & follows_there & (2 * sizes <= count)
            kept |= within & counts[left]
        above = [*above[-1:], (sizes, follows)]
    return left[kept], right[kept]


def _in_time(taken: np.ndarray) -> Pairs:
    known = np.flatnonzero(taken)
    order = known[np.argsort(taken[known], kind="stable")]
    return Pairs(order[:-1], order[1:], np.diff(taken[order]) * _LEVELS[1] / _BURST_SECONDS)


def scene_links(hashes: np.ndarray, keys: np.ndarray) -> Links:
    """Goes by perceptual hashes, with their times of capture. `keys` are from `label_key`."""
    kinds = shifted_pairs(hashes), _in_time(hashes["taken"])
    return joined([copy_pairs(hashes), *(_standing_apart(pairs, keys) for pairs in kinds)])


def feature_links(rows: Rows, keys: np.ndarray) -> Links:
    """Goes by a backbone's features, which also know a scene from another angle."""
    found = []
    for own, others, distances in nearest(rows, len(keys), _ORDINARY):
        shares = distances[:, :_NEIGHBOURS] / (distances[:, -1:] + 1e-6)
        at = np.nonzero((apart := shares * _LEVELS[1] / _NEAR_SHARE) <= FARTHEST)
        found.append(Pairs(own[at[0]], others[at], apart[at]))
    return _standing_apart(Pairs.joined(found), keys)
