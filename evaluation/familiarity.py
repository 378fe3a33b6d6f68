"""Tells how unlike the training photos a photo is, from a summary that has no row for any of them.

The summary is a Gaussian over their features: a few principal axes, and one variance for the rest
(probabilistic PCA). A photo's Mahalanobis distance is ranked among those of the training photos,
each of which is measured against a Gaussian that was fitted without its fold.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from polytag.support.arrays import Arrays, as_folds, evenly
from polytag.support.vectors import Scaling, principal_axes

FEWEST_GROUPS = 10
PREFIX = "familiarity/"  # Begins the names of its arrays.
_MOST_PHOTOS, _MOST_AXES, _QUANTILES = 4000, 128, 201
_PHOTOS_PER_AXIS = 8  # With an axis for each photo, the axes would give the photos away.


@dataclass(frozen=True)
class Familiarity:
    centre: np.ndarray
    scale: np.ndarray
    axes: np.ndarray  # [width, axes], orthonormal.
    variances: np.ndarray  # Along each axis, and last along any other direction.
    quantiles: np.ndarray  # Of the training photos' distances.

    def distances(self, features: np.ndarray) -> np.ndarray:
        scaled = Scaling(self.centre, self.scale).standardised(features)
        along = np.square(scaled @ self.axes)
        rest = np.square(scaled).sum(1) - along.sum(1)
        return along @ (1 / self.variances[:-1]) + rest / self.variances[-1]

    def unfamiliar(self, features: np.ndarray) -> np.ndarray:
        """Returns the share of the training photos that lie closer to the rest than each does."""
        shares = np.linspace(0, 1, len(self.quantiles))
        return np.interp(self.distances(features), self.quantiles, shares).astype(np.float32)

    def arrays(self) -> Arrays:
        return {
            PREFIX + name: np.ascontiguousarray(value, np.float32)
            for name, value in vars(self).items()
        }

    @classmethod
    def among(cls, arrays: Mapping[str, np.ndarray]) -> "Familiarity | None":
        """Finds what `arrays` has returned, whatever comes before its names."""
        own = {name.partition(PREFIX)[2]: arrays[name] for name in arrays if PREFIX in name}
        return cls(**own) if own else None


def _gaussian(features: np.ndarray) -> Familiarity:
    (count, width), scaling = features.shape, Scaling.of(features)
    kept = min(_MOST_AXES, count // _PHOTOS_PER_AXIS, width // 2)
    start = np.random.RandomState(0).randn(width, kept).astype(np.float32)
    axes = principal_axes(scaled := scaling.standardised(features), start, rounds=3)
    variances, turn = np.linalg.eigh((along := scaled @ axes).T @ along / count)
    rest = max(float(np.square(scaled).sum() / count - variances.sum()) / (width - kept), 1e-4)
    return Familiarity(*scaling, axes @ turn, np.append(variances, 0) + rest, np.zeros(0))


def fit_familiarity(features: np.ndarray, groups: np.ndarray) -> Familiarity | None:
    """Takes the training photos' pooled features. Returns None if they show too few scenes."""
    rows = evenly(np.arange(len(features)), _MOST_PHOTOS)
    features, folds = features[rows], as_folds(groups[rows])
    if len(np.unique(groups[rows])) < FEWEST_GROUPS or not np.ptp(folds):
        return None
    distances = [
        _gaussian(features[folds != fold]).distances(features[folds == fold])
        for fold in np.unique(folds)
    ]
    quantiles = np.quantile(np.concatenate(distances), np.linspace(0, 1, _QUANTILES))
    return Familiarity(**vars(_gaussian(features)) | {"quantiles": quantiles})
