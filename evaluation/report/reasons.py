"""What the report shows beside an enlarged picture: where its tags are, and similar photos."""

import base64
import itertools
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from polytag.data_processing.records.split import Split
from polytag.evaluation.report.photos import Place
from polytag.evaluation.report.scored import ScoredSplit
from polytag.support.vectors import Scaling

MOST_MAPPED = 200  # The photos whose tags get maps.
_SIMILAR, _MOST_TAGS, _AT_A_TIME = 4, 8, 512


class Explainer(Protocol):
    """Each method may leave out images that would take long, and says which it has done."""

    def features(self, split: Split) -> tuple[np.ndarray, np.ndarray]:
        """Returns positions, and their features."""

    def heatmaps(self, split: Split) -> Iterator[tuple[int, np.ndarray]]:
        """Yields a position, and its [classes, rows, columns]. The first matter most."""


def strengths(heatmap: np.ndarray) -> np.ndarray:
    """Returns bytes from 0, at and below the map's median, to 255 at its peak."""
    above = (heatmap - np.median(heatmap)).clip(0)
    return np.round(255 * np.sqrt(above / max(float(above.max()), 1e-30))).astype(np.uint8)


def most_similar(features: np.ndarray, others: np.ndarray, count: int) -> np.ndarray:
    """Returns rows of `others` for each of `features`, by the cosine of standardised values."""
    units = (scaling := Scaling.of(others)).unit_vectors(others)
    parts = np.array_split(scaling.standardised(features), -(-len(features) // _AT_A_TIME))
    return np.concatenate([np.argsort(-(part @ units.T))[:, :count] for part in parts])


def _by_split(places: Sequence[Place]) -> dict[str, np.ndarray]:
    names = dict.fromkeys(name for name, _ in places)
    return {name: np.array([at for own, at in places if own == name]) for name in names}


def similar_photos(
    explainer: Explainer,
    splits: Mapping[str, ScoredSplit],
    shown: Container[Place],
    places: Sequence[Place],
    training: str,
) -> dict[Place, list[Place]]:
    """Compares the `shown` ones among the `places` with those in the split named `training`."""
    known: dict[str, tuple[np.ndarray, np.ndarray]] = {}
    for name, positions in _by_split(places).items():
        done, features = explainer.features(splits[name].split.subset(positions))
        known[name] = positions[done], features
    if training not in known:
        return {}
    (candidates, others), found = known[training], {}
    hashes = splits[training].split.fingerprints()
    for name, (positions, features) in known.items():
        if not (
            wanted := [row for row, at in enumerate(positions.tolist()) if (name, at) in shown]
        ):
            continue
        positions, own = positions[wanted], splits[name].split.fingerprints()
        nearest = most_similar(features[wanted], others, _SIMILAR + 1)
        for at, rows in zip(positions.tolist(), candidates[nearest].tolist(), strict=True):
            found[name, at] = [(training, row) for row in rows if hashes[row] != own[at]][:_SIMILAR]
    return found


def tag_maps(
    explainer: Explainer,
    splits: Mapping[str, ScoredSplit],
    places: Sequence[Place],
    doubted: Mapping[Place, int],
) -> dict[Place, list[Any]]:
    """Returns a photo's columns, and then tags with their maps in base64.

    It maps the tag that a photo is `doubted` for, its best-scored ones and its labels.
    """
    found = {}
    for name, positions in _by_split(places[:MOST_MAPPED]).items():
        scored = splits[name]
        for done, maps in explainer.heatmaps(scored.split.subset(positions)):
            place = name, int(positions[done])
            tags = [doubted[place]] if place in doubted else []
            tags += [*scored.best[place[1]]["tag"], *scored.positives[place[1]].indices]
            pairs = (
                (int(tag), base64.b64encode(strengths(maps[tag]).tobytes()).decode())
                for tag in list(dict.fromkeys(tags))[:_MOST_TAGS]
            )
            found[place] = [maps.shape[2], *itertools.chain(*pairs)]
    return found
