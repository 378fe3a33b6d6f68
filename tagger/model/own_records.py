"""Which images a model has seen, and their records where those are still at hand."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from polytag.data_processing.records.seen_images import SeenImages
from polytag.data_processing.records.split import Split
from polytag.settings.config import Config
from polytag.support.console import log, quietly
from polytag.support.errors import UserError
from polytag.tagger.datasets import training_split, validation_splits
from polytag.tagger.model.folder import TaggerFolder
from polytag.tagger.model.keyed_arrays import KEY
from polytag.tagger.model.label_store import LabelStore
from polytag.tagger.model.stored_labels import StoredLabels
from polytag.tagger.model.trained_model import TrainedModel, described_model
from polytag.training.resume import was_trained_on


def splits_at(config: Config) -> tuple[Split | None, dict[str, Split]]:
    """Returns the training split and the held-out ones, as far as they are there."""
    training = None
    held_out: dict[str, Split] = {}
    with contextlib.suppress(UserError):
        training = training_split(config)
    for names in (config.eval_split, ("test",)):
        with contextlib.suppress(UserError):
            held_out = held_out or validation_splits(dataclasses.replace(config, eval_split=names))
    return training, held_out


def _stored_splits(folder: TaggerFolder) -> dict[str, Split] | None:
    """Returns None for a model without a label store, and no splits if that cannot be used."""
    try:
        if not ((version := folder.read_version()) and version.memory.has_photos):
            return None
        with LabelStore.opened(folder.home) as store, quietly():
            store.verify(version.memory.store, version.memory.changes())
            return dict(StoredLabels(store, version.memory).splits())
    except UserError as error:
        log.warning("the model's own photos are not at hand: %s", error)
        return {}


def _as_fitted(
    folder: TaggerFolder, splits: dict[str, Split], names: tuple[str, ...]
) -> tuple[Split | None, dict[str, Split]]:
    if not (training := splits.pop("train", None)):
        return None, {}
    if seen := SeenImages.read(folder.path):  # A short budget may have sufficed only for some.
        training = training.subset(np.flatnonzero(seen.among(training.fingerprints())))
    every = {"train": training} | splits
    if lacking := [name for name in names if name not in every]:
        raise UserError(f"{folder.path} has no split {lacking[0]}, only {', '.join(every)}")
    return training, {name: every[name] for name in names or list(splits)[:1]}


def _of_the_teacher(
    model: TrainedModel, folder: TaggerFolder, student: dict[str, Any], names: tuple[str, ...]
) -> tuple[Split | None, dict[str, Split]]:
    """A student keeps no photos. It has those of its teacher, for as long as the tags agree."""
    teacher, seen = TaggerFolder(folder.path / student["teacher"]), SeenImages.read(folder.path)
    if not (seen and teacher.description.exists()) or teacher.path.samefile(folder.path):
        return None, {}
    described = described_model(teacher.read_description(), teacher)
    if described.classes.names != model.classes.names:
        return None, {}
    training, others = own_splits(described, str(teacher.path), names)

    def among(images: SeenImages, split: Split | None) -> Split | None:
        return split and split.subset(np.flatnonzero(images.among(split.fingerprints()))) or None

    held_out = SeenImages.of_sample(student["held_out"])
    found = next(
        filter(None, (among(held_out, each) for each in (training, *others.values()))), None
    )
    return among(seen, training), {"val": found} if found and not names else others


def own_splits(
    model: TrainedModel, model_dir: str, names: tuple[str, ...] = ()
) -> tuple[Split | None, dict[str, Split]]:
    """Returns the records that the model was made from, if they are still in their place.

    `names` replace those of its validation splits.
    """
    config, folder = model.config, TaggerFolder(model_dir)
    if not model.imported and (student := folder.read_distillation()):
        return _of_the_teacher(model, folder, student, names)
    if not model.imported and (stored := _stored_splits(folder)) is not None:
        return _as_fitted(folder, stored, names)
    if folder.has_records():
        config = dataclasses.replace(config, data_dir=str(folder.records), tfds_name="")
    if model.imported or not (config.data_dir or config.tfds_name):
        return None, {}
    training, held_out = splits_at(config)
    if training and folder.holds_a_fit() and (seen := SeenImages.read(folder.path)):
        # A short budget may have sufficed only for some of them.
        training = training.subset(np.flatnonzero(seen.among(training.fingerprints())))
    if not (training and was_trained_on(folder.read_description(), training)):
        return None, {}
    if names:
        held_out = validation_splits(dataclasses.replace(config, eval_split=names))
    return training, held_out


def _migrated(model: TrainedModel, folder: TaggerFolder) -> SeenImages | None:
    """A released fit has its images in its arrays, and a run of version 1 only in its records."""
    if (fit := folder.read_fit()) and (folder.out_of_fold.exists() or not fit["images"]):
        arrays = filter(Path.exists, (folder.out_of_fold, folder.fine_tuned_on))
        parts = [found[KEY] for path in arrays if (found := folder.read_array(path)) is not None]
        return SeenImages.of(np.unique(np.concatenate([np.zeros(0, np.uint64), *parts])))
    training = own_splits(model, str(folder.path))[0]
    return SeenImages.of(training.fingerprints()) if training else None


def seen_images(model: TrainedModel, model_dir: str) -> SeenImages | None:
    """Returns the record of its training images, or None if nothing tells them."""
    folder = TaggerFolder(model_dir)
    return None if model.imported else SeenImages.read(folder.path) or _migrated(model, folder)
