"""Finds the images that an export is judged on, and that an int8 model is calibrated on."""

from dataclasses import dataclass

import numpy as np

from polytag.data_processing.records.split import Split
from polytag.data_processing.sources.labelled_photos import pictures_in
from polytag.data_processing.sources.picture import Picture
from polytag.data_processing.sources.pictures import find_pictures
from polytag.settings.config import Config
from polytag.support.errors import UserError
from polytag.tagger.datasets import validation_splits
from polytag.tagger.model.own_records import own_splits, splits_at
from polytag.tagger.model.trained_model import TrainedModel

_CALIBRATION_IMAGES = 64


@dataclass
class Int8Images:
    samples: list[Picture]
    labelled: tuple[str, Split] | None  # The split that measures the cost, with its name.
    is_training: bool  # The model has learned from that split.


def spread(count: int, most: int) -> np.ndarray:
    """Returns positions from all over a list, which may be sorted by class."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def _splits(
    model: TrainedModel, config: Config, labelled: dict[str, Split]
) -> tuple[Split | None, dict[str, Split]]:
    """Returns the training split and the held-out ones that the flags name, or else the model's."""
    if "data_dir" not in config.given:
        return (
            (None, labelled) if labelled else own_splits(model, config.model_dir, config.eval_split)
        )
    training, held_out = splits_at(config)
    if config.eval_split or not (training or held_out):
        held_out = validation_splits(config, required=True)
    return training, held_out


def held_out_split(
    model: TrainedModel, config: Config, labelled: dict[str, Split]
) -> tuple[str, Split] | None:
    return next(iter(_splits(model, config, labelled)[1].items()), None)


def int8_images(
    model: TrainedModel, config: Config, images: str, labelled: dict[str, Split]
) -> Int8Images:
    """`labelled` has the `images` if they came with labels."""
    own_training = own_splits(model, config.model_dir)[0]
    training, held_out = _splits(model, config, labelled)
    measured = next(iter(held_out.items()), ("train", training) if training else None)
    if images and not labelled:
        places = set(spread((pictures := find_pictures(images)).total, _CALIBRATION_IMAGES))
        samples = pictures.look_up([e for at, e in enumerate(pictures.entries()) if at in places])
    elif measured:
        split = training or measured[1]
        samples = pictures_in(split, spread(len(split), _CALIBRATION_IMAGES))
    else:
        raise UserError(
            f"--quantize needs images, and those that {config.model_dir} learned from are not at "
            "hand; give --images (with --labels, to measure the cost in mAP) or --data_dir"
        )
    seen = bool(measured and own_training and measured[1].overlaps(own_training.sample()))
    return Int8Images(list(samples), measured, seen or bool(measured and measured[1] is training))
