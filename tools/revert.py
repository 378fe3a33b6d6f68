"""Makes an earlier version of a model from `fit` the current one, with its labels and its flags.

  polytag revert --model_dir MODEL [--to N]

The result is a new version, so another `revert` undoes it. `polytag history` has the numbers.
"""

import sys
from collections.abc import Sequence

from polytag.settings.commands import REVERT, RevertOptions
from polytag.settings.config import Config
from polytag.support import cli
from polytag.tools.parsing import parse


def main(argv: Sequence[str]) -> None:
    given = parse(REVERT, argv, __doc__)
    from polytag.tagger.model.versions import revert  # Slow to import.

    earlier, number = revert(model_dir := given[Config].model_dir, given[RevertOptions].to)
    if number is None:
        print(f"{model_dir} is the same as its version {earlier} already.")
    else:
        print(f"{model_dir} is version {earlier} again, as version {number}. `revert` undoes that.")


if __name__ == "__main__":
    sys.exit(cli.run(main))
