"""Finds the images that an int8 model is calibrated and judged on."""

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


def int8_images(
    model: TrainedModel, config: Config, images: str, labelled: dict[str, Split]
) -> Int8Images:
    """`labelled` has the `images` if they came with labels."""
    own_training, own_held_out = own_splits(model, config.model_dir)
    training, held_out = (None, labelled) if labelled else (own_training, own_held_out)
    if "data_dir" in config.given:
        training, held_out = splits_at(config)
        if config.eval_split or not (training or held_out):
            held_out = validation_splits(config, required=True)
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
