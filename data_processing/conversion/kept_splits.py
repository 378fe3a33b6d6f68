"""The splits that the data already has: which there are, and which images go to each."""

import dataclasses
from pathlib import Path

import numpy as np

from polytag.data_processing.conversion.catalog import Catalog
from polytag.data_processing.conversion.settings import Conversion
from polytag.data_processing.readers.base import Reader
from polytag.data_processing.readers.split_names import SPLITS
from polytag.support.console import log
from polytag.support.errors import UserError, quoted


def _refuse_picture_folders(settings: Conversion, catalog: Catalog) -> None:
    root = settings.images.resolve()
    for folder in (each.resolve() for each in settings.folders if isinstance(each, Path)):
        if folder.is_relative_to(root) and catalog.has_images_in(
            folder.relative_to(root).as_posix()
        ):
            raise UserError(
                f"the records would go among the pictures in {folder}; put --output in a folder "
                "of its own, such as records/train"
            )


def refuse_mixed_splits(reader: Reader, catalog: Catalog) -> None:
    """Stops if the annotations have no splits, but their images lie in folders of splits."""
    found = [catalog.in_split_folders.get(name) for name in SPLITS]
    is_settled = reader.options.split_column or reader.options.format == "folders"
    if found[0] and (held_out := found[2] or found[1]) and not is_settled:
        flag = reader.flag_for_split_folders()
        keep = f"{flag} keeps the splits" if flag else "List each split in a file of its own"
        raise UserError(
            f"{reader.path}: the images lie in folders of splits, as {quoted(found[0])} and "
            f"{quoted(held_out)} do. {keep}, or --split_column=none takes all together"
        )


def kept_splits(settings: Conversion, catalog: Catalog) -> tuple[Conversion, dict[str, np.ndarray]]:
    """The settings with their splits, and a mask over the items for each that is written."""
    count, example = catalog.in_several_splits()
    if count:
        log.warning(
            "%d images, such as %s, are in several splits; each goes to the most held out one",
            *(count, quoted(example)),
        )
    numbers = catalog.splits()
    masks = {name: numbers == at for at, name in enumerate(SPLITS) if (numbers == at).any()}
    if settings.only_split:
        name = list(masks)[-1] if settings.only_split == "last" else settings.only_split
        if name not in masks:
            raise UserError(f"the data has no split {name}, only {', '.join(masks)}")
        log.info("taking only the split %s", name)
        return settings, {"train": masks[name]}
    if list(masks) == ["train"]:
        return settings, masks
    if settings.val_fraction and ("val" in masks or "train" not in masks):
        raise UserError(
            f"the data has the splits {', '.join(masks)}, so --val_fraction cannot make `val` from "
            "`train`; leave it out, or give --split_column=none"
        )
    settings = dataclasses.replace(settings, splits=tuple(masks))
    _refuse_picture_folders(settings, catalog)
    return settings, masks
