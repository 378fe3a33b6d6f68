"""Draws where in a photo each of its tags is, and the most similar training photos.

polytag explain --model_dir MODEL --images photo.jpg --result why.png [--tag TAG]
"""

import sys
from collections.abc import Sequence

from polytag.settings.commands import EXPLAIN, ExplainOptions
from polytag.settings.config import Config
from polytag.support import cli
from polytag.tools.parsing import parse


def main(argv: Sequence[str]) -> None:
    given = parse(EXPLAIN, argv, __doc__)
    from polytag.tagger.evaluate.explanation import write_explanation  # Slow to import.

    found = write_explanation(given[Config], options := given[ExplainOptions])
    print(*found.lines(), f"wrote {options.result}", sep="\n")


if __name__ == "__main__":
    sys.exit(cli.run(main))
