"""Exports a model for serving; neither format needs polytag to load.

  polytag export --model_dir MODEL --output serving/1

The folder is a SavedModel that takes encoded images. It also holds polytag.json with the class
names, thresholds and preprocessing, and for a ResNet model.keras, which takes pixels.
"""

import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from polytag.support import cli
from polytag.support.errors import UserError
from polytag.support.files import temporary_name
from polytag.tools.model_command import Command


def main(argv: Sequence[str]) -> None:
    command = Command()
    command.add.text("output", "The folder to create.")
    command.add.switch("overwrite", "Replace an earlier export in that folder.")
    command.parse(argv, __doc__, "output")
    output = Path(command.values.output).expanduser().resolve()
    if output.exists() and (output.is_file() or any(output.iterdir())):
        if not (output / "polytag.json").exists():
            raise UserError(f"{output} exists and is no export; choose a new folder")
        if not command.values.overwrite:
            raise UserError(f"{output} already holds an export; --overwrite replaces it")
    model = command.load()
    from polytag.tagger.export import export

    new, old = temporary_name(output), temporary_name(output)
    try:
        new.mkdir(parents=True)
        export(model, new)
        if output.exists():
            output.rename(old)
        new.rename(output)
    finally:
        shutil.rmtree(new, ignore_errors=True)
    shutil.rmtree(old, ignore_errors=True)
    keras_file = ", model.keras" if (output / "model.keras").exists() else ""
    print(f"wrote a SavedModel{keras_file} and polytag.json to {output}")


if __name__ == "__main__":
    sys.exit(cli.run(main))
