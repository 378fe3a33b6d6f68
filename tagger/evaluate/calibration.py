"""Tunes a model's thresholds and its prior adjustment, and stores them in its folder."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from polytag.data_processing.sources.annotations import Annotations
from polytag.evaluation.estimate import CHOSEN
from polytag.evaluation.figures import PRIOR, THRESHOLDS, Figures
from polytag.evaluation.operating_point import PRECISION, Target
from polytag.evaluation.prior_tuning import PriorTrials, TunedPrior
from polytag.evaluation.table import ScoreTable
from polytag.evaluation.thresholds import thresholds_for, tune_thresholds
from polytag.settings.commands import CalibrateOptions
from polytag.settings.config import Config
from polytag.support.console import log
from polytag.support.errors import UserError, quoted
from polytag.tagger.evaluate.labelled_data import labelled_data
from polytag.tagger.evaluate.measurement import Scored, evaluate, measure
from polytag.tagger.evaluate.out_of_fold import OUT_OF_FOLD, OutOfFoldScores
from polytag.tagger.inference.opening import open_trained
from polytag.tagger.model.derived import write_derived
from polytag.tagger.model.folder import MISSED_TARGET, TaggerFolder
from polytag.tagger.model.trained_model import TrainedModel


@dataclass
class Calibration:
    name: str  # Of the split that it was made on.
    figures: Figures  # They are at the new thresholds.
    thresholds: dict[str, float]
    target: Target | None
    # With a target, the tags that are "out_of_reach" or have "too_few_photos".
    shortfalls: dict[str, list[str]]
    global_threshold: float | None  # Without one, the single threshold with the best CF1.
    prior: TunedPrior | None


class Unsupported(UserError):
    """The photos give no thresholds that would do on new photos what they do on these."""


def check_support(target: Target | None, figures: Figures, unfair: str, has_estimate: bool) -> None:
    """`unfair` says why the photos cannot stand for new ones, or is empty."""
    remedy = "give `calibrate` --images and --labels with"
    if unfair:
        others = "photos taken at random" if unfair == CHOSEN else "photos of other scenes"
        raise Unsupported(f"{unfair}; {remedy} {others}")
    if target and target.measure == PRECISION and figures.known_part:
        raise Unsupported(
            f"a precision on {figures.known_part} says little of new photos; {remedy} fully "
            "labelled photos"
        )
    if target and target.measure == PRECISION and figures.lacks_tags and not has_estimate:
        raise Unsupported(
            f"too little is known of the missing tags to tell a precision; {remedy} fully labelled "
            "photos"
        )


def thresholds_at(
    target: Target, table: ScoreTable, name: str, names: Sequence[str]
) -> tuple[np.ndarray, dict[str, list[str]]]:
    """Returns the thresholds for the scores of the split `name`, and `Calibration.shortfalls`."""
    if not table.positives:
        raise Unsupported(f"no image of {name} has any of the model's tags")
    thresholds, point = thresholds_for(target, table)
    if not target.per_tag and point.out_of_reach.all():
        raise Unsupported(
            f"no threshold reaches {target} on {name} with one mistake to spare; lower the target, "
            "or label more photos"
        )
    masks = {"out_of_reach": point.out_of_reach, "too_few_photos": point.too_few}
    return thresholds, {kind: [*itertools.compress(names, mask)] for kind, mask in masks.items()}


def aim(
    model: TrainedModel,
    target: Target,
    scored: tuple[str, ScoreTable, Figures],
    unfair: str,
    has_estimate: bool,
) -> dict[str, Any]:
    """Tunes a new model's thresholds for the target, if the named scores allow that.

    It returns what thresholds.json says of the outcome.
    """
    (name, table, figures), before = scored, scored[1].structure
    table.structure = dataclasses.replace(model, target=target).describe().structure
    try:
        check_support(target, figures, unfair, has_estimate)
        model.thresholds, shortfalls = thresholds_at(target, table, name, model.classes.names)
    except Unsupported as error:
        log.warning("%s. So this model is tuned for F1", error)
        table.structure = before
        return {MISSED_TARGET: target._asdict()}
    model.target = target
    if short := shortfalls["out_of_reach"]:
        log.warning("%d tags cannot reach %s: %s", len(short), target, quoted(short, 200))
    return dict(shortfalls)


def calibrate(config: Config, annotations: Annotations, options: CalibrateOptions) -> Calibration:
    """Without a target, the thresholds are tuned for F1."""
    target = options.target
    opened, folder = open_trained(config.model_dir, config), TaggerFolder(config.model_dir)
    if not (model := opened.trained) or model.imported:
        raise UserError("thresholds are stored in a polytag model folder, not with a checkpoint")
    folder.claim(folder.thresholds)
    stored, classes = OutOfFoldScores(opened), model.classes
    name, split, *_ = data = labelled_data(stored, annotations)
    trials = PriorTrials(classes.positives, classes.known, data.folds)

    def try_priors(batch: Scored) -> Scored:
        if options.tune_prior:
            trials.add(batch.logits, batch.labels)
        return batch

    model.target, model.choices[THRESHOLDS] = target, split.sample()
    batches, about = map(try_priors, stored.score(data)), model.describe()
    found = measure(batches, about.offsets, data.groups, about.structure)
    table, shortfalls, shared = found.evaluator.table, dict[str, list[str]](), None
    own = stored.fit if name == OUT_OF_FOLD else {}
    if own:
        stored.complete(table)
    is_unfair = own.get("shares_scenes") or own.get("no_estimate") == CHOSEN
    unfair = own["no_estimate"] if is_unfair else ""
    check_support(target, Figures(found.metrics()), unfair, bool(own.get("estimate")))
    if target:
        model.thresholds, shortfalls = thresholds_at(target, table, name, classes.names)
    else:
        model.thresholds, shared = tune_thresholds(table)
    if prior := trials.result() if options.tune_prior else None:
        model.config = dataclasses.replace(model.config, prior_adjust=prior.strength)
        model.choices[PRIOR] = split.sample()
    figures = evaluate(found, model.describe(), stored.choices(split), data)
    write_derived(folder, model, tuned_on=name, threshold_notes=shortfalls)
    thresholds = dict(zip(classes.names, model.thresholds.tolist(), strict=True))
    return Calibration(name, figures, thresholds, target, shortfalls, shared, prior)
