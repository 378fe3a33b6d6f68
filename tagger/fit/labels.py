"""A fit's first step: the labelled images, with their labels in memory."""

import array
import contextlib
import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy.sparse
import xxhash

from polytag.data_processing.images.links import connected, equal_keys, joined
from polytag.data_processing.records.labels import POSITIVE_FROM
from polytag.data_processing.records.split import Split
from polytag.data_processing.records.statistics import (
    lacks_negatives,
    warn_of_other_ranges,
    without_training_images,
)
from polytag.models.heads.examples import Labels
from polytag.support.console import log, progress
from polytag.support.errors import UserError
from polytag.tagger.datasets import named_splits
from polytag.tagger.fit.budget import Budget
from polytag.tagger.fit.remembered import Request
from polytag.tagger.fit.stored_data import stored_splits
from polytag.tagger.model.folder import TaggerFolder
from polytag.tagger.model.small_copies import StoredSplit

_FEW_NEGATIVES = 0.1  # As a share of both a class's positive and its unknown labels.
Splits = tuple[Split, dict[str, Split]]  # The one to train on, and those that are only measured.


class TrainingData(NamedTuple):
    images: Split
    labels: Labels
    held_out: dict[str, Split]
    shares_scenes: bool = False  # There are too few scenes to leave each out with all its shots.
    chosen_share: float = 0.0  # Of the images, those that the labelling page has chosen.

    def take(self, rows: np.ndarray) -> "TrainingData":
        return self._replace(images=self.images.subset(rows), labels=self.labels.take(rows))


def against_unlabelled(labels: Labels) -> Labels:
    """A class with next to no known negative is learned against the images where it is unknown."""
    positives = labels.totals(lambda cells: cells >= POSITIVE_FROM)
    unknown = labels.totals(lambda cells: cells < 0)
    negatives = len(labels) - positives - unknown
    closed = negatives < _FEW_NEGATIVES * np.minimum(positives, unknown)
    return dataclasses.replace(labels, closed=closed) if closed.any() else labels


def read_labels(split: Split) -> Labels:
    """Its groups are those of identical files and of `--group_column`. `scenes.py` joins more."""
    columns, values, ends = array.array("i"), array.array("f"), array.array("q", [0])
    unlisted, groups, members = array.array("f"), array.array("Q"), array.array("q")
    for position, record in enumerate(
        progress(split.read_labels(), total=len(split), desc="labels")
    ):
        columns.extend(record.labels)
        values.extend(value - record.unlisted for value in record.labels.values())
        ends.append(len(columns))
        unlisted.append(record.unlisted)
        for group in filter(None, record.group.split("\0")):
            groups.append(xxhash.xxh3_64_intdigest(group.encode()))
            members.append(position)
    count, fingerprints = len(split), split.fingerprints()
    pairs = (
        equal_keys(fingerprints, np.arange(count)),
        equal_keys(np.asarray(groups), np.asarray(members)),
    )
    first = connected(count, *joined(pairs))
    listed = scipy.sparse.csr_matrix((values, columns, ends), (count, split.class_num), np.float32)
    sampled = split.sampled if isinstance(split, StoredSplit) else None
    return against_unlabelled(
        Labels(listed, np.asarray(unlisted), fingerprints[first], None, sampled)
    )


def _measurable(splits: dict[str, Split]) -> dict[str, Split]:
    for name in (name for name, split in splits.items() if lacks_negatives(split)):
        log.warning("%s is not measured, since none of its labels says that a tag is absent", name)
    return {n: s for n, s in splits.items() if any(s.manifest.positives) and not lacks_negatives(s)}


@contextlib.contextmanager
def training_data(
    request: Request, folder: TaggerFolder, budget: Budget, from_records: bool
) -> Iterator[TrainingData]:
    """Takes the labels from the folder's store, or else opens the records that the flags name."""
    with contextlib.ExitStack() as stack:
        if from_records:
            images, held_out = named_splits(request.config)
            stack.enter_context(folder.held())
        else:
            held_out = stack.enter_context(stored_splits(request, folder, budget))
            if "train" not in held_out:
                others = f", only {', '.join(held_out)}" if held_out else "; label some first"
                raise UserError(f"there are no images to train on{others}")
            images = held_out.pop("train")
        if not any(images.manifest.positives):
            raise UserError("no training image has a positive label")
        if min(images.manifest.positives) == len(images):
            raise UserError("every training image has every tag; add images that lack one")
        held_out = without_training_images(_measurable(held_out), images)
        warn_of_other_ranges(images.manifest.pixel_range, held_out)
        chosen = images.chosen / len(images) if isinstance(images, StoredSplit) else 0.0
        yield TrainingData(images, read_labels(images), held_out, chosen_share=chosen)
