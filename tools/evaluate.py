"""Measures a model on labelled photos or records. Tags are matched by name.

polytag evaluate --model_dir MODEL --images PHOTOS --labels tags.csv [--result metrics.json]
polytag evaluate --model_dir MODEL --data_dir DATA [--eval_split test]
"""

import contextlib
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from polytag.data_processing.records.split import Split
from polytag.data_processing.records.statistics import warn_of_other_ranges
from polytag.evaluation.matching import by_name
from polytag.settings.config import Config
from polytag.support import cli
from polytag.support.console import log
from polytag.support.errors import quoted
from polytag.support.json_formats import JsonFormat
from polytag.support.replacement import replacing
from polytag.tagger.datasets import validation_splits
from polytag.tools import reading
from polytag.tools.labelled_photos import converted
from polytag.tools.model_command import DEVICE_FLAGS, Command

_RESULT = JsonFormat("an evaluation", 1, {"mAP": float, "only_in_model": [str]})


def _evaluate(command: Command, config: Config, splits: dict[str, Split]) -> dict[str, Any]:
    model, results = command.load(), {}
    from polytag.tagger.evaluation import measure, score_split

    warn_of_other_ranges(model.pixel_range, splits)
    for name, split in splits.items():
        matched = by_name(model.classes, split)
        for side, names in (("model", matched.only_in_model), ("labels", matched.only_in_labels)):
            if names:
                log.warning("%d tags are only in the %s: %s", len(names), side, quoted(names, 200))
        outputs = score_split(model, config, split, matched.places)
        figures = measure(model, outputs).figures(model, name, split)
        print(*figures.lines(name), sep="\n")
        results[name] = figures.content() | {
            "data": split.content(),
            "only_in_model": matched.only_in_model,
            "only_in_labels": matched.only_in_labels,
        }
    (name, first), *others = results.items()
    origin = {"split": name, "step": model.step, "weights": model.provenance()}
    return first | origin | ({"other_splits": dict(others)} if others else {})


def main(argv: Sequence[str]) -> None:
    command = Command(*DEVICE_FLAGS, "data_dir", "eval_split", "prior_adjust")
    reading.define(values := command.values)
    values["split"].help = "The split to measure. Unset: test, or else the most held out one."
    values["pixel_range"].help = "LOW,HIGH, as in `convert`. Unset: the model's."
    values["data_dir"].help = "Records: a folder of shards, or one that holds val/."
    command.add.text("result", "Also write the metrics to this JSON file.")
    config = command.parse(argv, __doc__)
    if reading.names_images(values) == bool(values.data_dir):
        raise cli.UsageError("give either --images or --data_dir; --help explains the flags")
    if values.dry_run:
        if values.data_dir:
            raise cli.UsageError("--dry_run is for --images and their annotations")
        output = reading.NO_OUTPUT.with_name("test")
        reading.to_records(values, reading.make_reader(values, output), output)
        return
    outputs = {Path(values.result): _RESULT.kind} if values.result else {}
    with (
        replacing(outputs, [values.labels, values.classes]) as paths,
        contextlib.ExitStack() as stack,
    ):
        if values.data_dir:
            splits = validation_splits(config, required=True)
        else:
            splits = converted(values, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        content = _evaluate(command, config, splits)
        for path in paths:
            _RESULT.write(path, content)


if __name__ == "__main__":
    sys.exit(cli.run(main))
