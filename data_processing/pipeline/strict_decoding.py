"""Decodes a client's file in TensorFlow ops as `images/decoding.py` does, or raises an error.

Records hold only plain JPEG and PNG. A SavedModel gets any file, and TensorFlow's decoders misread
several kinds without a word.
"""

import functools
from collections.abc import Callable

import tensorflow as tf

from polytag.data_processing.images.pixel_range import PixelRange
from polytag.data_processing.images.preprocessing import Preprocessing
from polytag.data_processing.pipeline.colour_profiles import in_srgb, jpeg_in_srgb, png_in_srgb
from polytag.data_processing.pipeline.file_bytes import FileBytes, refuse_if
from polytag.data_processing.pipeline.orientation import jpeg_orientation, png_orientation, upright
from polytag.data_processing.pipeline.preprocessing import (
    as_rgba,
    at_ratio,
    cut,
    cut_box,
    decode_png,
    over_white,
    placed_box,
    shrunk_jpeg,
    to_bytes,
    to_square,
)

_BMP_PALETTE = 14  # Plus the length of the header that follows the file's own.
_GIF_EXTENSION, _GIF_CONTROL = 0x21, 0xF9


def _jpeg_box(file: FileBytes, settings: Preprocessing) -> tf.Tensor:
    shape, orientation = tf.image.extract_jpeg_shape(file.data), jpeg_orientation(file)
    refuse_if(shape[2] > 3, "a CMYK JPEG")
    choose = functools.partial(placed_box, resize=settings.resize)

    def decoded(channels: int, ratio: int) -> tf.Tensor:
        pixels = tf.io.decode_jpeg(file.data, channels, ratio, dct_method="INTEGER_ACCURATE")
        return upright(pixels, orientation)

    def by_decoder() -> tf.Tensor:
        box = choose(tf.where(orientation > 4, shape[1::-1], shape[:2]))
        return at_ratio(box, settings.size, lambda r: cut(decoded(settings.channels, r), box // r))

    def whole() -> tf.Tensor:
        return cut_box(decoded(3, 1), choose, settings)

    box = shrunk_jpeg(file.data, settings, whole, by_decoder)
    return jpeg_in_srgb(box, file) if settings.applies_profiles else box


def _deep_png(file: FileBytes, pixel_range: PixelRange | None) -> tf.Tensor:
    """Without a range, Pillow scales grey, and keeps the high byte of any other kind."""
    values = tf.cast(tf.io.decode_png(file.data, dtype=tf.uint16), tf.float32)
    channels, (low, high) = tf.shape(values)[2], pixel_range or (0.0, 65535.0)
    is_alpha = tf.equal(tf.range(channels), channels - 1) & tf.equal(channels % 2, 0)
    is_scaled = ~is_alpha & (bool(pixel_range) | tf.equal(channels, 1))
    levels = tf.where(is_scaled, tf.round((values - low) / ((high - low) / 255)), values // 256)
    return over_white(as_rgba(tf.cast(tf.clip_by_value(levels, 0, 255), tf.uint8)))


def _png(file: FileBytes, pixel_range: PixelRange | None) -> tf.Tensor:
    depth, has_palette = file.number(24), tf.equal(file.number(25), 3)
    keyed = ~has_palette & file.contains(b"\0\0\0\2tRNS", b"\0\0\0\6tRNS")
    refuse_if(keyed & tf.not_equal(depth, 8), "a PNG with a colour key, unless it has 8 bits")
    pixels = tf.cond(depth > 8, lambda: _deep_png(file, pixel_range), lambda: decode_png(file.data))
    return upright(pixels, png_orientation(file))


def _bmp(file: FileBytes) -> tf.Tensor:
    header, bits, packing = (file.number(at, n, True) for at, n in ((14, 4), (28, 2), (30, 4)))
    plain = tf.reduce_any(tf.equal(bits, [8, 24, 32])) & (header >= 40) & tf.equal(packing, 0)
    refuse_if(~plain, "a compressed or masked BMP, or one of 1, 4 or 16 bits")
    pixels = tf.io.decode_bmp(file.data, channels=3)

    def looked_up() -> tf.Tensor:  # TensorFlow takes a palette's indices for grey.
        palette = tf.reshape(file.bytes(_BMP_PALETTE + header, 1024), [256, 4])[:, 2::-1]
        indices, listed = tf.cast(pixels[..., 0], tf.int32), file.number(46, 4, True)
        refuse_if((listed > 0) & (tf.reduce_max(indices) >= listed), "a BMP with a short palette")
        refuse_if(tf.equal(listed, 2), "a BMP of two colours")  # Pillow unpacks it as one bit.
        return tf.gather(palette, indices)

    return tf.cond(tf.equal(bits, 8), looked_up, lambda: pixels)


def _gif(file: FileBytes) -> tf.Tensor:
    """The first frame. Its transparent colour is made white, and then opaque."""

    def after_blocks(at: tf.Tensor) -> tf.Tensor:
        (last,) = tf.while_loop(
            lambda at: file.number(at) > 0, lambda at: [at + 1 + file.number(at)], [at]
        )
        return last + 1

    def skip_extension(at: tf.Tensor, control: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return after_blocks(at + 2), tf.where(file.has(at + 1, bytes([_GIF_CONTROL])), at, control)

    def palette_bytes(flags: tf.Tensor) -> tf.Tensor:
        return tf.where(flags >= 128, 6 * 2 ** (flags % 8), 0)

    shared = palette_bytes(file.number(10))
    frame, control = tf.while_loop(
        lambda at, _: tf.equal(file.number(at), _GIF_EXTENSION),
        skip_extension,
        [13 + shared, tf.constant(0)],
    )
    fills = file.has(frame, b",\0\0\0\0") & tf.equal(file.text(frame + 5, 4), file.text(6, 4))
    own = palette_bytes(file.number(frame + 9))
    refuse_if(~fills | (own + shared < 1), "a GIF whose first frame does not fill it")
    colour = 3 * file.number(control + 6)
    keyed = (control > 0) & tf.equal(file.number(control + 3) % 2, 1)
    refuse_if(keyed & (colour >= tf.where(own > 0, own, shared)), "a GIF with a short palette")
    white = tf.where(own > 0, frame + 10, 13) + colour
    end = after_blocks(frame + 11 + own)
    patched = [file.text(0, white), b"\xff" * 3, file.text(white + 3, end - white - 3)]
    first = FileBytes(tf.where(keyed, tf.strings.join(patched), file.text(0, end)))
    alone = tf.strings.join([first.text(0, 13 + shared), first.text(frame), b";"])
    return tf.io.decode_gif(alone)[0]


def _webp(file: FileBytes) -> tf.Tensor:
    """TensorFlow 2.15 has no decoder for it, and raises an error."""
    extras = tf.bitwise.bitwise_and(file.number(20), 0b11110) > 0
    has_alpha = tf.bitwise.bitwise_and(file.number(24), 0b10000) > 0
    odd = (file.has(12, b"VP8X") & extras) | (file.has(12, b"VP8L") & has_alpha)
    refuse_if(odd, "a WebP with transparency, animation or metadata")
    return tf.io.decode_image(file.data, channels=3, expand_animations=False)


def _unknown() -> tf.Tensor:
    refuse_if(tf.constant(True), "this format")
    return tf.zeros([1, 1, 3], tf.uint8)


def strict_view(
    data: tf.Tensor, settings: Preprocessing, pixel_range: PixelRange | None
) -> tf.Tensor:
    """The square that `predict` would make of this file."""
    file = FileBytes(data)
    decoders: list[tuple[tf.Tensor, Callable[[], tf.Tensor]]] = [
        (file.has(0, b"\x89PNG"), lambda: _png(file, pixel_range)),
        (file.has(0, b"BM"), lambda: _bmp(file)),
        (file.has(0, b"GIF8"), lambda: _gif(file)),
        (file.has(0, b"RIFF") & file.has(8, b"WEBP"), lambda: _webp(file)),
    ]

    def other_box() -> tf.Tensor:
        pixels = tf.ensure_shape(tf.case(decoders, _unknown), [None, None, 3])
        box = cut_box(pixels, functools.partial(placed_box, resize=settings.resize), settings)
        if not settings.applies_profiles:
            return box
        profiles = [
            (file.has(0, b"\x89PNG"), lambda: png_in_srgb(box, file)),
            (file.has(12, b"VP8X") & file.has(30, b"ICCP"), lambda: in_srgb(box, file.text(38))),
        ]
        return tf.case(profiles, lambda: box)

    box = tf.cond(file.has(0, b"\xff\xd8\xff"), lambda: _jpeg_box(file, settings), other_box)
    return to_bytes(to_square(box, settings))
