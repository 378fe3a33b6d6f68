"""The flags that say how to read images and labels, for `convert`, `fit` and `evaluate`."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from absl import flags

from polytag.data_processing.conversion.converter import convert
from polytag.data_processing.conversion.label_edits import LabelEdits
from polytag.data_processing.conversion.settings import Conversion
from polytag.data_processing.images.pixel_range import PixelRange, checked_range
from polytag.data_processing.readers import READERS, open_reader
from polytag.data_processing.readers.added import WithAdded
from polytag.data_processing.readers.base import Reader
from polytag.data_processing.readers.class_files import read_class_list
from polytag.data_processing.readers.columns.cell_values import CellValues
from polytag.data_processing.readers.edit_files import read_corrections, read_renamings
from polytag.data_processing.readers.read_options import ReadOptions
from polytag.data_processing.readers.split_names import split_meant
from polytag.data_processing.readers.text import TextFile
from polytag.data_processing.records.manifest import REJECTED, Manifest
from polytag.data_processing.sources.bucket_copies import local_copy
from polytag.support import cli
from polytag.support.buckets import Location
from polytag.support.console import log
from polytag.support.errors import UserError
from polytag.support.files import existing_folder
from polytag.support.limits import MAX_CLASSES

NO_OUTPUT = Path(os.devnull, "train")  # For a dry run: no split lies beside it.


def define_pixel_range(add: cli.Definer, unset: str) -> None:
    about = "LOW,HIGH: the values that become black and white, in pictures of more than 8 bits."
    add.text("pixel_range", f"{about} Unset: {unset}.")


def pixel_range(values: flags.FlagValues) -> PixelRange | None:
    text = values.pixel_range
    try:
        return checked_range([float(part) for part in text.split(",")] if text else None)
    except ValueError:
        raise cli.UsageError(
            f"--pixel_range={text} must be LOW,HIGH with LOW below HIGH, such as 0,4095"
        ) from None


def define(values: flags.FlagValues) -> None:
    add = cli.Definer(values)
    add.text("images", "The folder that the listed names are relative to, or an .npz file.")
    add.text("labels", "An annotation file or a folder of them. Unset: what --images holds.")
    add.text("classes", "A class list. Unset: the labels' own.")
    add.integer(
        "class_num", 0, "The number of classes, for lists of bare indices.", high=MAX_CLASSES
    )
    add.choice("format", None, list(READERS), "The annotations' format. Unset: detected.")
    add.text("encoding", "The text encoding. Unset: Unicode, or else Windows-1252.")
    add.text("sheet", "The sheet of a workbook. Unset: the first that holds a table.")
    add.text("image_column", "The column of image names. Unset: detected.")
    add.text(
        "label_columns",
        "The columns that hold labels: titles, dotted JSON paths, or positions from 1 such as "
        "2,5-9 or 3-. Unset: detected.",
    )
    add.text("value_column", "The column with the confidence of each row's tags, or `none`.")
    add.text("split_column", "The column that says train, val or test, or `none`.")
    add.text("cell_values", "What cells mean, such as -1=no,blank=no,x=yes,0=unknown or 2=test.")
    add.text("image_ending", "The file ending to take where a name fits several files.")
    add.text("tag_separator", "Between the tags of a cell: a character, `space` or `none`.")
    add.switch("expand_hierarchy", "Give each image the ancestors of its tags.")
    add.texts("add_labels", "Further annotations of training images, such as a filled-in sheet.")
    add.text("rename", "A table of old,new: the same new name merges tags, and none drops one.")
    add.integer("min_count", 0, "Drop the tags that fewer training images have.")
    add.texts("corrections", "A table of name,class,value, as the report saves it; applied last.")
    add.text("group_column", "Rows with the same value here are held out together.")
    add.integer("seed", 1234, "Seeds the shuffle and the split.")
    add.text("tfds_name", "Read this prepared TFDS data set.")
    add.text("tfds_data_dir", "Where TFDS keeps its data sets.")
    add.text(
        "split",
        "The one split to read. Unset: all that the labels have, or, of a TFDS data set or an .npz "
        "file, the output's name.",
    )
    add.integer("max_side", 0, "Shrink images to at most this many pixels a side; 0 keeps them.")
    define_pixel_range(add, "the whole range of their type")
    add.fraction("max_rejected", 0.05, "Fail if more than this share of the images is unusable.")
    add.switch("dry_run", "Only say how the annotations are understood, and write nothing.")
    add.integer("workers", 0, "Processes; 0 uses every core.")


def names_images(values: flags.FlagValues) -> bool:
    return bool(values.images or values.labels or values.tfds_name)


def _read_options(values: flags.FlagValues) -> ReadOptions:
    """Each field comes from the flag of its name."""
    names = (field.name for field in dataclasses.fields(ReadOptions))
    chosen: dict[str, Any] = {name: values[name].value for name in names if name in values}
    try:
        chosen["cell_values"] = CellValues.parse(values.cell_values)
    except UserError as error:
        raise cli.UsageError(str(error)) from None
    chosen |= {"images": Path(values.images).expanduser(), "pixel_range": pixel_range(values)}
    file = TextFile(Path(values.classes), values.encoding) if values.classes else None
    chosen |= {"classes": file and read_class_list(file), "classes_are_stated": bool(file)}
    return ReadOptions(**chosen)


def _local(path: str, flag: str) -> Path:
    return Path(local_copy(path, flag)).expanduser()


def label_edits(values: flags.FlagValues) -> LabelEdits:
    files = (_local(path, "--corrections") for path in values.corrections if path)
    renames = _local(values.rename, "--rename") if values.rename else None
    return LabelEdits(
        read_renamings(renames, values.encoding) if renames else (),
        values.min_count,
        [row for path in files for row in read_corrections(path, values.encoding)],
    )


def refuse_edits(values: flags.FlagValues, why: str, but: str = "") -> None:
    for name in ("add_labels", "rename", "min_count", "corrections"):
        if name != but and values[name].value:
            raise cli.UsageError(f"--{name} is for --images and their annotations; {why}")


def input_files(values: flags.FlagValues) -> list[str]:
    """Those that no output may replace."""
    return [values.labels, values.classes, values.rename, *values.corrections, *values.add_labels]


def make_reader(values: flags.FlagValues, output: Location) -> Reader:
    for name in ("images", "labels", "classes"):
        values[name].value = local_copy(str(values[name].value), f"--{name}")
    if values.images and not values.images.lower().endswith(".npz"):
        existing_folder(values.images, "--images")
    options = _read_options(values)
    source = Path(values.tfds_name or values.labels or values.images).expanduser()
    options.split = values.split or output.name
    name = "tfds" if values.tfds_name else values.format
    name, reader = open_reader(source, options, name, of_pictures=not values.labels)
    log.info("reading %s in the format `%s`", reader.path, name)
    if name == "tfds" and options.split == "val" and not values.split:
        options.split = "validation"
    for flag in ("label_columns", "value_column", "split_column", "group_column"):
        if values[flag].value not in ("", "none") and not reader.has_columns:
            raise UserError(f"--{flag} needs a table or JSON Lines, which {reader.path} is not")
    if not values.images and not reader.holds_images:
        raise cli.UsageError("give --images, the folder that the listed names are relative to")
    added = [_local(path, "--add_labels") for path in values.add_labels if path]
    return WithAdded(reader, added) if added else reader


def to_records(
    values: flags.FlagValues, reader: Reader, output: Location, **fixed: Any
) -> dict[Location, Manifest]:
    """Each field of `Conversion` comes from `fixed`, or else from the flag of its name, if any."""
    names = (field.name for field in dataclasses.fields(Conversion))
    chosen: dict[str, Any] = {name: values[name].value for name in names if name in values}
    chosen |= {"pixel_range": pixel_range(values), "edits": label_edits(values)}
    chosen |= fixed | {"images": Path(values.images).expanduser(), "output": output}
    if values.split and reader.keeps_splits():
        chosen["only_split"] = split_meant(values.split) or values.split
    return convert(Conversion(**chosen), reader)


def summary(manifest: Manifest) -> str:
    counts = manifest.counts
    return (
        f"{counts['listed']} listed = {counts['kept']} kept + {counts['merged']} merged + "
        f"{counts['rejected']} rejected; {len(manifest.classes)} classes, "
        f"{sum(manifest.positives)} positives"
    )


def report(written: dict[Location, Manifest]) -> None:
    for folder, manifest in written.items():
        print(f"{folder}: {summary(manifest)}", flush=True)
        if len(written) > 1 and not any(manifest.positives):
            log.warning("no image of %s has a tag", folder)
        if manifest.counts["rejected"]:
            log.warning("%s gives the reason for each rejected image", folder / REJECTED)
