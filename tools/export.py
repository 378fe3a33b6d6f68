"""Exports a model for serving; neither format needs polytag to load.

  polytag export --model_dir MODEL --output serving/1

The folder is a SavedModel that takes encoded images. It also holds polytag.json with the class
names, thresholds and preprocessing, and for a ResNet model.keras, which takes pixels.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

from polytag.support import cli
from polytag.support.errors import UserError, working_on
from polytag.tagger.exporting.folder import new_export
from polytag.tools.model_command import Command


def main(argv: Sequence[str]) -> None:
    command = Command()
    command.add.text("output", "The folder to write into.")
    command.add.switch("overwrite", "Replace an earlier export in that folder.")
    command.parse(argv, __doc__, "output")
    output = Path(command.values.output).expanduser().resolve()
    if output == Path(command.config.model_dir).expanduser().resolve():
        raise UserError(f"{output} is the model folder; give the export a folder of its own")
    with new_export(output, command.values.overwrite) as folder:
        model = command.load()
        from polytag.tagger.exporting.export import export
        from polytag.training.engines.failures import explained_failures

        with explained_failures(command.config.model_dir), working_on(folder):
            export(model, folder)
    keras_file = ", model.keras" if (output / "model.keras").exists() else ""
    print(f"wrote a SavedModel{keras_file} and polytag.json to {output}")


if __name__ == "__main__":
    sys.exit(cli.run(main))
