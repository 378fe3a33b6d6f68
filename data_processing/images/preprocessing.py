"""Turns a picture into a model's input, in NumPy and Pillow.

`pipeline/preprocessing.py` makes the same inputs in TensorFlow. The arithmetic here follows it,
down to the use of float32, since a head can turn a level's difference into another score.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from PIL import Image

from polytag.data_processing.images.colour_profiles import Profile, in_srgb
from polytag.data_processing.images.pixel_range import PixelRange

CROP_FRACTION, CENTER_FRACTION = 0.8, 224 / 256
RATIOS = (1, 2, 4, 8)  # Those by which a JPEG decoder can shrink.
# TensorFlow decodes no more than 2^29 values. The decoder shrinks a larger JPEG, whatever `shrink`.
MOST_WHOLE_JPEG_PIXELS = ((1 << 29) - 1) // 3
GREY_WEIGHTS = (0.299, 0.587, 0.114)
_FILTERS = {"lanczos3": Image.Resampling.LANCZOS, "nearest": Image.Resampling.NEAREST}
CHOICES = {
    "channels": (1, 3),
    "resize": ("crop", "center", "squash", "pad"),
    "interpolation": ("bilinear", "bicubic", *_FILTERS),
    "shrink": ("blocks", "jpeg"),
}
# A `shrink` that no model is saved with: a JPEG by its decoder, and any other picture in blocks.
QUICKEST_SHRINK = "either"
_CENTRE = (0.5, 0.5)
_ROWS_AT_A_TIME = 256


@dataclass(frozen=True)
class Preprocessing:
    """The fields are those of the flags of the same names."""

    size: int
    channels: int = 3
    resize: str = "crop"
    interpolation: str = "bilinear"
    shrink: str = field(default="blocks", repr=False)
    colour_profiles: bool = True

    @property
    def applies_profiles(self) -> bool:
        """A grey model takes a JPEG's luma, to which an RGB profile does not apply."""
        return self.colour_profiles and self.channels == 3

    def description(self) -> dict[str, object]:
        """For model.json, in which the settings that its first version had go without saying."""
        return {name: v for name, v in vars(self).items() if v not in ("bilinear", "jpeg", False)}

    def extent(self, height: int, width: int) -> tuple[int, int]:
        """Of the part of a picture that `resize` takes."""
        sides = np.array([height, width], np.float32)
        if self.resize == "crop":
            sides *= np.float32(CROP_FRACTION)
        elif self.resize == "center":
            sides[:] = sides.min() * np.float32(CENTER_FRACTION)
        return max(1, int(sides[0].round())), max(1, int(sides[1].round()))

    def ratio(self, height: int, width: int) -> int:
        """By which that part can shrink and still have `size` pixels a side."""
        side = min(self.extent(height, width))
        return max(ratio for ratio in RATIOS if ratio == 1 or side >= ratio * self.size)


class Photo(NamedTuple):
    pixels: Image.Image  # Upright, and grey or RGB.
    height: int  # At its full size, of which `pixels` have a `shrunk`-th.
    width: int
    shrunk: int = 1
    doubt: PixelRange | None = None  # The range of its values, if eight bits show them badly.
    # It is applied after shrinking, for speed. After resizing too, sharp edges would score apart.
    profile: Profile | None = None


def _to_bytes(pixels: np.ndarray) -> np.ndarray:
    """Overwrites its argument."""
    pixels += np.float32(0.5)
    return pixels.clip(0, 255, out=pixels).astype(np.uint8)


