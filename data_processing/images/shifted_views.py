"""Finds pictures that show one view, but moved, cropped or mirrored, as the shots of a burst do.

Those have about the same colours, which makes them candidates. A candidate's thumbnail is then
correlated with many windows of the other's. The sums are of whole numbers, so that every machine
of a job array finds the same pairs.
"""

import functools

import numpy as np

from polytag.data_processing.images.near_duplicates import DETAIL_SIDE, Pairs
from polytag.support.console import progress
from polytag.support.neighbours import nearest

FARTHEST = 0.3  # As 1 - correlation. Most unrelated photos are further apart.
# The ranks of the candidates by colour. The far ones join the parts of a long clip.
_RANKS = np.array([0, 1, 2, 3, 5, 9, 19, 39, 79, 159])
_SIDE, _AT_A_TIME = 10, 128
# The sizes of the windows, as shares of a side, each with its number of places along that side.
_WINDOWS = {0.92: 3, 0.86: 4, 0.8: 7, 0.72: 6, 0.64: 7, 0.56: 7}
_WHOLE, _CENTRE = (1.0, 0.0), (0.8, 0.1)
_WEIGHT_SCALE, _VALUE_STEP = 1024, 512
_FLAT = (0.5 * _SIDE * _WEIGHT_SCALE / _VALUE_STEP) ** 2  # Half a grey level is no contrast.


def _blur(centres: np.ndarray, count: int, width: float) -> np.ndarray:
    weights = np.exp(-0.5 * np.square((np.arange(count) - centres[:, None]) / width))
    return weights / weights.sum(1, keepdims=True)


def _window(*axes: tuple[float, float]) -> np.ndarray:
    """Returns the weights that cut it out, and take off the slopes that all pictures have."""
    step, smooth = DETAIL_SIDE / _SIDE, _blur(np.arange(_SIDE), _SIDE, 1.5)
    down, across = (
        _blur(
            start * DETAIL_SIDE + size * step * (np.arange(_SIDE) + 0.5) - 0.5,
            DETAIL_SIDE,
            0.4 * step * size,
        )
        for size, start in axes
    )
    return np.kron(down, across) - np.kron(smooth @ down, smooth @ across)


@functools.cache
def _weights() -> np.ndarray:
    """Returns those of all windows side by side: first the whole picture's, then its centre's."""
    windows = [(_WHOLE, _WHOLE), (_CENTRE, _CENTRE)]
    for size, count in _WINDOWS.items():
        places = [_WHOLE, *((size, start) for start in np.linspace(0, 1 - size, count))]
        windows += [(down, across) for down in places for across in places][1:]
    weights = np.concatenate([_window(*axes) for axes in windows]).T
    return np.ascontiguousarray((_WEIGHT_SCALE * weights).round(), np.float32)


def _views(details: np.ndarray, count: int | None = None) -> np.ndarray:
    """Returns the first `count` windows of each thumbnail: [thumbnails, windows, values]."""
    centred = details.astype(np.float32) - details.mean(1, keepdims=True).round().astype(np.float32)
    values = centred @ _weights()[:, : count and count * _SIDE**2]
    values *= 1 / _VALUE_STEP
    return np.rint(values, out=values).reshape(len(details), -1, _SIDE**2)


def _lengths(views: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ijk,ijk->ij", views, views) + _FLAT)


def _distances(details: np.ndarray, own: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Returns how far each of the `others` is from the best window of its row's `own` picture."""
    windows, plain = _views(details[own]), _views(details[others.ravel()], 2)
    mirrored = plain.reshape(-1, 2, _SIDE, _SIDE)[..., ::-1].reshape(plain.shape)
    sought = np.concatenate([plain, mirrored], 1).reshape(len(own), -1, _SIDE**2)
    best = (sought @ windows.transpose(0, 2, 1) / _lengths(windows)[:, None]).max(2)
    return 1 - (best / _lengths(sought)).reshape(*others.shape, -1).max(2)


def shifted_pairs(hashes: np.ndarray) -> Pairs:
    """Returns pairs of positions that are at most `FARTHEST` apart."""
    colours, found = hashes["colours"], []
    candidates = nearest(lambda rows: colours[rows].astype(np.float32), len(hashes), _RANKS[-1] + 1)
    with progress(desc="finding bursts") as bar:
        for positions, neighbours, _ in candidates:
            ranked = neighbours[:, _RANKS[: np.searchsorted(_RANKS, neighbours.shape[1])]]
            for start in range(0, len(positions), _AT_A_TIME):
                own, others = (each[start : start + _AT_A_TIME] for each in (positions, ranked))
                apart = _distances(hashes["detail"], own, others)
                rows, columns = np.nonzero(apart <= FARTHEST)
                found.append(Pairs(own[rows], others[rows, columns], apart[rows, columns]))
            bar.update(len(positions))
    return Pairs.joined(found)
