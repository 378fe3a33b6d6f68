"""Converts images and their annotations to sharded TFRecords.

  polytag convert --images PHOTOS --labels tags.csv --output DATA/train --val_fraction 0.1

Without --labels, the sub-folders of --images are the classes, or its splits. It first says how it
understands the annotations, and --dry_run stops there. Run again, it continues.
"""

import sys
from collections.abc import Sequence

from absl import flags

from polytag.support import cli
from polytag.support.buckets import locate
from polytag.tools import reading


def define_flags() -> flags.FlagValues:
    values = flags.FlagValues()
    add = cli.Definer(values)
    add.text("output", "The split's folder, such as DATA/train or s3://BUCKET/DATA/train.")
    reading.define(values)
    values[
        "classes"
    ].help = "A class list. Unset: that of a split beside --output, or the labels' own."
    add.fraction(
        "val_fraction", 0.0, "Hold out this share of the images, as `val` beside --output."
    )
    add.choice("layout", "polytag", ["polytag", "mlimages"], "The layout of the records.")
    add.integer("shard_size", 0, "Images per shard; 0 chooses from 32 to 1024.")
    add.integer("task_index", 0, "This machine's number in a job array, from 0.")
    add.integer("task_count", 1, "The number of machines in the job array.", low=1)
    add.switch("overwrite", "Replace records that are already in the output.")
    return values


def main(argv: Sequence[str]) -> None:
    values = define_flags()
    cli.parse(values, argv, __doc__)
    if not (values.output or values.dry_run):
        raise cli.UsageError("give --output; --help explains the flags")
    if not reading.names_images(values):
        raise cli.UsageError("give --images; --help explains the flags")
    output = locate(values.output) if values.output else reading.NO_OUTPUT
    reading.report(reading.to_records(values, reading.make_reader(values, output), output))


if __name__ == "__main__":
    sys.exit(cli.run(main))