def _part(photo: Photo, settings: Preprocessing, place: tuple[float, float]) -> Image.Image:
    height, width = settings.extent(photo.height, photo.width)
    top, left = int((photo.height - height) * place[0]), int((photo.width - width) * place[1])
    top, left, height, width = (each // photo.shrunk for each in (top, left, height, width))
    in_blocks = settings.shrink != "jpeg" and photo.shrunk == 1
    ratio = settings.ratio(photo.height, photo.width) if in_blocks else 1
    box = left, top, left + width - width % ratio, top + height - height % ratio
    if ratio > 1:
        return photo.pixels.reduce(ratio, box)
    return photo.pixels if box == (0, 0, *photo.pixels.size) else photo.pixels.crop(box)


def _as_grey(picture: Image.Image) -> Image.Image:
    pixels, weights = np.asarray(picture), np.array(GREY_WEIGHTS, np.float32)
    bands = (pixels[at : at + _ROWS_AT_A_TIME] for at in range(0, len(pixels), _ROWS_AT_A_TIME))
    return Image.fromarray(np.concatenate([_to_bytes(band @ weights) for band in bands]))


def _neighbours(old: int, new: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each new pixel, the old ones on either side of its centre, and the second's share."""
    half = np.float32(0.5)
    places = (np.arange(new, dtype=np.float32) + half) * (np.float32(old) / np.float32(new)) - half
    before, after = np.floor(places), np.ceil(places)
    return before.clip(0).astype(int), after.clip(0, old - 1).astype(int), places - before


def _between(first: np.ndarray, second: np.ndarray, share: np.ndarray) -> np.ndarray:
    """Interpolates in the memory of `second`, since new arrays would take most of the time."""
    second -= first
    second *= share
    second += first
    return second


def _bilinear(picture: Image.Image, height: int, width: int) -> np.ndarray:
    """Without smoothing, as ML-Images resizes. Pillow always smooths."""
    pixels = np.asarray(picture).reshape(picture.height, -1)
    channels = pixels.shape[1] // picture.width
    above, below, down = _neighbours(picture.height, height)
    *sides, across = (each.repeat(channels) for each in _neighbours(picture.width, width))
    left, right = (side * channels + np.tile(np.arange(channels), width) for side in sides)

    # Each old row that is needed is resized once, though several new ones may lie beside it.
    needed, places = np.unique([above, below], return_inverse=True)
    rows = pixels if len(needed) == len(pixels) else pixels[needed]
    along = _between(rows.take(left, 1).astype(np.float32), rows.take(right, 1).astype("f"), across)
    top, bottom = along[places.reshape(2, height)]
    return _between(top, bottom, down[:, None]).reshape(height, width, channels)


def _bicubic(pixels: np.ndarray, new: int) -> np.ndarray:
    """Along the first axis, with Keys' kernel. It is widened to smooth an image that shrinks."""
    step = np.float32(1) / (np.float32(new) / np.float32(len(pixels)))
    reach = max(step, np.float32(1))
    centres = (np.arange(new, dtype=np.float32) + np.float32(0.5)) * step
    first = np.ceil(centres - 2 * reach - np.float32(0.5)).clip(0).astype(int)
    taps = first + np.arange(min(int(4 * reach) + 2, len(pixels)))[:, None]
    x = abs((taps.astype(np.float32) + np.float32(0.5) - centres) * (np.float32(1) / reach))
    weights = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((-0.5 * x + 2.5) * x - 4) * x + 2)
    weights[(x >= 2) | (taps >= len(pixels))] = 0
    weights *= 1 / weights.cumsum(0)[-1]
    result = np.zeros((new, *pixels.shape[1:]), np.float32)
    for rows, weight in zip(taps, weights, strict=True):
        result += pixels.take(rows, 0, mode="clip") * weight[:, None, None]
    return result


def _resized(picture: Image.Image, height: int, width: int, method: str) -> np.ndarray:
    if method == "bilinear":
        return _bilinear(picture, height, width)
    if method == "bicubic":
        rows = _bicubic(np.atleast_3d(np.asarray(picture)), height)
        return _bicubic(np.ascontiguousarray(rows.swapaxes(0, 1)), width).swapaxes(0, 1)
    # In floats, since Pillow would round and clip bytes between its two passes.
    bands = (band.convert("F") for band in picture.split())
    return np.dstack([np.asarray(band.resize((width, height), _FILTERS[method])) for band in bands])


def preprocess(
    photo: Photo, settings: Preprocessing, place: tuple[float, float] = _CENTRE
) -> np.ndarray:
    """Returns the model input, uint8 [size, size, channels].

    `place` moves a crop, from (0, 0) at the top left to (1, 1).
    """
    part, size = _part(photo, settings, place), settings.size
    if settings.applies_profiles:
        part = in_srgb(part, photo.profile)
    if settings.channels == 1 and part.mode == "RGB":
        part = _as_grey(part)
    height = width = size
    if settings.resize == "pad":
        sides = np.array([part.height, part.width], np.float32)
        height, width = (max(1, int(n)) for n in (sides * np.float32(size) / sides.max()).round())
    result = np.zeros((size, size, settings.channels), np.uint8)
    top, left = (size - height) // 2, (size - width) // 2
    inner = _resized(part, height, width, settings.interpolation)
    result[top : top + height, left : left + width] = _to_bytes(inner)
    return result


def ten_crops(photo: Photo, settings: Preprocessing) -> np.ndarray:
    """Returns the crop in each corner and in the centre, and then each of them mirrored."""
    places = (0, 0), (0, 1), (1, 0), (1, 1), _CENTRE
    crops = np.stack([preprocess(photo, settings, place) for place in places])
    return np.concatenate([crops, crops[:, :, ::-1]])
