"""Chooses the labelled images that a model is evaluated, calibrated or reported on."""

from pathlib import Path

from polytag.data_processing.records.split import holds_records
from polytag.data_processing.records.statistics import (
    require_negatives,
    warn_of_other_ranges,
)
from polytag.data_processing.sources.annotations import Annotations
from polytag.data_processing.sources.labelled_photos import read_photos
from polytag.evaluation.matching import by_name
from polytag.support.errors import UsageError, UserError
from polytag.tagger.datasets import validation_splits
from polytag.tagger.evaluate.measurement import Labelled
from polytag.tagger.evaluate.out_of_fold import OUT_OF_FOLD, OutOfFoldScores
from polytag.tagger.inference.opening import OpenedModel
from polytag.tagger.model.folder import TaggerFolder
from polytag.tagger.model.own_records import own_splits


def records_for(model: OpenedModel) -> list[Labelled]:
    """Returns the validation splits that the flags name, which must have the model's classes."""
    classes, splits = model.description.classes, validation_splits(model.config, required=True)
    warn_of_other_ranges(model.description.pixel_range, splits)
    own = classes.names, classes.named, f"the model {model.path}"
    return [Labelled(name, split.with_classes(*own)) for name, split in splits.items()]


def labelled_data(stored: OutOfFoldScores, annotations: Annotations, prefers_own: bool) -> Labelled:
    """Takes the annotations' photos, or else records, or else a fit's own photos.

    Records at `--data_dir`'s default go before a fit's photos, unless it `prefers_own`.
    """
    model, config = stored.model, stored.model.config
    if annotations.has_images:
        if config.given & {"data_dir", "tfds_name"}:
            raise UsageError("give either --images or --data_dir")
        ((name, split),) = read_photos(annotations, model.description.pixel_range).items()
        (matched := by_name(model.description.classes, split)).warn()
        require_negatives({name: split})
        return Labelled(name, split, matched.places, stored.groups_of(split))
    annotations.refuse_edits("for records, give it to `convert`")
    usual = Path(config.data_dir)
    has_records = config.given & {"data_dir", "tfds_name", "eval_split"} or (
        not prefers_own and (holds_records(usual) or holds_records(usual / "val"))
    )
    if has_records or not (model.trained and TaggerFolder(model.path).holds_a_fit()):
        return records_for(model)[0]
    training = own_splits(model.trained, model.path)[0]
    if training is None or not len(covered := stored.covered(training)):
        raise UserError(
            f"{model.path} lacks its photos or their scores; give --images or --data_dir"
        )
    require_negatives({"the model's own photos": covered})
    return Labelled(OUT_OF_FOLD, covered, groups=stored.groups_of(covered))
