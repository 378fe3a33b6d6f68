"""What a new split takes from the one beside it, so that the two fit together."""

import contextlib
import dataclasses

from polytag.data_processing.conversion.settings import Conversion
from polytag.data_processing.pixel_range import as_flag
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


def _sibling(settings: Conversion) -> tuple[Manifest, str] | None:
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


def inherit(settings: Conversion, reader: Reader, writes_several: bool) -> tuple[Conversion, str]:
    """Gives the reader the classes. Returns the settings, and where stated classes are from."""
    origin = "--classes"
    if sibling := _sibling(dataclasses.replace(settings, splits=SPLITS * writes_several)):
        other, beside = sibling
        if reader.options.classes is None:
            names = other.classes, other.class_ids, other.parents, other.named
            reader.options.classes = ClassList(*names)
            origin = f"{beside} (a split beside the output; give both the same --classes)"
            log.info("using the classes of %s", beside)
        if other.pixel_range and not settings.pixel_range:
            settings = dataclasses.replace(settings, pixel_range=other.pixel_range)
            log.info("using %s, as %s does", as_flag(other.pixel_range), beside)
    reader.options.pixel_range = settings.pixel_range
    return settings, origin
