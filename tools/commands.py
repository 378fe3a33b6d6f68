"""The table of commands behind `polytag COMMAND`."""

import importlib
import sys
from collections.abc import Sequence

from polytag.support import cli

COMMANDS = {
    "fit": "Images and annotations to a finished model, within a time budget",
    "label": "Label photos in the browser, while a model learns and chooses the next",
    "distill": "Teach a model to a network that is small enough for a phone",
    "history": "The versions of a fitted model, and what changed in each",
    "revert": "Make an earlier version current, with its labels",
    "export_labels": "A fitted model's labels as a table",
    "convert": "Images and annotations to sharded TFRecords",
    "describe": "Statistics and integrity of records",
    "download": "The pictures of an ML-Images URL list",
    "train": "Train, resume or evaluate",
    "predict": "Tag images or regions, or choose photos to label",
    "explain": "Where in a photo each tag is, and the most similar training photos",
    "remove_guesses": "Take back the keywords that `predict --xmp` has written",
    "evaluate": "A model's or an export's metrics, or its gain over another",
    "calibrate": "Tune thresholds: for F1, a precision or a recall",
    "extract_features": "Pooled features of images",
    "export": "A SavedModel, ONNX or LiteRT, in float32 or int8",
    "serve": "Tag images over HTTP",
    "report": "An HTML page of a model's errors and of labels to check",
    "hardest": "Hard example mining's scores, by image name",
    "doctor": "Check the installation and the devices",
    "demo": "Train on pictures of handwritten digits",
}


def dispatch(argv: Sequence[str], version: str) -> int:
    name = argv[0].replace("-", "_") if argv else ""
    if name in COMMANDS:
        module = f"polytag.{'' if name == 'train' else 'tools.'}{name}"
        return cli.run(lambda flags: importlib.import_module(module).main(flags), argv[1:])
    if name == "__version":
        print(f"polytag {version}")
        return 0
    asked = name in ("", "help", "__help", "_h")
    lines = [] if asked else [f"error: unknown command {argv[0]!r}", ""]
    lines += ["usage: polytag COMMAND [flags]; `polytag COMMAND --help` lists the flags", ""]
    lines += [f"  {command:<17} {about}" for command, about in COMMANDS.items()]
    print("\n".join(lines), file=sys.stdout if asked else sys.stderr)
    return 0 if asked else 2
