"""Brings pictures of more than eight bits to eight, and notices when that hides their content."""

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from polytag.data_processing.images.formats import open_picture
from polytag.support.console import log
from polytag.support.errors import UsageError

PixelRange = tuple[float, float]  # The values that become black and white.
# Of pictures that eight bits show badly: the first one's name, their number, and their range.
Doubt = tuple[str, int, float, float]
_BITS_PER_SAMPLE = 258


def checked_range(stored: Any) -> PixelRange | None:
    """From a list of two numbers, or None. Raises ValueError for anything else."""
    if stored is None:
        return None
    pair = isinstance(stored, list | tuple) and len(stored) == 2
    numbers = pair and all(isinstance(v, int | float) and math.isfinite(v) for v in stored)
    if not (numbers and stored[0] < stored[1]):
        raise ValueError("a pixel range is two numbers, of which the first is the lower")
    return float(stored[0]), float(stored[1])


def stored_pixel_range(description: Mapping[str, Any]) -> PixelRange | None:
    """That of a model's description. Raises ValueError if it is not sound."""
    images = description.get("preprocessing")
    return checked_range(images.get("pixel_range") if isinstance(images, dict) else None)


def from_flag(text: str) -> PixelRange | None:
    try:
        return checked_range([float(part) for part in text.split(",")] if text else None)
    except ValueError:
        raise UsageError(
            f"--pixel_range={text} must be LOW,HIGH with LOW below HIGH, such as 0,4095"
        ) from None


def as_flag(chosen: PixelRange | None) -> str:
    return f"--pixel_range={chosen[0]:.10g},{chosen[1]:.10g}" if chosen else "no --pixel_range"


def scaled(values: np.ndarray, chosen: PixelRange) -> np.ndarray:
    low, high = chosen
    levels = np.nan_to_num((values.astype(np.float32) - low) / ((high - low) / 255))
    return levels.round().clip(0, 255).astype(np.uint8)


def _raw_mode(tile: Any) -> str:
    mode = tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args
    return mode if isinstance(mode, str) else ""


def _upright(picture: Image.Image) -> np.ndarray:
    picture.load()
    return np.asarray(ImageOps.exif_transpose(picture) or picture)


def _low_bytes(data: bytes) -> np.ndarray:
    """Pillow keeps the high byte of 16-bit colour. Told the wrong byte order, it keeps the low."""
    picture: Any = open_picture(data)
    opposite = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
    if _raw_mode(picture.tile[0]) == "LA;16B":  # Its four bytes are high and low grey, and alpha.
        picture.tile = [tile._replace(args="RGBA") for tile in picture.tile]
        return _upright(picture)[..., [1, 1, 1]]
    for place, tile in enumerate(picture.tile):
        mode = _raw_mode(tile)[:-1] + opposite[_raw_mode(tile)[-1]]
        arguments = (mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode
        picture.tile[place] = tile._replace(args=arguments)
    return _upright(picture)[..., :3]


def _doubt(values: np.ndarray, used: PixelRange, stated: bool) -> PixelRange | None:
    """The values' own range, if `used` makes the picture dark, flat or clipped."""
    finite = values[np.isfinite(values)] if values.dtype.kind == "f" else values
    if not finite.any():
        return None
    (black, white), low, high = used, float(finite.min()), float(finite.max())
    if stated:  # A window is meant to clip, but not nearly everything.
        doubtful = max((finite < black).mean(), (finite > white).mean()) > 0.9
    else:
        doubtful = low < black or not white / 4 < high <= white or 0 < high - low < white / 16
    return (low, high) if doubtful else None


def eight_bits(
    picture: Image.Image, data: bytes, chosen: PixelRange | None
) -> tuple[Image.Image, PixelRange | None]:
    """Takes a picture just opened from `data`. Also returns its range, if that is worth a warning.

    A picture that Pillow already shows right comes back as the same object.
    """
    tiles = getattr(picture, "tile", None)
    if picture.mode.startswith("I") or picture.mode == "F":
        twelve = picture.format == "TIFF" and picture.getexif().get(_BITS_PER_SAMPLE) == 12
        values, white = _upright(picture), 1.0 if picture.mode == "F" else 65535.0
        used = chosen or (0.0, 4095.0 if twelve else white)
        doubt = _doubt(values, used, bool(chosen))
        if not chosen and picture.mode == "F" and (values > 1).any():
            used = 0.0, 255.0
        return Image.fromarray(scaled(values, used)), doubt
    if not (tiles and picture.mode in ("RGB", "RGBA") and ";16" in _raw_mode(tiles[0])):
        return picture, None
    if picture.format not in ("PNG", "TIFF"):  # In a BMP, 16 bits are those of a whole pixel.
        return picture, None
    channels = _upright(picture)
    if not chosen and channels[..., :3].max() >= 64 and np.ptp(channels[..., :3]) > 16:
        return picture, None
    values = channels[..., :3].astype(np.uint16) << 8 | _low_bytes(data)
    if chosen:
        picture = Image.fromarray(np.dstack([scaled(values, chosen), channels[..., 3:]]))
    return picture, _doubt(values, chosen or (0.0, 65535.0), bool(chosen))


def joined_doubts(doubts: Sequence[Doubt]) -> Doubt:
    names, counts, lows, highs = zip(*doubts, strict=True)
    return names[0], sum(counts), min(lows), max(highs)


def warn_of_doubts(doubts: Sequence[Doubt], chosen: PixelRange | None) -> None:
    if not doubts:
        return
    name, count, *found = joined_doubts(doubts)
    fate = f"lie almost wholly outside {as_flag(chosen)}" if chosen else "come out dark or clipped"
    log.warning(
        "%d pictures of more than 8 bits, such as %s, %s: their values run from %.10g to %.10g. "
        "Say which values are black and white, as in %s",
        *(count, name, fate, *found, as_flag(_rounded_out(*found))),
    )


def _rounded_out(low: float, high: float) -> PixelRange:
    """Short numbers around these, which are never equal."""
    if low == high:
        low, high = min(low, 0), max(high, 0)
    unit = 1.0 if high - low >= 100 else 10.0 ** math.floor(math.log10((high - low) / 100))
    return math.floor(low / unit) * unit, math.ceil(high / unit) * unit
