"""The records that a model was made from, where they are still at hand."""

import contextlib
import dataclasses

from polytag.data_processing.records.split import Split
from polytag.settings.config import Config
from polytag.support.errors import UserError
from polytag.tagger.datasets import training_split, validation_splits
from polytag.tagger.fitting.folder import FitFolder
from polytag.tagger.trained_model import TrainedModel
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
