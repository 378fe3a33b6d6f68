"""Converts the colours of a picture with an RGB profile, such as Display P3, to sRGB."""

import functools
import io
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageCms

# Cameras and editors embed many versions of sRGB. None moves one of these colours by more levels.
PROBE_COLOURS = np.uint8(np.mgrid[32:224:6j, 32:224:6j, 32:224:6j]).reshape(3, 36, 6).T
SRGB_TOLERANCE = 2
_JPEG_SEGMENT_BYTES = 65_000


class Profile(NamedTuple):
    data: bytes
    transform: ImageCms.ImageCmsTransform
    # It is three curves and a matrix, which `pipeline/colour_profiles.py` applies to a JPEG too.
    is_simple: bool


@functools.lru_cache(16)
def _opened(data: bytes) -> Profile | None:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(data))
        target, intent = ImageCms.createProfile("sRGB"), ImageCms.Intent.RELATIVE_COLORIMETRIC
        transform = ImageCms.buildTransform(source, target, "RGB", "RGB", intent)
    except (ImageCms.PyCMSError, OSError):
        return None  # Viewers ignore a broken profile too.
    moved = np.asarray(transform.apply(Image.fromarray(PROBE_COLOURS)), np.int16)
    if abs(moved - PROBE_COLOURS).max() <= SRGB_TOLERANCE:
        return None
    is_simple = source.profile.is_matrix_shaper and b"A2B0" not in data
    return Profile(data, transform, is_simple and len(data) < _JPEG_SEGMENT_BYTES)


def profile_of(picture: Image.Image) -> Profile | None:
    """Returns None for sRGB, and for a picture that is grey or CMYK."""
    data, is_rgb = picture.info.get("icc_profile"), picture.mode.startswith(("RGB", "P"))
    return _opened(data) if is_rgb and isinstance(data, bytes) else None


def in_srgb(picture: Image.Image, profile: Profile | None) -> Image.Image:
    """Takes RGB pixels in the colours of `profile`. The result has no metadata."""
    if profile is None:
        return picture
    (converted := profile.transform.apply(picture)).info.clear()
    return converted
