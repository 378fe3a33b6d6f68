"""Conversion from Python."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from polytag.data_processing.conversion.converter import convert
from polytag.data_processing.conversion.settings import Conversion
from polytag.data_processing.readers.arrays import ArrayReader
from polytag.data_processing.readers.class_lists import ClassList, distinct
from polytag.support.buckets import locate
from polytag.support.console import messages_shown
from polytag.support.limits import libraries_widened


@messages_shown()
@libraries_widened()
def convert_arrays(
    images: Any,
    labels: Any,
    output: str | Path,
    *,
    classes: Sequence[str] | None = None,
    val_fraction: float = 0.0,
    seed: int = 1234,
    overwrite: bool = False,
) -> None:
    """Stores images (N x H x W, or with 1 or 3 channels) losslessly as the split `output`.

    `labels` are N class indices, or N x classes values: 0 to 1, or -1 for unknown.
    """
    reader = ArrayReader(Path("arrays"), arrays={"images": images, "labels": labels})
    if classes is not None:
        names = [str(name) for name in classes]
        reader.options.classes = ClassList(distinct(names, [str(i) for i in range(len(names))]))
    convert(
        Conversion(locate(output), val_fraction=val_fraction, seed=seed, overwrite=overwrite),
        reader,
    )
