"""Finds the images that an int8 model is calibrated and judged on."""

from dataclasses import dataclass

from polytag.data_processing.records.split import Split
from polytag.data_processing.sources.pictures import Pictures, find_pictures, in_records
from polytag.settings.config import Config
from polytag.support.errors import UserError
from polytag.tagger.datasets import validation_splits
from polytag.tagger.model.fit_folder import FitFolder
from polytag.tagger.model.own_records import own_splits, splits_at
from polytag.tagger.model.trained_model import TrainedModel


@dataclass
class Int8Images:
    samples: Pictures
    judges: tuple[str, Split] | None  # Labelled ones, with their name.
    trained_on_judges: bool


def int8_images(
    model: TrainedModel, config: Config, images: str, labelled: dict[str, Split]
) -> Int8Images:
    """`labelled` are the `images` as records, if they came with labels."""
    own_training, own_held_out = own_splits(model, FitFolder(config.model_dir))
    training, held_out = (None, labelled) if labelled else (own_training, own_held_out)
    if "data_dir" in config.given:
        training, held_out = splits_at(config)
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
