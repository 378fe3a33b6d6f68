"""Chooses the labelled images that a model is evaluated, calibrated or reported on."""

import numpy as np

from polytag.data_processing.records.split import Split
from polytag.data_processing.records.statistics import (
    require_negatives,
    warn_of_other_ranges,
    without_training_images,
)
from polytag.data_processing.sources.annotations import Annotations
from polytag.data_processing.sources.labelled_photos import read_photos
from polytag.evaluation.matching import by_name
from polytag.support.console import log
from polytag.support.errors import UsageError, UserError
from polytag.tagger.datasets import validation_splits
from polytag.tagger.evaluate.measurement import Labelled
from polytag.tagger.evaluate.out_of_fold import OUT_OF_FOLD, OutOfFoldScores
from polytag.tagger.evaluate.training_copies import resized_copies
from polytag.tagger.inference.opening import OpenedModel
from polytag.tagger.model.folder import TaggerFolder
from polytag.tagger.model.own_records import own_splits


def _without_copies(model: OpenedModel, name: str, split: Split) -> Split:
    if (copies := resized_copies(model, split)).all():
        raise UserError(f"all images of {name} are copies of those that {model.path} trained on")
    if copies.any():
        log.warning(
            "%d images of %s are copies of training images, and are left out", copies.sum(), name
        )
    return split.subset(np.flatnonzero(~copies))


def _as_labelled(model: OpenedModel, splits: dict[str, Split]) -> list[Labelled]:
    classes = model.description.classes
    require_negatives(splits)
    warn_of_other_ranges(model.description.pixel_range, splits)
    is_a_fit = TaggerFolder(model.path).holds_a_fit()  # It scores its own images out of fold.
    if not is_a_fit and model.trained and (training := own_splits(model.trained, model.path)[0]):
        splits = without_training_images(splits, training)
    own = classes.names, classes.named, f"the model {model.path}"
    return [Labelled(name, split.with_classes(*own)) for name, split in splits.items()]


def records_for(model: OpenedModel) -> list[Labelled]:
    """Returns the validation splits that the flags name, which must have the model's classes."""
    return _as_labelled(model, validation_splits(model.config, required=True))


def labelled_data(stored: OutOfFoldScores, annotations: Annotations) -> Labelled:
    """Takes the photos or the records that the flags name, or else the model's own."""
    model, config = stored.model, stored.model.config
    if annotations.has_images:
        if config.given & {"data_dir", "tfds_name"}:
            raise UsageError("give either --images or --data_dir")
        ((name, split),) = read_photos(annotations, model.description.pixel_range).items()
        (matched := by_name(model.description.classes, split)).warn()
        require_negatives({name: split})
        split = _without_copies(model, name, split)
        return Labelled(name, split, matched.places, stored.groups_of(split))
    annotations.refuse_edits("for records, give it to `convert`")
    if config.given & {"data_dir", "tfds_name"} or not model.trained or model.trained.imported:
        return records_for(model)[0]
    training, held_out = own_splits(model.trained, model.path, config.eval_split)
    if config.eval_split or not stored.fit:
        if not held_out or ("test" in held_out and not config.eval_split):
            raise UserError(
                f"{model.path} has no validation records in the place where it was trained; give "
                "--data_dir or --images"
            )
        return _as_labelled(model, held_out)[0]
    if training is None or not len(covered := stored.covered(training)):
        raise UserError(
            f"{model.path} lacks its photos or their scores; give --images or --data_dir"
        )
    require_negatives({"the model's own photos": covered})
    return Labelled(OUT_OF_FOLD, covered, groups=stored.groups_of(covered))
