"""Decodes what is to be tagged to the pixels that a viewer shows. Nothing is encoded again."""

import io
import os
import struct
import threading
import zlib
from typing import Any

import numpy as np
from PIL import Image, ImageOps, PngImagePlugin

from polytag.data_processing.images.colour_profiles import in_srgb, profile_of
from polytag.data_processing.images.files import (
    as_bad_image,
    as_shown,
    check_pixels,
    decoding,
    is_on_its_side,
    read_file,
)
from polytag.data_processing.images.formats import BadImage, open_picture, viewable
from polytag.data_processing.images.pixel_range import PixelRange, eight_bits, scaled
from polytag.data_processing.images.preprocessing import (
    MOST_WHOLE_JPEG_PIXELS,
    Photo,
    Preprocessing,
)

BYTES = bytes, bytearray, memoryview
_PILLOW_READS = threading.Lock()  # A picture that is not loaded yet has one place in its file.


def open_photo(data: bytes) -> Image.Image:
    """Reads only the header. Raises BadImage."""
    try:
        check_pixels(picture := open_picture(viewable(data)))
        return picture
    except Exception as error:
        raise as_bad_image(error) from None


def _shown(
    picture: Image.Image, data: bytes, pixel_range: PixelRange | None, turns: bool = True
) -> Photo:
    profile = profile_of(picture) if turns or picture.format == "JPEG" else None
    picture, doubt = eight_bits(picture, data, pixel_range)
    picture.load()
    picture = as_shown(picture, turns)
    return Photo(picture, picture.height, picture.width, doubt=doubt, profile=profile)


