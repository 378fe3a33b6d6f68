"""Brings pictures of more than eight bits to eight, and notices when that hides their content."""

import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from polytag.data_processing.images.formats import open_picture
from polytag.support.console import log
from polytag.support.errors import UsageError

PixelRange = tuple[float, float]  # The values that become black and white.
# Of pictures that eight bits show badly: the first one's name, their number, and their range.
Doubt = tuple[str, int, float, float]
Box = tuple[int, int, int, int]
_BITS_PER_SAMPLE, _PIXELS_AT_A_TIME = 258, 1 << 20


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


def _bands(picture: Image.Image) -> Iterator[Box]:
    (width, height), rows = picture.size, max(1, _PIXELS_AT_A_TIME // picture.width)
    return ((0, top, width, min(top + rows, height)) for top in range(0, height, rows))


def in_bands(picture: Image.Image, make: Callable[[Box], Image.Image]) -> Image.Image:
    """Makes a picture of the same size band by band, which needs no whole copies on the way."""
    whole = None
    for box in _bands(picture):
        band = make(box)
        whole = whole or Image.new(band.mode, picture.size)
        whole.paste(band, box)
    assert whole
    return whole


def _low_bytes(data: bytes) -> Image.Image:
    """Pillow keeps the high byte of 16-bit colour. Told the wrong byte order, it keeps the low."""
    picture: Any = open_picture(data)
    opposite = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
    if _raw_mode(picture.tile[0]) == "LA;16B":  # Its four bytes are high and low grey, and alpha.
        picture.tile = [tile._replace(args="RGBA") for tile in picture.tile]
        return picture.getchannel(1)
    for place, tile in enumerate(picture.tile):
        mode = _raw_mode(tile)[:-1] + opposite[_raw_mode(tile)[-1]]
        arguments = (mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode
        picture.tile[place] = tile._replace(args=arguments)
    return picture


def type_white(picture: Image.Image) -> float | None:
    """Returns the white of a just opened picture's type, or None if that has at most eight bits."""
    if picture.mode.startswith("I"):
        twelve = picture.format == "TIFF" and picture.getexif().get(_BITS_PER_SAMPLE) == 12
        return 4095.0 if twelve else 65535.0
    tiles = getattr(picture, "tile", None)
    is_deep = tiles and picture.mode in ("RGB", "RGBA") and ";16" in _raw_mode(tiles[0])
    if is_deep and picture.format in ("PNG", "TIFF"):  # In a BMP, 16 bits are a whole pixel's.
        return 65535.0
    return 1.0 if picture.mode == "F" else None


class DeepPicture:
    """Gives the values of a picture of more than eight bits, which was opened from `data`."""

    def __init__(self, picture: Image.Image, data: bytes) -> None:
        picture.load()  # A TIFF is turned upright by that.
        self._picture, self.is_colour = picture, picture.mode in ("RGB", "RGBA")
        self._low = _low_bytes(data) if self.is_colour else None

    def _values(self, box: Box) -> np.ndarray:
        values = np.asarray(self._picture.crop(box))
        if self._low is None:
            return values
        low = np.atleast_3d(np.asarray(self._low.crop(box)))
        return values[..., :3].astype(np.uint16) << 8 | low[..., :3]

    def finite_values(self) -> Iterator[np.ndarray]:
        for values in map(self._values, _bands(self._picture)):
            yield values[np.isfinite(values)] if values.dtype.kind == "f" else values

    def scaled(self, used: PixelRange) -> Image.Image:
        def band(box: Box) -> Image.Image:
            levels = scaled(self._values(box), used)
            if self._picture.mode == "RGBA":
                levels = np.dstack([levels, np.asarray(self._picture.crop(box))[..., 3]])
            return Image.fromarray(levels)

        found = in_bands(self._picture, band)  # It is still to be turned upright.
        found.info = {k: v for k, v in self._picture.info.items() if k != "transparency"}
        return found


def extent(parts: Iterable[np.ndarray]) -> PixelRange:
    """Returns the lowest and the highest value, or zeros if there is none."""
    ends = [float(end) for part in parts if part.size for end in (part.min(), part.max())]
    return min(ends, default=0.0), max(ends, default=0.0)


def is_shown_badly(found: PixelRange, white: float) -> bool:
    """Says whether such values come out dark, flat or clipped on the range of their type."""
    low, high = found
    return any(found) and (low < 0 or not white / 4 < high <= white or 0 < high - low < white / 16)


def _is_missed(deep: DeepPicture, chosen: PixelRange) -> bool:
    """A window is meant to clip, but not nearly everything."""
    counts = [((v < chosen[0]).sum(), (v > chosen[1]).sum(), v.size) for v in deep.finite_values()]
    *outside, total = np.sum(counts, 0)
    return max(outside) > 0.9 * total


def eight_bits(
    picture: Image.Image, data: bytes, chosen: PixelRange | None
) -> tuple[Image.Image, PixelRange | None]:
    """Takes a picture just opened from `data`. Also returns its range, if that is worth a warning.

    A picture that Pillow already shows right comes back as the same object.
    """
    if (white := type_white(picture)) is None:
        return picture, None
    found = extent((deep := DeepPicture(picture, data)).finite_values())
    if chosen:
        return deep.scaled(chosen), found if any(found) and _is_missed(deep, chosen) else None
    doubt = found if is_shown_badly(found, white) else None
    used = 0.0, 255.0 if white == 1 and found[1] > 1 else white
    return picture if deep.is_colour else deep.scaled(used), doubt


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
        *(count, name, fate, *found, as_flag(rounded_out(*found))),
    )


def rounded_out(low: float, high: float) -> PixelRange:
    """Short numbers around these, which are never equal."""
    if low == high:
        low, high = min(low, 0), max(high, 0)
    unit = 1.0 if high - low >= 100 else 10.0 ** math.floor(math.log10((high - low) / 100))
    return math.floor(low / unit) * unit, math.ceil(high / unit) * unit
