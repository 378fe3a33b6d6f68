"""Exports a model, so that it runs without polytag.

  polytag export --model_dir MODEL --output serving/1
  polytag export --model_dir MODEL --output tagger --format onnx
  polytag export --model_dir MODEL --output phone --format litert --quantize

polytag.json and MODEL_CARD.md explain the export. It is loaded and compared with the model before
it takes its place.

--quantize calibrates on the model's training images, and measures its cost on the model's held-out
ones. --images or --data_dir gives others; the flags that read them are those of `evaluate`.
"""

import contextlib
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from polytag.support import cli
from polytag.support.errors import UserError, working_on
from polytag.tagger.export.folder import new_export
from polytag.tagger.model.description import FILES
from polytag.tools import reading
from polytag.tools.labelled_photos import converted, define_reading
from polytag.tools.model_command import Command


def main(argv: Sequence[str]) -> None:
    command = Command("data_dir", "eval_split")
    add, values = command.add, command.values
    add.text("output", "The folder to write into.")
    add.choice("format", "savedmodel", list(FILES), "The runtime that it is for.")
    add.switch("quantize", "Make an int8 model of about a quarter of the size (onnx and litert).")
    add.switch("overwrite", "Replace an earlier export in that folder.")
    values["data_dir"].help = "With --quantize: records to calibrate and measure on."
    annotations = define_reading(command, format="labels_format")
    values["images"].help = "With --quantize: photos to calibrate on."
    values["labels"].help = "Their annotations, to measure the cost in mAP."
    command.parse(argv, __doc__, "output")
    if values.quantize and values.format == "savedmodel":
        raise cli.UsageError("--quantize needs --format onnx or --format litert")
    for name in ("images", "labels", "data_dir"):
        if values[name].value and not values.quantize:
            raise cli.UsageError(f"--{name} is for --quantize")
    if values.data_dir and reading.names_images(annotations):
        raise cli.UsageError("give either --images or --data_dir")
    output = Path(values.output).expanduser().resolve()
    if output == Path(command.config.model_dir).expanduser().resolve():
        raise UserError(f"{output} is the model folder; give the export a folder of its own")
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(new_export(output, values.format, values.overwrite))
        labelled = {}
        if values.quantize and (values.labels or values.labels_format or values.tfds_name):
            labelled = converted(
                annotations, Path(stack.enter_context(tempfile.TemporaryDirectory()))
            )
        model = command.load()
        from polytag.tagger.export.int8_images import int8_images
        from polytag.tagger.export.steps import export
        from polytag.training.engines.failures import explained_failures

        images = (
            int8_images(model, command.config, values.images, labelled) if values.quantize else None
        )
        with explained_failures(command.config.model_dir), working_on(folder):
            findings = export(model, command.config.model_dir, values.format, folder, images)
        names = ", ".join(sorted(path.name for path in folder.iterdir() if path.is_file()))
        size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    print(*findings, f"wrote {names} to {output}: {size / 1e6:,.1f} MB", sep="\n")


if __name__ == "__main__":
    sys.exit(cli.run(main))
