"""Applies a file's RGB colour profile in TensorFlow ops, if it is three curves and a matrix.

Display P3, Adobe RGB and ProPhoto are of that kind. The result lies within a level or two of
Little CMS's, which `images/colour_profiles.py` uses.
"""

import numpy as np
import tensorflow as tf

from polytag.data_processing.images.colour_profiles import PROBE_COLOURS, SRGB_TOLERANCE
from polytag.data_processing.pipeline.file_bytes import FileBytes, jpeg_segment

_APP2, _IN_A_JPEG = 0xE2, b"ICC_PROFILE\0\1"
_USUAL_PROFILE = r"\C*sRGB IEC61966-2\.1\x00\C*"  # Its name spares most files a millisecond.
_TAGS = [[b"rXYZ"], [b"gXYZ"], [b"bXYZ"], [b"rTRC"], [b"gTRC"], [b"bTRC"]]
_TAG_TABLE, _MOST_TAGS, _MOST_PACKED_BYTES = 132, 100, 1 << 16
# sRGB's red, green and blue in XYZ, under the D50 white that profiles connect through.
_SRGB = [[0.43607, 0.22249, 0.01392], [0.38515, 0.71687, 0.09708], [0.14307, 0.06061, 0.71410]]
_LEVELS = np.linspace(0, 1, 256, dtype=np.float32)
_STEPS = 1 << 14  # Of linear light.
_LIGHT = np.linspace(0, 1, _STEPS + 1)
_ENCODED = np.where(_LIGHT > 0.0031308, 1.055 * _LIGHT ** (1 / 2.4) - 0.055, 12.92 * _LIGHT)
_FILE, _PIXELS = tf.TensorSpec([], tf.string), tf.TensorSpec([None, None, 3], tf.uint8)


def _floats(profile: FileBytes, at: tf.Tensor, size: int, one: int) -> tf.Tensor:
    return tf.cast(profile.number(at, size), tf.float32) / one


def _curves(profile: FileBytes, starts: tf.Tensor) -> tf.Tensor:
    """Returns the linear light of each level, [3, 256]. A curve is a table, or else a formula."""
    at = starts[:, None]
    is_formula, count = tf.equal(profile.text(at, 4), b"para"), profile.number(at + 8, 4)
    place = _LEVELS * tf.cast(count - 1, tf.float32)
    entry = at + 12 + 2 * tf.cast(place, tf.int32)
    low, high = _floats(profile, entry, 2, 65535), _floats(profile, entry + 2, 2, 65535)
    gamma = tf.where(count > 0, _floats(profile, at + 12, 2, 256), 1.0)
    table = tf.where(count > 1, low + (high - low) * (place % 1), _LEVELS**gamma)
    # The ICC specification's five formulas have 1, 3, 4, 5 and 7 parameters, under these letters.
    parameters = _floats(profile, at + 12 + 4 * tf.range(7), 4, 65536)
    (g, a, b, c, d, e, f), kind = tf.split(parameters, 7, 1), count // 65536
    power = tf.maximum(tf.where(kind > 0, a * _LEVELS + b, _LEVELS), 0.0) ** g
    above = power + tf.where(kind > 3, e, tf.where(tf.equal(kind, 2), c, 0.0))
    below = c * _LEVELS + tf.where(kind > 3, f, 0.0)
    return tf.where(is_formula, tf.where((kind > 2) & (d > _LEVELS), below, above), table)


@tf.function(input_signature=[_PIXELS, _FILE], autograph=False)
def in_srgb(pixels: tf.Tensor, data: tf.Tensor) -> tf.Tensor:
    """`data` is the profile. One of another kind, a broken one, or sRGB changes nothing."""
    profile = FileBytes(data)
    count = tf.clip_by_value(profile.number(_TAG_TABLE - 4, 4), 1, _MOST_TAGS)
    entries = _TAG_TABLE + 12 * tf.range(count)
    is_tag = tf.equal(profile.text(entries, 4), _TAGS)
    starts = tf.reduce_max(tf.where(is_tag, profile.number(entries + 4, 4), 0), 1)
    primaries = _floats(profile, starts[:3, None] + [8, 12, 16], 4, 65536)
    matrix = primaries @ np.float32(_STEPS * np.linalg.inv(_SRGB))
    curves = tf.reshape(_curves(profile, starts[3:]), [-1])

    def converted(colours: tf.Tensor) -> tf.Tensor:
        light = tf.gather(curves, tf.cast(colours, tf.int32) + [0, 256, 512])
        steps = tf.cast(tf.tensordot(light, matrix, 1) + 0.5, tf.int32)
        return tf.gather(np.uint8(255 * _ENCODED + 0.5), tf.clip_by_value(steps, 0, _STEPS))

    moves = tf.abs(tf.cast(converted(PROBE_COLOURS), tf.int32) - np.int32(PROBE_COLOURS))
    is_sound = profile.has(16, b"RGB ") & tf.reduce_all((starts > 0) & (starts < profile.size))
    applies = is_sound & (tf.reduce_max(moves) > SRGB_TOLERANCE)
    return tf.cond(applies, lambda: converted(pixels), lambda: pixels)


@tf.function(input_signature=[_PIXELS, _FILE], autograph=False)
def _of_a_jpeg(pixels: tf.Tensor, data: tf.Tensor) -> tf.Tensor:
    segment = FileBytes(jpeg_segment(FileBytes(data), _APP2, _IN_A_JPEG)[1])
    has_colour = tf.equal(tf.image.extract_jpeg_shape(data)[2], 3)
    return in_srgb(pixels, tf.where(has_colour, segment.text(len(_IN_A_JPEG) + 1), b""))


def jpeg_in_srgb(pixels: tf.Tensor, file: FileBytes) -> tf.Tensor:
    """Takes RGB pixels that were decoded from `file`."""
    beginnings = tf.strings.substr(file.after_each(_IN_A_JPEG), 0, 1000)
    is_plain = tf.reduce_all(tf.strings.regex_full_match(beginnings, _USUAL_PROFILE))
    return tf.cond(is_plain, lambda: pixels, lambda: _of_a_jpeg(pixels, file.data))


def png_in_srgb(pixels: tf.Tensor, file: FileBytes) -> tf.Tensor:
    """Does the same for a PNG, whose profile has a name and is compressed."""
    head = FileBytes(tf.compat.v1.strings.split([file.data], b"IDAT", maxsplit=1).values[0])
    parts = tf.compat.v1.strings.split([head.data], b"iCCP", maxsplit=1).values
    at = tf.strings.length(parts[0])
    length, has_colour = head.number(at - 4, 4), file.number(25) % 4 > 1

    def converted() -> tf.Tensor:
        packed = tf.compat.v1.strings.split([head.text(at + 4, length)], b"\0\0", maxsplit=1)
        return in_srgb(pixels, tf.io.decode_compressed(packed.values[-1], "ZLIB"))

    applies = (tf.size(parts) > 1) & has_colour & (length < _MOST_PACKED_BYTES)
    return tf.cond(applies, converted, lambda: pixels)
