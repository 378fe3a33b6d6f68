"""Converts images and their annotations to sharded TFRecords.

  polytag convert --images PHOTOS --labels tags.csv --output DATA/train --val_fraction 0.1

Without --labels, the sub-folders of --images are the classes. Run again, it continues.
"""

import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl import flags

from polytag.data_processing.conversion.converter import convert
from polytag.data_processing.conversion.settings import Conversion
from polytag.data_processing.readers import READERS, detect_format
from polytag.data_processing.readers.base import Reader
from polytag.data_processing.readers.class_lists import read_class_list
from polytag.data_processing.readers.read_options import ReadOptions
from polytag.data_processing.readers.text import TextFile
from polytag.data_processing.records.manifest import REJECTED
from polytag.support import cli
from polytag.support.console import log
from polytag.support.files import existing_folder
from polytag.support.limits import MAX_CLASSES


def define_flags() -> flags.FlagValues:
    values = flags.FlagValues()
    add = cli.Definer(values)
    add.text("images", "The folder that the listed names are relative to, or an .npz file.")
    add.text("labels", "An annotation file, or a folder of lists or of VOC files.")
    add.text("output", "The split's folder, such as DATA/train.")
    add.text("classes", "A class list. Unset: that of a split beside --output, or the labels' own.")
    add.integer(
        "class_num", 0, "The number of classes, for lists of bare indices.", high=MAX_CLASSES
    )
    add.choice("format", None, list(READERS), "The annotations' format. Unset: detected.")
    add.text("encoding", "The text encoding. Unset: Unicode, or else Windows-1252.")
    add.text("image_column", "The column of image names. Unset: detected.")
    add.text("tag_separator", "Between the tags of a cell: a character, `space` or `none`.")
    add.switch("expand_hierarchy", "Give each image the ancestors of its tags.")
    add.fraction(
        "val_fraction", 0.0, "Hold out this share of the images, as `val` beside --output."
    )
    add.text("group_column", "Rows with the same value here stay on one side of the split.")
    add.integer("seed", 1234, "Seeds the shuffle and the split.")
    add.text("tfds_name", "Convert this prepared TFDS data set.")
    add.text("tfds_data_dir", "Where TFDS keeps its data sets.")
    add.text("split", "The part of a TFDS data set or an .npz file. Unset: the output's name.")
    add.choice("layout", "polytag", ["polytag", "mlimages"], "The layout of the records.")
    add.integer("max_side", 0, "Shrink images to at most this many pixels a side; 0 keeps them.")
    add.fraction("max_rejected", 0.05, "Fail if more than this share of the images is unusable.")
    add.integer("shard_size", 0, "Images per shard; 0 chooses from 32 to 1024.")
    add.integer("workers", 0, "Processes; 0 uses every core.")
    add.integer("task_index", 0, "This machine's number in a job array, from 0.")
    add.integer("task_count", 1, "The number of machines in the job array.", low=1)
    add.switch("overwrite", "Replace records that are already in the output.")
    return values


def make_reader(values: flags.FlagValues) -> Reader:
    options = ReadOptions(
        values.encoding,
        values.group_column,
        values.image_column,
        values.tag_separator,
        tfds_data_dir=values.tfds_data_dir,
    )
    if values.classes:
        options.classes = read_class_list(TextFile(Path(values.classes), values.encoding))
    source = Path(values.tfds_name or values.labels or values.images).expanduser()
    if values.tfds_name:
        name = "tfds"
    elif not values.labels and source.suffix.lower() != ".npz":
        name = values.format or "folders"
    else:
        name = values.format or detect_format(source, options)
    log.info("reading %s in the format `%s`", source, name)
    options.split = values.split or Path(values.output).name
    if name == "tfds" and options.split == "val" and not values.split:
        options.split = "validation"
    return READERS.load(name)(source, options)


def main(argv: Sequence[str]) -> None:
    values = define_flags()
    cli.parse(values, argv, __doc__, required=["output"])
    if not (values.images or values.labels or values.tfds_name):
        raise cli.UsageError("give --images; --help explains the flags")
    if values.images and not values.images.lower().endswith(".npz"):
        existing_folder(values.images, "--images")
    reader = make_reader(values)
    if not values.images and not reader.holds_images:
        raise cli.UsageError("give --images, the folder that the listed names are relative to")
    chosen: dict[str, Any] = {
        field.name: values[field.name].value for field in dataclasses.fields(Conversion)
    }
    chosen |= {name: Path(chosen[name]).expanduser() for name in ("images", "output")}
    settings = Conversion(**chosen)
    for folder, manifest in zip(settings.folders, convert(settings, reader), strict=False):
        counts = manifest.counts
        print(
            f"{folder}: {counts['listed']} listed = {counts['kept']} kept + {counts['merged']} "
            f"merged + {counts['rejected']} rejected; {len(manifest.classes)} classes, "
            f"{sum(manifest.positives)} positives"
        )
        if counts["rejected"]:
            log.warning("%s gives the reason for each rejected image", folder / REJECTED)


if __name__ == "__main__":
    sys.exit(cli.run(main))
