"""Tags images, or boxes within them.

  polytag predict --model_dir MODEL --images PHOTOS --result tags.jsonl
  polytag predict --model_dir MODEL --images LIBRARY --xmp
  polytag predict --model_dir MODEL --images UNLABELLED --uncertain 200 --result to_label.csv

By default a tag is listed if it reaches the threshold tuned for its class; a model without
thresholds lists the top five. Run again after a kill, it continues.
"""

import sys
from collections.abc import Sequence

from polytag.data_processing.sources.pictures import find_pictures, library_pictures
from polytag.settings.commands import PREDICT, JobOptions, TagOptions
from polytag.settings.config import Config
from polytag.support import cli
from polytag.support.errors import UsageError
from polytag.tagger.inference.result_files import ResultFormat, ResultWriter
from polytag.tagger.inference.tag_files import TagFile
from polytag.tools.parsing import parse_for_pictures


def main(argv: Sequence[str]) -> None:
    given = parse_for_pictures(PREDICT, argv, __doc__)
    job, options = given[JobOptions], given[TagOptions]
    if not (job.result or options.xmp):
        raise UsageError("give --result, or --xmp; --help explains the flags")
    form: ResultFormat = TagFile(job, options)
    if options.uncertain:
        from polytag.tagger.evaluate.sheet_to_label import SheetToLabel  # Slow to import.

        form = SheetToLabel(job, options)
    elif options.xmp:
        from polytag.tagger.inference.sidecar_files import SidecarFiles

        form = SidecarFiles(job, options)
    find = library_pictures if options.xmp else find_pictures
    ResultWriter(given[Config], job, form, find).run([options.dictionary])


if __name__ == "__main__":
    sys.exit(cli.run(main))
