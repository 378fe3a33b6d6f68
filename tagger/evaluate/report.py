"""Builds the report of a model's errors, for `report` and for `fit`."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from polytag.data_processing.records.fingerprints import shared
from polytag.data_processing.records.split import Split, holds_records, open_split
from polytag.data_processing.sources.annotations import Annotations
from polytag.evaluation.figures import Figures
from polytag.evaluation.report.page import PAGE, SUSPECTS, Report
from polytag.evaluation.report.reasons import MOST_MAPPED
from polytag.evaluation.report.scored import ScoredSplit
from polytag.evaluation.report.suspects import find_suspects
from polytag.models.heads.base import FittedHead
from polytag.settings.commands import ReportOptions
from polytag.settings.config import Config
from polytag.support.buckets import locate
from polytag.support.console import log
from polytag.support.errors import UserError
from polytag.support.files import is_stream
from polytag.support.replacement import replacing
from polytag.tagger.evaluate.explainer import CachedExplainer
from polytag.tagger.evaluate.labelled_data import labelled_data
from polytag.tagger.evaluate.measurement import Labelled, Scored, evaluate, measure
from polytag.tagger.evaluate.out_of_fold import OUT_OF_FOLD, OutOfFoldScores
from polytag.tagger.evaluate.scoring import score
from polytag.tagger.inference.opening import OpenedModel, open_trained
from polytag.tagger.inference.training_features import as_in_training
from polytag.tagger.model.description import Description
from polytag.tagger.model.folder import TaggerFolder
from polytag.tagger.model.own_records import own_splits
from polytag.training.model_folder import HISTORY


def no_figures(cause: str) -> str:
    return f"That cannot be told, since {cause}. The figures by tag say nothing of new photos."


def build_report(
    folder: TaggerFolder,
    description: Description,
    figures: Figures,
    scored: list[ScoredSplit],
    about: str,
    options: ReportOptions,
    searches_first: bool = True,
) -> Report:
    """`scored` has the evaluated split, and perhaps training images to search for wrong labels."""
    classes, thresholds, epochs = description.classes, description.thresholds, []
    if thresholds is None:
        thresholds = np.full(len(classes.names), 0.5, np.float32)
    if folder.history.exists():
        epochs = HISTORY.read(folder.history, "running the training again restores it")["epochs"]
    if every := scored[0].table.population:
        about += f". Each tag's AP and curve are of all {every.images:,} photos"
        about += f", where mAP is {figures.metrics['mAP_all']:.3f}"
    # A target says where to cut, and nothing about which labels are wrong.
    cuts = thresholds if searches_first and not description.target else None
    return Report(
        model_dir=folder.path.resolve(),
        names=classes.names,
        training_positives=classes.positives,
        thresholds=thresholds,
        figures=figures,
        about=about,
        scored=scored,
        suspects=find_suspects(scored if searches_first else scored[1:], cuts, options.suspects),
        history=epochs,
        picture_megabytes=options.picture_megabytes,
    )


def _training_split(model: OpenedModel) -> Split | None:
    """Returns the one beside the evaluated records, or else the model's own."""
    folder = locate(model.config.data_dir) / "train"
    if "data_dir" not in model.config.given or not holds_records(folder):
        return own_splits(model.trained, model.path)[0] if model.trained else None
    try:
        classes = model.description.classes
        return open_split(folder).with_classes(classes.names, classes.named, "the model")
    except UserError as error:
        log.warning("the training labels are not searched: %s", error)
        return None


def _searched(model: OpenedModel, split: Split, evaluated: Split, most: int) -> list[ScoredSplit]:
    """Scores the training images in a way that does not merely repeat their labels."""
    assert model.trained
    if isinstance(model.trained.head, FittedHead):
        stored = OutOfFoldScores(model, frozen=True)
        is_new = ~shared(split.fingerprints(), evaluated.fingerprints())
        split = stored.covered(split.subset(np.flatnonzero(is_new)))
        batches = stored.score(Labelled("train", split))
    else:
        if len(split) > most:
            log.info("searching %d of the %d training images; see --train_images", most, len(split))
        # Shards are shuffled, so their first images are a fair sample.
        data = Labelled("train", split := split.subset(np.arange(min(most, len(split)))))
        batches = score(replace(model, trained=model.trained.without_exemplars()), data)
    return (
        [ScoredSplit("train", split, None, model.description.structure).filled(batches)]
        if len(split)
        else []
    )


def _report(config: Config, annotations: Annotations, options: ReportOptions) -> Report:
    stored = OutOfFoldScores(model := open_trained(config.model_dir, config))
    data = labelled_data(stored, annotations)
    description, scored = (
        model.description,
        [ScoredSplit(data.name, data.split, data.places, model.description.structure)],
    )

    def kept(batch: Scored) -> Scored:
        scored[0].add(batch.scores, batch.labels)
        return batch

    found = measure(
        map(kept, stored.score(data)), description.offsets, data.groups, description.structure
    )
    if data.name == OUT_OF_FOLD:
        stored.complete(found.evaluator.table, scored[0].table)
    figures = evaluate(found, description, stored.choices(data.split), data)
    searches = data.name != "train" and options.train_images and not config.tfds_name
    if searches and (training := _training_split(model)):
        scored += _searched(model, training, data.split, options.train_images)
    weights = model.origin["weights"]
    about = weights["file"] + (f", of step {weights['step']}" if weights["step"] > 0 else "")
    if (stored.rows_of(data.split) >= 0).any():
        about += ". Training photos are scored without their own labels"
    report = build_report(TaggerFolder(model.path), description, figures, scored, about, options)
    assert model.trained
    frozen = as_in_training(model.trained, model.path)
    report.explainer = CachedExplainer(model.trained, frozen, MOST_MAPPED)
    report.training = OUT_OF_FOLD if data.name == OUT_OF_FOLD and not scored[1:] else "train"
    if data.name == OUT_OF_FOLD and (cause := stored.fit.get("no_estimate")):
        report.shows_figures, report.remark = False, no_figures(cause)
    return report


def write_report(config: Config, annotations: Annotations, options: ReportOptions) -> list[Path]:
    """Returns the page and the list of suspect labels. Beside a device there is no list."""
    page = Path(options.output)
    suspects = page.with_suffix(".suspects.csv")
    on_device = is_stream(page) and page.parts[1:2] in (("dev",), ("proc",))
    outputs = {page: PAGE} if on_device else {page: PAGE, suspects: SUSPECTS}
    with replacing(outputs, annotations.input_files) as paths:
        (report := _report(config, annotations, options)).write_page(paths[0], suspects.name)
        for path in paths[1:]:
            report.write_suspects(path)
    return list(outputs)
