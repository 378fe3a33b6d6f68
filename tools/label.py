"""Opens a page to label photos, while a model learns from each answer and chooses the next.

  polytag label --model_dir MODEL --images PHOTOS

MODEL may be new, or from `fit`. Each decision goes into its label store at once, and "Save model"
makes a version for `predict` and `export`. Ctrl-C ends it, and the same command goes on.
"""

import os
import sys
from collections.abc import Sequence

from polytag.settings.commands import LABEL, LabelOptions
from polytag.settings.config import Config
from polytag.support import cli
from polytag.support.extras import needing
from polytag.tools.parsing import parse


def main(argv: Sequence[str]) -> None:
    given = parse(LABEL, argv, __doc__)
    with needing("serve", "`polytag label`"):
        from polytag.tagger.server.labelling.running import label

    if not label(given[Config], given[LabelOptions], lambda url: print(f"open {url}", flush=True)):
        os._exit(0)  # Python would abort if it ended beneath a network that is still running.


if __name__ == "__main__":
    sys.exit(cli.run(main))
