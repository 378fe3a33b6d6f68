"""Measures a model or an export on labelled photos or records. Tags are matched by name.

polytag evaluate --model_dir MODEL --images PHOTOS --labels tags.csv [--result metrics.json]
polytag evaluate --model_dir MODEL --data_dir DATA [--eval_split test]
polytag evaluate --model_dir MODEL --against MODEL/previous --images PHOTOS --labels test.csv
"""

import contextlib
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from polytag.data_processing.records.split import Split
from polytag.support import cli
from polytag.support.json_formats import JsonFormat
from polytag.support.replacement import replacing
from polytag.tagger.datasets import validation_splits
from polytag.tagger.evaluate.evaluation import Trial
from polytag.tagger.evaluate.exports import export_subject
from polytag.tagger.evaluate.renaming import renamed
from polytag.tagger.evaluate.subject import Subject
from polytag.tagger.inference.opening import export_folder
from polytag.tools import reading
from polytag.tools.labelled_photos import converted
from polytag.tools.model_command import DEVICE_FLAGS, MODEL_FLAGS, Command

_RESULT = JsonFormat("an evaluation", 1, {"mAP": float, "only_in_model": [str]})


def _subject(command: Command, other: str = "") -> Subject:
    """That of `--model_dir`, or else the `other` one, which is taken as it is."""
    path = other or command.config.model_dir
    if folder := export_folder(Path(path).expanduser()):
        changes = command.config.given & {*MODEL_FLAGS, "prior_adjust"} - {"model_dir"}
        if changes and not other:
            raise cli.UsageError(f"--{min(changes)} is for a model folder, and {path} is an export")
        return export_subject(path, folder, command.start_devices)
    model = command.load(other)
    from polytag.tagger.evaluate.folders import model_subject

    return model_subject(path, model, command.config)


def _evaluate(command: Command, splits: dict[str, Split]) -> dict[str, Any]:
    renamings = reading.label_edits(command.values).renamings
    subject, trials = renamed(_subject(command), renamings), [Trial(*p) for p in splits.items()]
    if against := command.values.against:
        other = renamed(_subject(command, against), renamings)
        results = {trial.name: trial.compare(subject, other) for trial in trials}
    else:
        results = {trial.name: trial.measure(subject) for trial in trials}
    (name, first), *others = results.items()
    more = {"other_splits": dict(others)} if others else {}
    return first | {"split": name} | subject.origin | more


def main(argv: Sequence[str]) -> None:
    command = Command(*DEVICE_FLAGS, "data_dir", "eval_split", "prior_adjust")
    reading.define(values := command.values)
    values["model_dir"].help = "A model folder, an export, or an ML-Images checkpoint."
    values["split"].help = "The split to measure. Unset: test, or else the most held out one."
    values["pixel_range"].help = "LOW,HIGH, as in `convert`. Unset: the model's."
    values["data_dir"].help = "Records: a folder of shards, or one that holds val/."
    values["rename"].help += " It also renames an older model's tags."
    command.add.text("against", "Another model or export: is the difference more than noise?")
    command.add.text("result", "Also write the metrics to this JSON file.")
    config = command.parse(argv, __doc__)
    if reading.names_images(values) == bool(values.data_dir):
        raise cli.UsageError("give either --images or --data_dir; --help explains the flags")
    if values.data_dir:
        reading.refuse_edits(values, "for records, give it to `convert`", but="rename")
    if values.dry_run:
        if values.data_dir:
            raise cli.UsageError("--dry_run is for --images and their annotations")
        output = reading.NO_OUTPUT.with_name("test")
        reading.to_records(values, reading.make_reader(values, output), output)
        return
    outputs = {Path(values.result): _RESULT.kind} if values.result else {}
    with replacing(outputs, reading.input_files(values)) as paths, contextlib.ExitStack() as stack:
        if values.data_dir:
            splits = validation_splits(config, required=True)
        else:
            splits = converted(values, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        content = _evaluate(command, splits)
        for path in paths:
            _RESULT.write(path, content)


if __name__ == "__main__":
    sys.exit(cli.run(main))
