"""Where labelled images are and how to read them, for every command that takes some."""

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from polytag.data_processing.conversion.converter import preview
from polytag.data_processing.conversion.label_edits import LabelEdits
from polytag.data_processing.conversion.settings import Conversion
from polytag.data_processing.images.pixel_range import from_flag
from polytag.data_processing.readers import open_reader
from polytag.data_processing.readers.added import WithAdded
from polytag.data_processing.readers.base import Reader
from polytag.data_processing.readers.class_files import read_class_list
from polytag.data_processing.readers.class_lists import ClassList
from polytag.data_processing.readers.columns.cell_values import CellValues
from polytag.data_processing.readers.edit_files import read_corrections, read_renamings
from polytag.data_processing.readers.packed_pictures import pictures_root
from polytag.data_processing.readers.read_options import ReadOptions
from polytag.data_processing.readers.split_names import split_meant
from polytag.data_processing.readers.text import TextFile
from polytag.data_processing.sources.bucket_copies import local_copy
from polytag.support.archives import into_archives
from polytag.support.buckets import Location
from polytag.support.console import log
from polytag.support.errors import UsageError, UserError
from polytag.support.files import existing_folder
from polytag.support.limits import MAX_CLASSES
from polytag.support.options import (
    boolean,
    choice,
    comma_separated,
    integer,
    number,
    repeated,
    string,
)

PIXEL_RANGE = "LOW,HIGH: the values that become black and white, in pictures of more than 8 bits."
NOWHERE = Path(os.devnull)  # The folder of splits that are read but not written.
_HOLD_IMAGES = (".npz", ".parquet")
_EDITS = ("add_labels", "rename", "min_count", "corrections", "one_of")


def local_path(path: str, flag: str) -> Path:
    return into_archives(Path(local_copy(path, flag)).expanduser())


class Openable(Protocol):
    def open(self, options: ReadOptions) -> tuple[str, Reader]:
        """Returns the format's name and the reader, as `open_reader` does."""


