"""Lists the training images by the error that `--ohem=epoch` last gave them, hardest first.

polytag hardest --model_dir MODEL --data_dir DATA --result hardest.csv
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from polytag.settings.command_flags import CommandFlags
from polytag.settings.config import Config
from polytag.support import cli
from polytag.support.options import string
from polytag.support.process import load_tensorflow
from polytag.tools.parsing import parse

_BORROWED = ("model_dir", "data_dir", "tfds_name", "tfds_data_dir", "max_bad_records")


@dataclass(frozen=True)
class Options:
    result: str = string("", "The CSV file to write.")


def main(argv: Sequence[str]) -> None:
    command = CommandFlags([Options], _BORROWED, required=["model_dir", "result"])
    given = parse(command, argv, __doc__)
    load_tensorflow()
    from polytag.tagger.train.mining import write_hardest

    write_hardest(given[Config], Path(given[Options].result))


if __name__ == "__main__":
    sys.exit(cli.run(main))
