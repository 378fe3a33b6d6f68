"""Turns any picture file into JPEG or PNG bytes that decode to what a viewer shows."""

import calendar
import io
import stat
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

from PIL import Image, ImageCms

from polytag.data_processing.images.colour_profiles import Profile, in_srgb, profile_of
from polytag.data_processing.images.formats import (
    BadImage,
    TooLarge,
    is_jpeg,
    open_picture,
    viewable,
)
from polytag.data_processing.images.jpeg_files import is_closed, with_end_marker
from polytag.data_processing.images.pixel_range import PixelRange, eight_bits, in_bands
from polytag.support import archives
from polytag.support.limits import MAX_IMAGE_BYTES, MAX_PIXELS

Result = TypeVar("Result")
# A phone's photo with more pixels is stored as JPEG: as PNG it would be ten times its own size.
_LARGE_PHOTO = 1_000_000
_ORIENTATION, _EXIF_FIELDS, _TIME_OF_CAPTURE = 0x0112, 0x8769, 0x9003
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class CleanImage(NamedTuple):
    data: bytes
    height: int
    width: int
    grey: bool
    doubt: PixelRange | None = None  # The range of its values, if eight bits show them badly.
    taken: int = 0  # Its `capture_time`, if `data` has lost that.


class Decoded(NamedTuple):
    image: CleanImage
    picture: Image.Image  # Upright. A JPEG may have been decoded at a smaller size.
    profile: Profile | None = None  # That of `image` and `picture`, unless they are in sRGB.


def read_file(path: str | Path) -> bytes:
    try:
        if (data := archives.read_member(path, MAX_IMAGE_BYTES)) is not None:
            return data
        status = archives.status(path)
        if not stat.S_ISREG(status.st_mode):
            raise BadImage("not a regular file")
        if status.st_size > MAX_IMAGE_BYTES:
            raise BadImage(f"above the limit of {MAX_IMAGE_BYTES:,} bytes")
        with open(path, "rb", buffering=0) as stream:
            return stream.read()
    except FileNotFoundError:
        raise BadImage("missing file") from None
    except UnicodeEncodeError:
        raise BadImage("a name that this locale cannot spell; set LC_ALL=C.UTF-8") from None
    except OSError as error:
        raise BadImage(f"unreadable file: {error.strerror}") from None


def _turn(picture: Image.Image) -> Image.Transpose | None:
    if picture.format == "JPEG" and "exif" not in picture.info and "xmp" not in picture.info:
        return None
    return _TURNS.get(picture.getexif().get(_ORIENTATION, 1))


def capture_time(picture: Image.Image) -> int:
    """Returns the seconds since 1970 by the camera's clock, or 0 if a loaded picture lacks them."""
    try:
        stated = picture.getexif().get_ifd(_EXIF_FIELDS)[_TIME_OF_CAPTURE]
        return calendar.timegm(time.strptime(stated.strip("\0 "), "%Y:%m:%d %H:%M:%S"))
    except Exception:  # Damaged metadata raise many kinds, and the picture is sound without them.
        return 0


def as_shown(picture: Image.Image, turns: bool = True) -> Image.Image:
    """A loaded picture upright, grey or RGB, and over white. It is the same object, or used up."""
    turn, flat = _turn(picture) if turns else None, _flattened(picture)
    if turn is None:
        return flat
    if flat is not picture:
        picture.close()  # Three copies of a large picture would be one too many.
    return flat.transpose(turn)


def _over_white(band: Image.Image) -> Image.Image:
    white = Image.new("RGBA", band.size, "white")
    return Image.alpha_composite(white, band.convert("RGBA")).convert("RGB")


def _flattened(picture: Image.Image) -> Image.Image:
    if picture.has_transparency_data:
        return in_bands(picture, lambda box: _over_white(picture.crop(box)))
    if picture.mode == "CMYK" and (profile := picture.info.get("icc_profile")):
        try:
            source, target = io.BytesIO(profile), ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(picture, source, target, outputMode="RGB") or picture
        except ImageCms.PyCMSError:
            pass  # Viewers ignore a broken profile too.
    if picture.mode in ("L", "RGB"):
        return picture
    return picture.convert("L" if picture.mode == "1" else "RGB")


def _is_closed(data: bytes, jpeg: bool) -> bool:
    return is_closed(data) if jpeg else data.endswith(b"\0\0\0\0IEND\xaeB`\x82")


def is_on_its_side(picture: Image.Image) -> bool:
    return _turn(picture) in [_TURNS[orientation] for orientation in range(5, 9)]


