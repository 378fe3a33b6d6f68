"""Finds a fit's bursts and clips. A shot's score must owe nothing to the labels of its scene."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from polytag.data_processing.images.links import connected, equal_keys, joined
from polytag.data_processing.images.scenes import feature_links, label_key, scene_links
from polytag.data_processing.records.perceptual_hashes import perceptual_hashes
from polytag.data_processing.records.split import Split
from polytag.evaluation.estimate import FEWEST_GROUPS
from polytag.support.console import log
from polytag.support.vectors import Scaling
from polytag.tagger.fit.features import Featurized


def _count(groups: np.ndarray) -> int:
    return len(np.unique(groups))


def scenes_of(
    splits: Sequence[Split], features: Sequence[np.ndarray], by_labels: bool = True
) -> np.ndarray:
    """Returns the first image of each image's scene. Positions run through all the splits."""
    keys = np.zeros(sum(map(len, splits)), int)
    if by_labels:
        keys[:] = [label_key(r.positives()) for split in splits for r in split.read_labels()]
    scaling, starts = Scaling.of(features[0]), np.cumsum([0, *map(len, features)])

    def vectors(rows: np.ndarray) -> np.ndarray:
        found, owners = (
            np.empty((len(rows), features[0].shape[1]), "f"),
            starts.searchsorted(rows, "right") - 1,
        )
        for owner, part in enumerate(features):
            found[owners == owner] = part[rows[owners == owner] - starts[owner]]
        return scaling.unit_vectors(found)

    by_pixels = scene_links(perceptual_hashes(*splits), keys)
    both = connected(len(keys), *joined([by_pixels, feature_links(vectors, keys)]))
    # So few families that only the features see are kinds of things, rather than scenes.
    return both if _count(both) >= FEWEST_GROUPS else connected(len(keys), *by_pixels)


def grouped_by_scene(found: Featurized) -> Featurized:
    """Joins the groups that show one scene, unless too few would be left to choose settings on."""
    plan, data, examples = found
    rows, stated = np.arange(len(data.images)), data.labels.groups
    links = equal_keys(stated, rows), (rows, scenes_of([data.images], [examples.features]))
    groups = stated[connected(len(rows), *joined(links))]
    log.info("%d photos show %d different scenes", len(rows), scenes := _count(groups))
    if scenes < min(FEWEST_GROUPS, _count(stated) / 2):
        return Featurized(plan, data._replace(shares_scenes=True), examples)
    labels = dataclasses.replace(data.labels, groups=groups)
    return Featurized(
        plan, data._replace(labels=labels), dataclasses.replace(examples, labels=labels)
    )


def of_new_scenes(found: Featurized, name: str, features: np.ndarray) -> np.ndarray:
    """Returns the rows of a held-out split, with these `features`, that show no training scene."""
    training, split = found.data.images, found.data.held_out[name]
    scenes = scenes_of([training, split], [found.examples.features, features])
    is_new = scenes[len(training) :] >= len(training)
    if not is_new.all():
        log.info(
            "%d of the %d images of %s show a scene of the training set, and are left out",
            *((~is_new).sum(), len(split), name),
        )
    return np.flatnonzero(is_new)
