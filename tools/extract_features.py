"""Writes the pooled features of images.

  polytag extract_features --model_dir MODEL --images PHOTOS --result features.npy

An .npy result has a row per image, and features.names.txt beside it names them. Any other
result gets ML-Images' lines: the path, the label if the list has one, and the values.
Run again after a kill, it continues.
"""

import sys
from collections.abc import Sequence

from polytag.settings.commands import EXTRACT_FEATURES, JobOptions
from polytag.settings.config import Config
from polytag.support import cli
from polytag.tagger.inference.feature_files import feature_format
from polytag.tagger.inference.result_files import ResultWriter
from polytag.tools.parsing import parse_for_pictures


def main(argv: Sequence[str]) -> None:
    given = parse_for_pictures(EXTRACT_FEATURES, argv, __doc__)
    ResultWriter(given[Config], given[JobOptions], feature_format(given[JobOptions])).run()


if __name__ == "__main__":
    sys.exit(cli.run(main))