def check_pixels(picture: Image.Image) -> None:
    if picture.width * picture.height > MAX_PIXELS:
        raise TooLarge(f"above the limit of {MAX_PIXELS:,} pixels")


def as_bad_image(error: Exception) -> Exception:
    """What to raise for an error of Pillow's decoders, which raise many kinds for damaged files."""
    if isinstance(error, BadImage | MemoryError | ImportError):  # The last two are not its fault.
        return error
    if isinstance(error, Image.DecompressionBombError):
        limit = min(MAX_PIXELS, 2 * (Image.MAX_IMAGE_PIXELS or MAX_PIXELS))
        return TooLarge(f"above the limit of {limit:,} pixels")
    return BadImage(f"truncated or damaged image: {error}")


def decoding(decode: Callable[[bytes], Result], data: bytes) -> Result:
    """Calls `decode` on a picture's file, and raises BadImage for whatever is wrong with that."""
    try:
        data = viewable(data)
        try:
            return decode(data)
        except OSError:
            if not (is_jpeg(data) and (closed := with_end_marker(data))):
                raise
        return decode(closed)
    except Exception as error:
        raise as_bad_image(error) from None


def _clean(data: bytes, max_side: int, pixel_range: PixelRange | None, side: int) -> Decoded:
    picture = open_picture(data)
    width, height = picture.size
    check_pixels(picture)
    jpeg = picture.format == "JPEG"
    lossy = jpeg or (picture.format in ("HEIF", "AVIF") and width * height > _LARGE_PHOTO)
    doubt, profile = None, profile_of(picture)
    if not jpeg:
        picture, doubt = eight_bits(picture, data, pixel_range)
        picture.load()  # A PNG's orientation may follow its pixels.
    too_large = 0 < max_side < max(width, height)
    # Converting all pixels of a photo takes longer than decoding it, so that is left to its use.
    keeps_profile = lossy and not too_large and profile is not None and profile.is_simple
    ready = (
        (jpeg or picture.format == "PNG")
        and picture.mode in ("RGB", "L")
        and not picture.has_transparency_data
        and _turn(picture) is None
        and (keeps_profile or profile is None)
    )
    if ready and not too_large and _is_closed(data, jpeg):
        if jpeg:  # At an eighth of the size, every coefficient is still read and checked.
            picture.draft(picture.mode, (side, side))
            picture.load()
        else:
            Image.open(io.BytesIO(data)).verify()
        image = CleanImage(data, height, width, picture.mode == "L", doubt)
        return Decoded(image, picture, profile)
    picture.load()
    taken, picture = capture_time(picture), as_shown(picture)
    if too_large:
        picture.thumbnail((max_side, max_side), Image.Resampling.LANCZOS)
    if not keeps_profile:
        picture, profile = in_srgb(picture, profile), None
    picture.info.clear()
    buffer = io.BytesIO()
    if lossy:
        picture.save(
            buffer, "JPEG", quality=95, subsampling=0, icc_profile=profile and profile.data
        )
    else:
        picture.save(buffer, "PNG", compress_level=3)
    sides = picture.height, picture.width
    image = CleanImage(buffer.getvalue(), *sides, picture.mode == "L", doubt, taken)
    return Decoded(image, picture, profile)


def decoded(data: bytes, max_side: int, pixel_range: PixelRange | None, side: int) -> Decoded:
    """Also returns the pixels, with at least `side` a side if the file has them."""
    return decoding(lambda file: _clean(file, max_side, pixel_range, side), data)


def clean_image(
    data: bytes, max_side: int = 0, pixel_range: PixelRange | None = None
) -> CleanImage:
    """Decodes `data` to its end. Bytes that need no change are kept. Raises BadImage."""
    return decoded(data, max_side, pixel_range, 1).image


def thumbnail(
    data: bytes, side: int, pixel_range: PixelRange | None = None
) -> tuple[Image.Image, int, int] | None:
    """Returns the picture as shown in an RGB square, its pixels and its time; None if it is bad."""

    def decode(file: bytes) -> tuple[Image.Image, int, int]:
        check_pixels(picture := open_picture(file))
        pixels, profile = picture.width * picture.height, profile_of(picture)
        picture = eight_bits(picture, file, pixel_range)[0]
        square = (side, side), Image.Resampling.BILINEAR
        if drafted := picture.draft(picture.mode, (2 * side, 2 * side)):
            picture = picture.resize(*square, drafted[1])  # A JPEG's last blocks may stick out.
        picture.load()
        taken = capture_time(picture)
        return in_srgb(as_shown(picture).resize(*square).convert("RGB"), profile), pixels, taken

    try:
        return decoding(decode, data)
    except BadImage:  # `clean_image` gives the reason.
        return None
