"""All that a fit needs of a photo, from one decoding: what it is known by, and a small copy."""

import io
from typing import NamedTuple

import xxhash
from PIL import Image

from polytag.data_processing.images.colour_profiles import in_srgb
from polytag.data_processing.images.files import capture_time, decoded
from polytag.data_processing.images.formats import is_jpeg
from polytag.data_processing.images.jpeg_files import jpeg_content
from polytag.data_processing.images.pixel_range import PixelRange
from polytag.data_processing.records.fingerprints import fingerprint

USUAL_SIDE = 448  # Twice the input of the backbones that `fit` chooses from.
# A picture within this many sides and bytes is its own copy.
_MOST_SIDES, _MOST_BYTES = 1.5, 150_000
_LONGEST, _QUALITY = 16, 90  # The long side of a strip, in sides.


class CopySettings(NamedTuple):
    side: int = USUAL_SIDE  # The shorter one.
    max_side: int = 0  # This and the next are the flags of their names.
    pixel_range: PixelRange | None = None


class SmallCopy(NamedTuple):
    data: bytes
    height: int
    width: int
    content: str  # A hash of the picture without its metadata.
    fingerprint: int  # That which its record would have, by which `evaluate` knows it.
    taken: int
    doubt: PixelRange | None


def _content(data: bytes, picture: Image.Image | None) -> str:
    """Decoders differ in a JPEG's pixels, so its compressed ones count."""
    if picture is None or is_jpeg(data):
        return xxhash.xxh3_128_hexdigest(jpeg_content(data))
    return xxhash.xxh3_128_hexdigest(picture.tobytes(), seed=picture.width)


def content_hash(data: bytes, settings: CopySettings) -> str:
    """Returns `SmallCopy.content`, and decodes no JPEG for it. Raises BadImage."""
    return _content(data, None) if is_jpeg(data) else small_copy(data, settings).content


def small_copy(data: bytes, settings: CopySettings) -> SmallCopy:
    """Raises BadImage."""
    side, max_side, pixel_range = settings
    image, picture, profile = decoded(data, max_side, pixel_range, side)
    content, (copy, height, width) = _content(data, picture), image[:3]
    if min(height, width) > _MOST_SIDES * side or len(copy) > _MOST_BYTES:
        scale = min(1, side / min(height, width), _LONGEST * side / max(height, width))
        height, width = (max(1, round(scale * each)) for each in (height, width))
        small = picture.resize((width, height), Image.Resampling.LANCZOS, reducing_gap=2)
        (small := in_srgb(small, profile)).info.clear()
        small.save(buffer := io.BytesIO(), "JPEG", quality=_QUALITY, optimize=True)
        copy = buffer.getvalue()
    facts = image.taken or capture_time(picture), image.doubt
    return SmallCopy(copy, height, width, content, fingerprint(image.data), *facts)
