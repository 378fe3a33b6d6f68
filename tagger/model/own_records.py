"""The records that a model was made from, where they are still at hand."""

import contextlib
import dataclasses

import numpy as np

from polytag.data_processing.records.seen_images import SeenImages
from polytag.data_processing.records.split import Split
from polytag.settings.config import Config
from polytag.support.errors import UserError
from polytag.tagger.datasets import training_split, validation_splits
from polytag.tagger.model.fit_folder import FitFolder
from polytag.tagger.model.trained_model import TrainedModel
from polytag.training.resume import was_trained_on


def splits_at(config: Config) -> tuple[Split | None, dict[str, Split]]:
    """The training split and the held-out ones, as far as they are there."""
    training = None
    held_out: dict[str, Split] = {}
    with contextlib.suppress(UserError):
        training = training_split(config)
    for names in (config.eval_split, ("test",)):
        with contextlib.suppress(UserError):
            held_out = held_out or validation_splits(dataclasses.replace(config, eval_split=names))
    return training, held_out


def own_splits(model: TrainedModel, folder: FitFolder) -> tuple[Split | None, dict[str, Split]]:
    """The records that the model was made from, if they are still in their place."""
    config = model.config
    if folder.records.is_dir():
        config = dataclasses.replace(config, data_dir=str(folder.records), tfds_name="")
    if model.imported or not (config.data_dir or config.tfds_name):
        return None, {}
    training, held_out = splits_at(config)
    is_same = training and was_trained_on(folder.read_description(), training)
    return (training, held_out) if is_same else (None, {})


def seen_images(model: TrainedModel, model_dir: str) -> SeenImages | None:
    """Its training images. None for a checkpoint, or an older folder whose records are gone."""
    if model.imported:
        return None
    folder = FitFolder(model_dir)
    if (fit := folder.read_fit()) and not fit["images"]:
        return SeenImages.of(np.zeros(0, np.uint64))
    if fit and (stored := folder.read_keyed(folder.out_of_sample)) is not None:
        tuned = folder.read_keyed(folder.fine_tuned_on)
        parts = (each["image_xxh3"] for each in (stored, tuned) if each is not None)
        return SeenImages.of(np.unique(np.concatenate(list(parts))))
    if seen := SeenImages.read(folder.path):
        return seen
    training = own_splits(model, folder)[0]
    return SeenImages.of(training.fingerprints()) if training else None
