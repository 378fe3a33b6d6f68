"""Finds the images that an int8 model is calibrated and judged on."""

import contextlib
import dataclasses
from dataclasses import dataclass

from polytag.data_processing.prediction_inputs import Pictures, find_pictures, in_records
from polytag.data_processing.records.split import Split
from polytag.settings.config import Config
from polytag.support.errors import UserError
from polytag.tagger.datasets import training_split, validation_splits
from polytag.tagger.fitting.folder import FitFolder
from polytag.tagger.trained_model import TrainedModel
from polytag.training.resume import was_trained_on


@dataclass
class Int8Images:
    samples: Pictures
    judges: tuple[str, Split] | None  # Labelled ones, with their name.
    trained_on_judges: bool


def _splits(config: Config) -> tuple[Split | None, dict[str, Split]]:
    """The training split and the held-out ones, as far as they are there."""
    training = None
    held_out: dict[str, Split] = {}
    with contextlib.suppress(UserError):
        training = training_split(config)
    for names in (config.eval_split, ("test",)):
        with contextlib.suppress(UserError):
            held_out = held_out or validation_splits(dataclasses.replace(config, eval_split=names))
    return training, held_out


def _own_splits(model: TrainedModel, folder: FitFolder) -> tuple[Split | None, dict[str, Split]]:
    """The records that the model was made from, if they are still in their place."""
    config = model.config
    if folder.records.is_dir():
        config = dataclasses.replace(config, data_dir=str(folder.records), tfds_name="")
    if model.imported or not (config.data_dir or config.tfds_name):
        return None, {}
    training, held_out = _splits(config)
    is_same = training and was_trained_on(folder.read_description(), training)
    return (training, held_out) if is_same else (None, {})


def int8_images(
    model: TrainedModel, config: Config, images: str, labelled: dict[str, Split]
) -> Int8Images:
    """`labelled` are the `images` as records, if they came with labels."""
    own_training, own_held_out = _own_splits(model, FitFolder(config.model_dir))
    training, held_out = (None, labelled) if labelled else (own_training, own_held_out)
    if "data_dir" in config.given:
        training, held_out = _splits(config)
        if config.eval_split or not (training or held_out):
            held_out = validation_splits(config, required=True)
    judges = next(iter(held_out.items()), ("train", training) if training else None)
    if images and not labelled:
        samples = find_pictures(images)
    elif judges:
        samples = in_records(training or judges[1])
    else:
        raise UserError(
            f"--quantize needs images, and those that {config.model_dir} learned from are not at "
            "hand; give --images (with --labels, to measure the cost in mAP) or --data_dir"
        )
    seen = bool(judges and own_training and judges[1].overlaps(own_training.sample()))
    return Int8Images(samples, judges, seen or bool(judges and judges[1] is training))
