"""Makes the most accurate tagger that the time allows, from images and their annotations.

  polytag fit --images PHOTOS --labels tags.csv --model_dir MODEL [--minutes 10]
  polytag fit --classes names.txt --model_dir MODEL

Without --labels, the sub-folders of --images are the classes. With only --classes, the names alone
make the model. Run again, it refits from cached features, and keeps the old model in
MODEL/previous.
"""

import sys
from collections.abc import Sequence

from polytag.data_processing.sources.annotations import Annotations
from polytag.settings.commands import FIT
from polytag.settings.config import Config
from polytag.support import cli
from polytag.support.errors import quoted
from polytag.tools.parsing import parse


def main(argv: Sequence[str]) -> None:
    given = parse(FIT, argv, __doc__)
    from polytag.tagger.fit.steps import fit, listed_classes  # Slow to import.

    if not (annotations := given[Annotations]).dry_run:
        print(*fit(given[Config], annotations).lines(), sep="\n")
    elif annotations.has_images:
        print(*annotations.preview("train"), sep="\n")
    else:
        names = listed_classes(annotations).names
        print(f"{len(names):,} classes, such as {quoted(names[:5], 200)}")


if __name__ == "__main__":
    sys.exit(cli.run(main))