@dataclass(frozen=True)
class Annotations:
    # fmt: off
    images: str = string("",
        "The folder or archive that the listed names are relative to, or a Parquet or .npz file.")
    labels: str = string("", "An annotation file or a folder of them. Unset: what --images holds.")
    classes: str = string("", "A class list. Unset: the labels' own.")
    class_num: int = integer(0, high=MAX_CLASSES,
        help="The number of classes, for lists of bare indices.")
    format: str | None = choice(None, "polytag.data_processing.readers:READERS",
        help="The annotations' format. Unset: detected.")
    encoding: str = string("", "The text encoding. Unset: Unicode, or else Windows-1252.")
    sheet: str = string("", "The sheet of a workbook. Unset: the first that holds a table.")
    image_column: str = string("", "The column of image names, or several. Unset: detected.")
    label_columns: str = comma_separated("The columns that hold labels: titles, dotted JSON paths, "
        "or positions from 1 such as 2,5-9 or 3-. Unset: detected.")
    value_column: str = string("", "The column with the confidence of each row's tags, or `none`.")
    split_column: str = string("", "The column that says train, val or test, or `none`.")
    cell_values: str = comma_separated(
        "What cells mean, such as -1=no,blank=no,x=yes,0=unknown or 2=test.")
    image_ending: str = string("", "The file ending to take where a name fits several files.")
    tag_separator: str = string("", "Between the tags of a cell: a character, `space` or `none`.")
    expand_hierarchy: bool = boolean("Give each image the ancestors of its tags.")
    add_labels: Sequence[str] = repeated(
        "Further annotations of training images, such as a filled-in sheet.")
    rename: str = string("", "A table of old,new: the same new name merges tags, none drops one.")
    min_count: int = integer(0, "Drop the tags that fewer training images have.")
    corrections: Sequence[str] = repeated(
        "A table of name,class,value, as the report saves it; applied last.")
    one_of: Sequence[str] = repeated("Tags of which each image has exactly one, such as A,B,C. "
        "Columns with one value a row are such groups too, unless one value is `none`.")
    group_column: str = string("", "Rows with the same value here are held out together.")
    seed: int = integer(1234, "Seeds the shuffle and the split.")
    tfds_name: str = string("", "Read this prepared TFDS data set.")
    tfds_data_dir: str = string("", "Where TFDS keeps its data sets.")
    split: str = string("", "The one split to read. Unset: all that the labels have, or, of a TFDS "
        "data set or an .npz file, the output's name.")
    max_side: int = integer(0, "Shrink images to at most this many pixels a side; 0 keeps them.")
    pixel_range: str = comma_separated(f"{PIXEL_RANGE} Unset: taken from the pictures.")
    max_rejected: float = number(0.05, high=1,
        help="Fail if more than this share of the images is unusable.")
    dry_run: bool = boolean("Only say how the annotations are understood, and write nothing.")
    workers: int = integer(0, "Processes; 0 uses every core.")
    # fmt: on
    # Python may give these in place of the files `labels` and `classes`.
    in_memory: Openable | None = None
    listed_classes: ClassList | None = None

    @property
    def has_images(self) -> bool:
        return bool(self.images or self.labels or self.tfds_name or self.in_memory)

    @property
    def input_files(self) -> list[str]:
        """No output may replace one of these."""
        return [self.labels, self.classes, self.rename, *self.corrections, *self.add_labels]

    def refuse_edits(self, why: str, but: str = "") -> None:
        if names := [name for name in _EDITS if name != but and getattr(self, name)]:
            raise UsageError(f"--{names[0]} is for --images and their annotations; {why}")

    def class_list(self) -> ClassList | None:
        if self.classes:
            return read_class_list(TextFile(local_path(self.classes, "--classes"), self.encoding))
        return self.listed_classes

    def edits(self) -> LabelEdits:
        files = (local_path(path, "--corrections") for path in self.corrections)
        return LabelEdits(
            read_renamings(local_path(self.rename, "--rename"), self.encoding)
            if self.rename
            else (),
            self.min_count,
            [row for path in files for row in read_corrections(path, self.encoding)],
            self.one_of,
        )

    def _filled(self, kind: Any, **stated: Any) -> Any:
        """Makes a dataclass whose other fields take the options of their names."""
        names = {item.name for item in dataclasses.fields(kind)}
        shared = {name: value for name, value in vars(self).items() if name in names}
        return kind(**shared | {"pixel_range": from_flag(self.pixel_range)} | stated)

    def images_root(self) -> Path:
        """Returns what the images' names are relative to."""
        path = local_path(self.images, "--images")
        return pictures_root(path, unwraps=True) if self.images else path

    def _reader(self, split: str) -> Reader:
        images = self.images_root()
        if self.images and not (images.is_dir() or self.images.lower().endswith(_HOLD_IMAGES)):
            existing_folder(images, "--images")
        try:
            cell_values = CellValues.parse(self.cell_values)
        except UserError as error:
            raise UsageError(str(error)) from None
        stated = {"classes": (classes := self.class_list()), "classes_are_stated": bool(classes)}
        options = self._filled(ReadOptions, images=images, cell_values=cell_values, **stated)
        options.split = self.split or split
        if self.in_memory:
            name, reader = self.in_memory.open(options)
        elif self.tfds_name:
            name, reader = open_reader(Path(self.tfds_name).expanduser(), options, "tfds")
        else:
            # Slow to import, and every command's flags need this module.
            from polytag.data_processing.readers.library_detection import is_a_library

            is_apart = self.labels not in ("", self.images)
            source = local_path(self.labels, "--labels") if is_apart else images
            is_open = not (self.format or self.labels) and source.is_dir()
            form = "xmp" if is_open and is_a_library(source, options) else self.format
            name, reader = open_reader(source, options, form, of_pictures=not self.labels)
        log.info("reading %s in the format `%s`", reader.path, name)
        if name == "tfds" and options.split == "val" and not self.split:
            options.split = "validation"
        for flag in ("label_columns", "value_column", "split_column", "group_column"):
            if getattr(self, flag) not in ("", "none") and not reader.has_columns:
                raise UserError(f"--{flag} needs a table or JSON Lines, which {reader.path} is not")
        if not (self.images or self.in_memory or reader.holds_images):
            raise UsageError("give --images, the folder that the listed names are relative to")
        added = [local_path(path, "--add_labels") for path in self.add_labels]
        return WithAdded(reader, added) if added else reader

    def conversion(self, output: Location, **fixed: Any) -> tuple[Conversion, Reader]:
        """Returns the arguments of `convert`. `fixed` are further fields of the `Conversion`."""
        reader = self._reader(output.name)
        if self.split and reader.keeps_splits():
            fixed["only_split"] = split_meant(self.split) or self.split
        places = {"images": reader.options.images, "output": output}
        return self._filled(Conversion, edits=self.edits(), **places, **fixed), reader

    def preview(self, split: str) -> list[str]:
        """Says how the annotations are understood, without reading an image."""
        return preview(*self.conversion(NOWHERE / split))
