"""Chooses black and white for a collection that fills little of its type, as 12 bits do."""

import math
import struct

import numpy as np

from polytag.data_processing.images.files import check_pixels
from polytag.data_processing.images.formats import open_picture, viewable
from polytag.data_processing.images.pixel_range import (
    DeepPicture,
    PixelRange,
    extent,
    is_shown_badly,
    rounded_out,
    type_white,
)

_FORM = struct.Struct("<3d")
_SATURATED = 65535  # Hot pixels and "no data" have this value, in data of any depth.


def measure_range(data: bytes) -> bytes | None:
    """Returns what `collection_range` needs, or None for a bad or an eight-bit picture."""
    try:
        check_pixels(picture := open_picture(viewable(data)))
        if (white := type_white(picture)) is None:
            return None
        parts = DeepPicture(picture, data).finite_values()
        return _FORM.pack(white, *extent(part[part != _SATURATED] for part in parts))
    except MemoryError:
        raise
    except Exception:  # `clean_image` gives the reason.
        return None


def collection_range(measures: list[bytes]) -> PixelRange | None:
    """Returns None if the type's own range shows the pictures well, or their types differ."""
    whites, *ends = np.frombuffer(b"".join(measures), "<f8").reshape(-1, 3).T
    low, high = found = extent(ends)
    if len(set(whites)) != 1 or low == high or not is_shown_badly(found, whites[0]):
        return None
    if low >= 0 and high > 1 and high - low >= high / 2:  # Such data has a depth in bits.
        return 0.0, 2.0 ** math.ceil(math.log2(high + 1)) - 1
    return rounded_out(low, high)