def decode_photo(
    data: bytes, settings: Preprocessing, pixel_range: PixelRange | None = None, turns: bool = True
) -> Photo:
    """Raises BadImage. Without `turns`, it ignores the metadata that training does."""

    def decode(file: bytes) -> Photo:
        check_pixels(picture := open_picture(file))
        width, height = picture.size
        is_shrunk = settings.shrink != "blocks" or width * height > MOST_WHOLE_JPEG_PIXELS
        if picture.format != "JPEG" or not is_shrunk:
            return _shown(picture, file, pixel_range, turns)
        ratio = settings.ratio(height, width)
        picture.draft("L" if settings.channels == 1 else None, (width // ratio, height // ratio))
        if turns and is_on_its_side(picture):
            width, height = height, width
        return _shown(picture, file, None, turns)._replace(height=height, width=width, shrunk=ratio)

    return decoding(decode, data)


def _unread_file(picture: Image.Image) -> bytes | None:
    """The file of a picture that is only opened. It has more to tell than Pillow's pixels."""
    stream, waiting = getattr(picture, "fp", None), getattr(picture, "tile", None)
    drafted = picture.format != "TIFF" and bool(getattr(picture, "decoderconfig", ()))
    plain = picture.format in ("JPEG", "MPO", "PNG", "TIFF") and not picture.tell() and not drafted
    if not (stream and waiting and plain):
        return None
    place = stream.tell()
    stream.seek(0)
    data = stream.read()
    stream.seek(place)
    return data


def from_pillow(
    picture: Image.Image, settings: Preprocessing, pixel_range: PixelRange | None = None
) -> Photo:
    """Raises BadImage."""
    try:
        check_pixels(picture)
        if not picture.width or not picture.height:
            raise BadImage("it has no pixels")
        with _PILLOW_READS:
            data = _unread_file(picture)
            own = picture if data else picture.copy()
        return decode_photo(data, settings, pixel_range) if data else _shown(own, b"", pixel_range)
    except Exception as error:
        raise as_bad_image(error) from None


def _range_of(pixels: np.ndarray, chosen: PixelRange | None) -> PixelRange:
    if pixels.dtype == bool:
        return 0, 1
    if chosen or (pixels.dtype.kind, pixels.itemsize) == ("u", 2):
        return chosen or (0, 65535)
    low, high = float(pixels.min()), float(pixels.max())
    if not 0 <= low <= high <= 255:
        raise BadImage(
            f"an array with values from {low:g} to {high:g}; give pixels from 0 to 255, or floats "
            "from 0 to 1, and do not normalise them"
        )
    return (0, 1) if pixels.dtype.kind == "f" and high <= 1 else (0, 255)


def from_array(pixels: np.ndarray, pixel_range: PixelRange | None = None) -> Photo:
    """[height, width], or with 1 to 4 channels last: grey or RGB, and alpha. Raises BadImage."""
    channels = pixels.shape[2] if pixels.ndim == 3 else 1
    if pixels.ndim not in (2, 3) or channels > 4 or not pixels.size:
        raise BadImage(f"an array of shape {pixels.shape}; give [height, width, channels]")
    if pixels.dtype.kind not in "buif":
        raise BadImage(f"an array of {pixels.dtype}; give numbers")
    pixels = pixels.reshape(*pixels.shape[:2], channels)
    if pixels.dtype != np.uint8:
        colour, alpha = np.split(pixels, [3 if channels > 2 else 1], 2)
        parts = [scaled(colour, _range_of(colour, pixel_range))]
        pixels = np.dstack(parts + ([scaled(alpha, _range_of(alpha, None))] if alpha.size else []))
    check_pixels(picture := Image.fromarray(pixels[..., 0] if channels == 1 else pixels))
    return _shown(picture, b"", None)


def _file_of(image: Any) -> bytes | None:
    if isinstance(image, str | os.PathLike):
        return read_file(os.path.expanduser(image))
    data = image.read() if hasattr(image, "read") else image
    return bytes(data) if isinstance(data, BYTES) else None


def decode_image(image: Any, settings: Preprocessing, pixel_range: PixelRange | None) -> Photo:
    """Takes a path, a file's bytes, an open file, a PIL image or an array. Raises BadImage."""
    if isinstance(image, Image.Image):
        return from_pillow(image, settings, pixel_range)
    if (data := _file_of(image)) is not None:
        return decode_photo(data, settings, pixel_range)
    if hasattr(image, "__array__"):
        return from_array(np.asarray(image), pixel_range)
    raise BadImage(f"a {type(image).__name__}; give a path, bytes, a PIL image or an array")


def _deep_png(values: np.ndarray) -> bytes:
    """Takes 16-bit values with 1 to 4 channels. Pillow writes them only if they are grey."""
    height, width, channels = values.shape
    header = struct.pack(">IIBB3x", width, height, 16, (0, 4, 2, 6)[channels - 1])
    rows = np.pad(values.astype(">u2").reshape(height, -1).view(np.uint8), ((0, 0), (1, 0)))
    (buffer := io.BytesIO()).write(b"\x89PNG\r\n\x1a\n")
    for chunk in (b"IHDR", header), (b"IDAT", zlib.compress(rows.tobytes(), 1)), (b"IEND", b""):
        PngImagePlugin.putchunk(buffer, *chunk)
    return buffer.getvalue()


def as_file(image: Any, pixel_range: PixelRange | None) -> bytes:
    """Returns the file of what `decode_image` takes. Pixels that have none become a PNG."""
    with _PILLOW_READS:
        data = _unread_file(image) if isinstance(image, Image.Image) else None
    if data or (data := _file_of(image)) is not None:
        return data
    photo = decode_image(image, Preprocessing(1), pixel_range)
    pixels = in_srgb(photo.pixels, photo.profile)
    is_picture = isinstance(image, Image.Image)
    if not pixel_range and (image.mode.startswith("I;16") if is_picture else True):
        values = np.asarray(ImageOps.exif_transpose(image) if is_picture else image)
        if (values.dtype.kind, values.itemsize) == ("u", 2):  # Their collection gives the range.
            return _deep_png(np.atleast_3d(values))
    pixels.info.clear()  # It is upright already.
    pixels.save(buffer := io.BytesIO(), "PNG", compress_level=1)
    return buffer.getvalue()
