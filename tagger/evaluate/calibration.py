"""Tunes a model's thresholds and its prior adjustment, and stores them in its folder."""

import dataclasses
import itertools
from dataclasses import dataclass

from polytag.data_processing.sources.annotations import Annotations
from polytag.evaluation.figures import PRIOR, THRESHOLDS, Figures
from polytag.evaluation.operating_point import PRECISION, RECALL, Target
from polytag.evaluation.prior_tuning import PriorTrials, TunedPrior
from polytag.evaluation.thresholds import thresholds_for, tune_thresholds
from polytag.settings.commands import CalibrateOptions
from polytag.settings.config import Config
from polytag.support.errors import UserError
from polytag.tagger.evaluate.labelled_data import labelled_data
from polytag.tagger.evaluate.measurement import Labelled, Scored, evaluate, measure
from polytag.tagger.evaluate.out_of_fold import OUT_OF_FOLD, OutOfFoldScores
from polytag.tagger.inference.opening import open_trained
from polytag.tagger.model.derived import write_derived
from polytag.tagger.model.folder import TaggerFolder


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


def _check_support(
    target: Target | None, figures: Figures, stored: OutOfFoldScores, data: Labelled
) -> None:
    """Refuses thresholds that would not do on new photos what they do on these."""
    remedy = "give --images and --labels with"
    if data.name == OUT_OF_FOLD and stored.fit.get("shares_scenes"):
        raise UserError(f"{stored.fit['no_estimate']}; {remedy} photos of other scenes")
    if target and target.measure == PRECISION and figures.known_part:
        raise UserError(
            f"a precision on {figures.known_part} says little of new photos; {remedy} fully "
            "labelled photos"
        )


def calibrate(config: Config, annotations: Annotations, options: CalibrateOptions) -> Calibration:
    """Without a target, the thresholds are tuned for F1."""
    stated = {PRECISION: options.precision_target, RECALL: options.recall_target}
    target = next(
        (Target(kind, value, options.per_tag) for kind, value in stated.items() if value), None
    )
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

    found = measure(map(try_priors, stored.score(data)), opened.description.offsets, data.groups)
    _check_support(target, Figures(found.metrics()), stored, data)
    table, shortfalls, shared = found.evaluator.table, {}, None
    model.target, model.choices[THRESHOLDS] = target, split.sample()
    if not target:
        model.thresholds, shared = tune_thresholds(table)
    elif table.positives:
        model.thresholds, point = thresholds_for(target, table)
        if not target.per_tag and point.out_of_reach.all():
            raise UserError(
                f"no threshold reaches {target} on {name} with one mistake to spare, so nothing "
                "was changed; lower the target, or label more photos"
            )
        masks = {"out_of_reach": point.out_of_reach, "too_few_photos": point.too_few}
        shortfalls = {kind: [*itertools.compress(classes.names, m)] for kind, m in masks.items()}
    else:
        raise UserError(f"no image of {name} has any of the model's tags")
    if prior := trials.result() if options.tune_prior else None:
        model.config = dataclasses.replace(model.config, prior_adjust=prior.strength)
        model.choices[PRIOR] = split.sample()
    figures = evaluate(found, model.describe(), stored.choices(split), data)
    write_derived(folder, model, tuned_on=name, threshold_notes=shortfalls)
    thresholds = dict(zip(classes.names, model.thresholds.tolist(), strict=True))
    return Calibration(name, figures, thresholds, target, shortfalls, shared, prior)
