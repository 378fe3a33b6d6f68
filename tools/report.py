"""Writes one HTML page of a model's errors, and beside it a CSV of likely wrong labels.

polytag report --model_dir MODEL --data_dir DATA --output report.html
polytag report --model_dir MODEL --images PHOTOS --labels test.csv --output report.html

A model from `fit` needs no data: it has out-of-sample scores of its training photos.
"""

import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from polytag.data_processing.records.fingerprints import shared
from polytag.data_processing.records.split import Split, holds_records, open_split
from polytag.evaluation.figures import FIT
from polytag.support import cli
from polytag.support.buckets import locate
from polytag.support.console import log
from polytag.support.errors import UserError
from polytag.support.files import is_stream
from polytag.support.replacement import replacing
from polytag.tools.labelled_photos import LabelledSource
from polytag.tools.model_command import DATA_FLAGS, DEVICE_FLAGS, Command

if TYPE_CHECKING:
    from polytag.evaluation.report.page import Report
    from polytag.evaluation.report.scored import ScoredSplit
    from polytag.tagger.model.trained_model import TrainedModel


def _training_split(model: "TrainedModel", command: Command) -> Split | None:
    """That beside the evaluated records, or else the model's own."""
    from polytag.tagger.model.fit_folder import FitFolder
    from polytag.tagger.model.own_records import own_splits

    config = command.config
    if command.values.images or not holds_records(folder := locate(config.data_dir) / "train"):
        return own_splits(model, FitFolder(config.model_dir))[0]
    try:
        return open_split(folder).with_classes(
            model.classes.names, model.classes.named, "the model"
        )
    except UserError as error:
        log.warning("the training labels are not searched: %s", error)
        return None


def _scored_training(
    model: "TrainedModel", command: Command, evaluated: Split
) -> "ScoredSplit | None":
    from polytag.evaluation.report.scored import ScoredSplit
    from polytag.tagger.evaluate.measurement import score_split
    from polytag.tagger.evaluate.out_of_fold import StoredScores

    config, most = command.config, command.values.train_images
    if not most or config.tfds_name or (split := _training_split(model, command)) is None:
        return None
    if model.config.head == "kernel":  # It would only repeat the labels that it was fitted to.
        stored = StoredScores.of(model, config, frozen=True)
        is_new = ~shared(split.fingerprints(), evaluated.fingerprints())
        if not len(split := stored.covered(split.subset(np.flatnonzero(is_new)))):
            return None
        batches = stored.outputs(config, split)
    else:
        if len(split) > most:
            log.info("searching %d of the %d training images; see --train_images", most, len(split))
        # Shards are shuffled, so their first images are a fair sample. Exemplars repeat labels too.
        split = Split(split.folder, split.manifest, split.index[:most])
        batches = score_split(model.without_exemplars(), config, split)
    pairs = ((batch["predictions"]["scores"], batch["labels"]) for batch in batches)
    return ScoredSplit("train", split).filled(pairs)


def _report(command: Command, source: LabelledSource) -> "Report":
    config, values, model = command.config, command.values, command.load()
    from polytag.evaluation.report.page import Report
    from polytag.evaluation.report.scored import ScoredSplit
    from polytag.evaluation.report.suspects import find_suspects
    from polytag.tagger.evaluate.measurement import measure
    from polytag.tagger.evaluate.out_of_fold import StoredScores
    from polytag.tagger.model.own_records import seen_images
    from polytag.training.model_folder import HISTORY, ModelFolder

    name, split, places = source.for_model(stored := StoredScores.of(model, config))
    scored, is_stored = [ScoredSplit(name, split, places)], (stored.rows_of(split) >= 0).any()

    def kept(batches: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        for batch in batches:
            scored[0].add(batch["predictions"]["scores"], batch["labels"])
            yield batch

    measurement = measure(model, kept(stored.outputs(config, split, places)))
    if name != "train" and (training := _scored_training(model, command, split)):
        scored.append(training)
    thresholds = model.thresholds
    if thresholds is None:
        thresholds = np.full(model.config.class_num, 0.5, np.float32)
    folder, epochs = ModelFolder(config.model_dir), []
    if folder.history.exists():
        epochs = HISTORY.read(folder.history, "running the training again restores it")["epochs"]
    about = model.weights_file + (f", of step {model.step}" if model.step >= 0 else "")
    judge = stored.judge(split)
    if model.config.head != "kernel" and (seen := seen_images(model, config.model_dir)):
        judge.choices[FIT] = seen.sample
    return Report(
        model_dir=folder.path.resolve(),
        names=model.classes.names,
        training_positives=model.classes.positives,
        thresholds=thresholds,
        figures=measurement.figures(judge, name, split),
        about=about + ". Training photos are scored without their own labels" * bool(is_stored),
        scored=scored,
        # A target says where to cut, and nothing about which labels are wrong.
        suspects=find_suspects(scored, None if model.target else thresholds, values.suspects),
        history=epochs,
        picture_megabytes=values.picture_megabytes,
    )


def main(argv: Sequence[str]) -> None:
    command = Command(*DATA_FLAGS, *DEVICE_FLAGS)
    add = command.add
    add.text("output", "The page to write. The CSV gets its name with .suspects.csv.")
    add.integer("train_images", 20_000, "Training images to search for wrong labels too.")
    add.integer("suspects", 500, "Labels to list per split and kind of error.", low=1)
    add.integer("picture_megabytes", 20, "The room for pictures in the page.", low=1, high=400)
    source = LabelledSource(command)
    command.parse(argv, __doc__, "output")
    from polytag.evaluation.report.page import PAGE, SUSPECTS

    page = Path(command.values.output)
    suspects = page.with_suffix(".suspects.csv")
    on_device = is_stream(page) and page.parts[1:2] in (("dev",), ("proc",))
    outputs = {page: PAGE} if on_device else {page: PAGE, suspects: SUSPECTS}
    with replacing(outputs, source.input_files) as paths, source.opened():
        report = _report(command, source)
        report.write_page(paths[0], suspects.name)
        for path in paths[1:]:
            report.write_suspects(path)
    print("wrote", " and ".join(map(str, outputs)), file=sys.stderr if on_device else sys.stdout)


if __name__ == "__main__":
    sys.exit(cli.run(main))
