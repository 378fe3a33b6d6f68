"""Writes one HTML page of a model's errors, and beside it a CSV of likely wrong labels.

polytag report --model_dir MODEL --data_dir DATA --output report.html
polytag report --model_dir MODEL --images PHOTOS --labels test.csv --output report.html

A model from `fit` needs no data: it has out-of-fold scores of its training photos.
"""

import sys
from collections.abc import Sequence

from polytag.data_processing.sources.annotations import Annotations
from polytag.settings.commands import REPORT, ReportOptions
from polytag.settings.config import Config
from polytag.support import cli
from polytag.support.process import load_tensorflow
from polytag.tools.parsing import parse


def main(argv: Sequence[str]) -> None:
    given = parse(REPORT, argv, __doc__)
    load_tensorflow()
    from polytag.tagger.evaluate.report import write_report

    paths = write_report(given[Config], given[Annotations], given[ReportOptions])
    # A page that comes alone went to a device, which may be standard output.
    print("wrote", " and ".join(map(str, paths)), file=sys.stdout if paths[1:] else sys.stderr)


if __name__ == "__main__":
    sys.exit(cli.run(main))
