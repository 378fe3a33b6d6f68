"""Writes a model folder's labels as a table, which `convert` and `fit` read as --labels.

  polytag export_labels --model_dir MODEL --output labels.csv

It has them as that version learned them: added, renamed and corrected, under the photos' present
names, and each with its origin and time.
"""

import sys
from collections.abc import Sequence

from polytag.settings.commands import EXPORT_LABELS, LabelsOptions
from polytag.settings.config import Config
from polytag.support import cli
from polytag.tools.parsing import parse


def main(argv: Sequence[str]) -> None:
    given = parse(EXPORT_LABELS, argv, __doc__)
    from polytag.tagger.model.label_table import export_labels  # Slow to import.

    images = export_labels(given[Config].model_dir, output := given[LabelsOptions].output)
    print(f"wrote the labels of {images:,} images to {output}", file=sys.stderr)


if __name__ == "__main__":
    sys.exit(cli.run(main))
