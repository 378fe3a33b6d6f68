"""What a new split takes from the one beside it, so that the two fit together."""

import contextlib
import dataclasses
from typing import NamedTuple

from polytag.data_processing.conversion.settings import Conversion
from polytag.data_processing.images.pixel_range import as_flag
from polytag.data_processing.readers.base import Reader
from polytag.data_processing.readers.class_lists import ClassList
from polytag.data_processing.readers.split_names import SPLITS
from polytag.data_processing.records.manifest import (
    Manifest,
    read_manifest,
)
from polytag.support.console import log
from polytag.support.errors import UserError
from polytag.support.files import entries


def _existing_split(settings: Conversion) -> tuple[Manifest, str] | None:
    """A split beside the output: `train`, if there are several."""
    if settings.stands_alone:
        return None
    own = [folder.resolve() for folder in settings.folders]
    beside = sorted(entries(own[0].parent).items(), key=lambda pair: (pair[0] != "train", pair[0]))
    for _, folder in beside:
        if folder.resolve() in own or folder.is_file():
            continue
        # Other programs write files of that name too.
        with contextlib.suppress(UserError, OSError):
            return read_manifest(folder), str(folder)
    return None


class Inherited(NamedTuple):
    settings: Conversion
    origin: str  # Of the reader's classes, for messages.
    # With `--rename` or `--min_count`: the classes that those must lead to, and their folder.
    beside: tuple[ClassList, str] | None = None
    is_first: bool = True  # There is no split beside it.


def inherit(settings: Conversion, reader: Reader, writes_several: bool) -> Inherited:
    """Gives the reader the classes, unless the conversion changes them."""
    origin, final = "--classes", None
    if existing := _existing_split(dataclasses.replace(settings, splits=SPLITS * writes_several)):
        other, beside = existing
        names = other.classes, other.class_ids, other.parents, other.named, other.renumbered
        if settings.edits.change_classes:
            is_training = writes_several or settings.output.name == "train"
            final = None if is_training else (ClassList(*names), beside)
        elif reader.options.classes is None:
            reader.options.classes = ClassList(*names)
            same = "--classes, --rename and --min_count" if other.renumbered else "--classes"
            origin = f"{beside} (a split beside the output; give both the same {same})"
            log.info("using the classes of %s", beside)
        if other.pixel_range and not settings.pixel_range:
            settings = dataclasses.replace(settings, pixel_range=other.pixel_range)
            log.info("using %s, as %s does", as_flag(other.pixel_range), beside)
    reader.options.pixel_range = settings.pixel_range
    return Inherited(settings, origin, final, not existing)
