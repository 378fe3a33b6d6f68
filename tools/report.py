"""Writes one HTML page of a model's errors, and beside it a CSV of likely wrong labels.

polytag report --model_dir MODEL --data_dir DATA --output report.html
"""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from polytag.data_processing.records.split import Split, holds_records, open_split
from polytag.evaluation.report.suspects import Disagreements
from polytag.support import cli
from polytag.support.buckets import locate
from polytag.support.console import log
from polytag.support.errors import UserError
from polytag.support.files import is_stream
from polytag.support.replacement import replacing
from polytag.tools.model_command import DATA_FLAGS, DEVICE_FLAGS, Command

if TYPE_CHECKING:
    from polytag.evaluation.report.page import Report


def _training_sample(model: Any, data_dir: str, most: int) -> dict[str, Split]:
    """Shards are shuffled, so their first images are a fair sample."""
    folder = locate(data_dir) / "train"
    if not most or not holds_records(folder):
        return {}
    if model.config.head == "kernel":  # It would only repeat the labels that it was fitted to.
        log.info("the report.html in the model folder searches the training labels")
        return {}
    try:
        split = open_split(folder).with_classes(
            model.classes.names, model.classes.named, "the model"
        )
    except UserError as error:
        log.warning("the training labels are not searched: %s", error)
        return {}
    if len(split) > most:
        log.info("searching %d of the %d training images; see --train_images", most, len(split))
    return {"train": Split(split.folder, split.manifest, split.index[:most])}


def _report(command: Command) -> "Report":
    config, values = command.config, command.values
    model = command.load()
    from polytag.evaluation.report.page import Report
    from polytag.tagger.evaluation import measure, score_split, splits_for
    from polytag.training.model_folder import HISTORY, ModelFolder

    name, split = next(iter(splits_for(model, config).items()))
    splits = {name: split}
    if name != "train" and not config.tfds_name:
        splits |= _training_sample(model, config.data_dir, values.train_images)
    thresholds = model.thresholds
    if thresholds is None:
        thresholds = np.full(split.class_num, 0.5, np.float32)
    found = {part: Disagreements(part, thresholds, values.suspects) for part in splits}

    def searched(part: str) -> Iterator[dict[str, Any]]:
        # Exemplars would only repeat the training labels.
        judge = model.without_exemplars() if part == "train" else model
        for batch in score_split(judge, config, splits[part]):
            logits = None if model.model_fn.softmax_scores else batch["predictions"]["logits"]
            found[part].add(batch["predictions"]["scores"], batch["labels"], logits)
            yield batch

    measurement = measure(model, searched(name))
    for part in list(splits)[1:]:
        for _ in searched(part):
            pass
    folder, epochs = ModelFolder(config.model_dir), []
    if folder.history.exists():
        epochs = HISTORY.read(folder.history, "running the training again restores it")["epochs"]
    classes, title = model.classes, folder.path.resolve().name
    return Report(
        title,
        classes.names,
        classes.positives,
        thresholds,
        epochs,
        measurement.figures(model, name, split),
        model.weights_file + (f", of step {model.step}" if model.step >= 0 else ""),
        measurement.evaluator.table,
        splits,
        found,
    )


def main(argv: Sequence[str]) -> None:
    command = Command(*DATA_FLAGS, *DEVICE_FLAGS)
    command.add.text("output", "The page to write. The CSV gets its name with .suspects.csv.")
    command.add.integer("train_images", 20_000, "Training images to search for wrong labels too.")
    command.add.integer("suspects", 500, "Labels to list per split and kind of error.", low=1)
    command.parse(argv, __doc__, "output")
    from polytag.evaluation.report.page import PAGE, SUSPECTS

    page = Path(command.values.output)
    suspects = page.with_suffix(".suspects.csv")
    on_device = is_stream(page) and page.parts[1:2] in (("dev",), ("proc",))
    outputs = {page: PAGE} if on_device else {page: PAGE, suspects: SUSPECTS}
    with replacing(outputs) as paths:
        report = _report(command)
        report.write_page(paths[0], suspects.name)
        for path in paths[1:]:
            report.write_suspects(path)
    print("wrote", " and ".join(map(str, outputs)), file=sys.stderr if on_device else sys.stdout)


if __name__ == "__main__":
    sys.exit(cli.run(main))
