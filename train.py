"""Trains a multi-label image classifier on TFRecords, or evaluates one.

polytag train --data_dir=DATA --model_dir=MODEL [--visiable_gpu=0,1]
polytag train --mode=eval --data_dir=DATA --model_dir=MODEL
"""

import sys
from collections.abc import Sequence

from polytag import flags
from polytag.settings.checks import checked_config
from polytag.support import cli
from polytag.support.files import existing_folder
from polytag.support.process import load_tensorflow


def main(argv: Sequence[str]) -> int:
    config = checked_config(flags.parse(argv, __doc__))
    if not config.tfds_name:
        existing_folder(config.data_dir, "--data_dir")
    load_tensorflow()  # Only now, so that --help and a mistyped flag answer at once.
    from polytag.tagger.evaluation import evaluate_tagger
    from polytag.tagger.preparation import train_tagger

    if config.mode == "eval":
        evaluate_tagger(config)
        return 0
    run = train_tagger(config)
    return run.config.signal_exit_status if run.signalled and run.interrupted else 0


if __name__ == "__main__":
    sys.exit(cli.run(main))
