"""Lists the training images by the error that `--ohem=epoch` last gave them, hardest first.

polytag hardest --model_dir MODEL --data_dir DATA --result hardest.csv
"""

import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from absl import flags as absl_flags

from polytag import flags
from polytag.settings.checks import checked_config
from polytag.settings.config import Config
from polytag.support import cli
from polytag.support.console import log, progress
from polytag.support.errors import UserError
from polytag.support.files import atomic_table, existing_folder
from polytag.support.ownership import table_kind
from polytag.support.process import load_tensorflow
from polytag.support.replacement import replacing

_BORROWED = ("model_dir", "data_dir", "tfds_name", "tfds_data_dir", "max_bad_records")
_HEADER = ("name", "error", "kept")


def _write_scores(config: Config, path: Path) -> None:
    load_tensorflow()
    from polytag.tagger.datasets import training_split
    from polytag.tagger.model.trained_model import described_model
    from polytag.tagger.train import mining
    from polytag.training.checkpoints import Checkpoints
    from polytag.training.model_folder import ModelFolder
    from polytag.training.resume import was_trained_on

    folder = ModelFolder(existing_folder(config.model_dir, "--model_dir"))
    checkpoint = Checkpoints(folder.path).latest()
    if checkpoint is None or not checkpoint.values.get(mining.EPOCH):
        raise UserError(
            f"{folder.path} has no scores: --ohem=epoch makes them from the second epoch on"
        )
    split, description = training_split(config), folder.read_description()
    model = described_model(description, folder)
    split = split.with_classes(model.classes.names, model.classes.named, f"the model {folder.path}")
    if not was_trained_on(description, split):
        raise UserError(f"{split.folder} is not the data that {folder.path} was trained on")
    log.info("using the scores of step %d", checkpoint.step)
    scores = checkpoint.values[mining.SCORES]
    kept = mining.hardest(scores, model.config.ohem_ratio)
    names = [record.name for record in progress(split.read(), total=len(split), desc="names")]
    with atomic_table(path, *_HEADER) as write:
        for at in np.argsort(-scores, kind="stable"):
            write(names[at], f"{scores[at]:.7g}", int(kept[at]))


def main(argv: Sequence[str]) -> None:
    values = absl_flags.FlagValues()
    flags.define(values, _BORROWED)
    cli.Definer(values).text("result", "The CSV file to write.")
    cli.parse(values, argv, __doc__, required=["model_dir", "result"])
    config = checked_config(flags.given(values))
    with replacing({Path(values.result): table_kind("a list of hard images", _HEADER)}) as (path,):
        _write_scores(config, path)


if __name__ == "__main__":
    sys.exit(cli.run(main))
