"""Converts images and their annotations to sharded TFRecords.

  polytag convert --images PHOTOS --labels tags.csv --output DATA/train --val_fraction 0.1

Without --labels, the sub-folders of --images are the classes, or its splits. It first says how it
understands the annotations, and --dry_run stops there. Run again, it continues.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass

from polytag.data_processing.conversion.converter import convert, outcome, preview, warn_of_losses
from polytag.data_processing.sources.annotations import NOWHERE, Annotations
from polytag.settings.command_flags import CommandFlags
from polytag.support import cli
from polytag.support.buckets import locate
from polytag.support.errors import UsageError
from polytag.support.options import boolean, choice, integer, number, string
from polytag.tools.parsing import parse


@dataclass(frozen=True)
class Output:
    output: str = string("", "The split's folder, such as DATA/train or s3://BUCKET/DATA/train.")
    val_fraction: float = number(0.0, "Hold out this share as `val`, beside --output.", high=1)
    layout: str = choice("polytag", ("polytag", "mlimages"), "The layout of the records.")
    shard_size: int = integer(0, "Images per shard; 0 chooses from 32 to 1024.")
    task_index: int = integer(0, "This machine's number in a job array, from 0.")
    task_count: int = integer(1, "The number of machines in the job array.", low=1)
    overwrite: bool = boolean("Replace records that are already in the output.")


_HELPS = {"classes": "A class list. Unset: that of a split beside --output, or the labels' own."}


def main(argv: Sequence[str]) -> None:
    given = parse(CommandFlags([Output, Annotations], helps=_HELPS), argv, __doc__)
    annotations, settings = given[Annotations], dict(vars(given[Output]))
    if not ((output := settings.pop("output")) or annotations.dry_run):
        raise UsageError("give --output; --help explains the flags")
    if not annotations.has_images:
        raise UsageError("give --images; --help explains the flags")
    conversion = annotations.conversion(locate(output) if output else NOWHERE / "train", **settings)
    if annotations.dry_run:
        print(*preview(*conversion), sep="\n")
        return
    for folder, manifest in (written := convert(*conversion)).items():
        print(f"{folder}: {outcome(manifest)}", flush=True)
    warn_of_losses(written)


if __name__ == "__main__":
    sys.exit(cli.run(main))
