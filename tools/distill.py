"""Teaches what a model knows to a network that is small and fast enough for a phone or a browser.

  polytag distill --model_dir MODEL --output SMALL [--images MORE_PHOTOS] [--minutes 10]

The student learns from the model's own photos, and from those in --images, which need no labels. It
is a model folder like any other. After Ctrl-C or a kill, the same command goes on.
"""

import sys
from collections.abc import Sequence

from polytag.settings.commands import DISTILL, DistillOptions
from polytag.settings.config import Config
from polytag.support import cli
from polytag.support.process import load_tensorflow
from polytag.tools.parsing import parse


def main(argv: Sequence[str]) -> None:
    given = parse(DISTILL, argv, __doc__)
    load_tensorflow()
    from polytag.tagger.fit.distillation.steps import distill

    if result := distill(given[Config], given[DistillOptions]):
        print(*result.lines(), sep="\n")


if __name__ == "__main__":
    sys.exit(cli.run(main))
