"""From an encoded image to the uint8 square that the network takes, without randomness.

`images/preprocessing.py` makes the same squares without TensorFlow.
"""

import functools
from collections.abc import Callable

import tensorflow as tf

from polytag.data_processing.images.preprocessing import (
    CENTER_FRACTION,
    CROP_FRACTION,
    GREY_WEIGHTS,
    MOST_WHOLE_JPEG_PIXELS,
    RATIOS,
    Preprocessing,
)
from polytag.data_processing.pipeline.colour_profiles import jpeg_in_srgb
from polytag.data_processing.pipeline.file_bytes import FileBytes

# Takes the image's [height, width]; gives [top, left, height, width].
ChooseBox = Callable[[tf.Tensor], tf.Tensor]


def over_white(pixels: tf.Tensor) -> tf.Tensor:
    """From RGBA to RGB."""

    def blended() -> tf.Tensor:
        values = tf.cast(pixels, tf.float32)
        return to_bytes(255 - (255 - values[..., :3]) * values[..., 3:] / 255)

    return tf.cond(tf.reduce_min(pixels[..., 3]) < 255, blended, lambda: pixels[..., :3])


def as_rgba(pixels: tf.Tensor) -> tf.Tensor:
    """From grey or RGB, with or without alpha."""
    places = [[0, 0, 0, 1], [0, 0, 0, 1], [0, 1, 2, 3], [0, 1, 2, 3]]
    opaque = tf.pad(pixels, [[0, 0], [0, 0], [0, 1]], constant_values=255)
    return tf.gather(opaque, tf.gather(places, tf.shape(pixels)[2] - 1), axis=2)


def decode_png(data: tf.Tensor) -> tf.Tensor:
    """Over white. Asked for alpha, TensorFlow makes a PNG of under 8 bits nearly transparent."""
    depth = tf.io.decode_raw(data, tf.uint8, fixed_length=25)[24]
    pixels = tf.cond(
        depth < 8,
        lambda: as_rgba(tf.io.decode_png(data)),
        lambda: tf.io.decode_png(data, channels=4),
    )
    return over_white(pixels)


def _decode_other(data: tf.Tensor) -> tf.Tensor:
    return tf.cond(
        tf.equal(tf.strings.substr(data, 0, 4), b"\x89PNG"),
        lambda: decode_png(data),
        lambda: tf.io.decode_image(data, channels=3, expand_animations=False),
    )


def _with_channels(pixels: tf.Tensor, channels: int) -> tf.Tensor:
    """Grey is repeated to three channels; colour is weighted to one."""
    last = tf.shape(pixels)[-1] - 1
    colour = pixels if pixels.shape[-1] == 3 else tf.gather(pixels, _rgb_of(last), axis=-1)
    if channels == 1:
        weights = [[weight] for weight in GREY_WEIGHTS]
        colour = to_bytes(tf.tensordot(tf.cast(colour, tf.float32), weights, 1))
    return tf.ensure_shape(colour, [None, None, channels])


def _rgb_of(last_channel: tf.Tensor) -> tf.Tensor:
    return tf.where(last_channel >= 2, [0, 1, 2], [0, 0, 0])


def cut(pixels: tf.Tensor, box: tf.Tensor) -> tf.Tensor:
    top, left, height, width = tf.unstack(box, 4)
    return pixels[top : top + height, left : left + width]


def at_ratio(box: tf.Tensor, size: int, make: Callable[[int], tf.Tensor]) -> tf.Tensor:
    """Calls `make` with the largest of `RATIOS` that leaves the box `size` pixels a side."""
    enough = tf.reduce_min(box[2:]) >= [ratio * size for ratio in RATIOS[1:]]
    branches = [functools.partial(make, ratio) for ratio in RATIOS]
    return tf.switch_case(tf.reduce_sum(tf.cast(enough, tf.int32)), branches)


def _block_means(pixels: tf.Tensor, ratio: int) -> tf.Tensor:
    if ratio == 1:
        return pixels
    height, width = tf.unstack(tf.shape(pixels)[:2] // ratio, 2)
    bands = tf.reshape(pixels[: height * ratio, : width * ratio], [height, ratio, -1])
    rows = tf.reduce_sum(tf.cast(bands, tf.int16), 1)
    sums = tf.reduce_sum(tf.reshape(rows, [height, width, ratio, tf.shape(pixels)[2]]), 2)
    return tf.cast((sums + ratio**2 // 2) // ratio**2, tf.uint8)


def cut_box(pixels: tf.Tensor, choose: ChooseBox, settings: Preprocessing) -> tf.Tensor:
    """The chosen box of a decoded image, shrunk as `settings` say."""
    part = whole = cut(pixels, box := choose(tf.shape(pixels)[:2]))
    if settings.shrink == "blocks":
        part = at_ratio(box, settings.size, functools.partial(_block_means, whole))
    return _with_channels(part, settings.channels)


def shrunk_jpeg(
    image: tf.Tensor,
    settings: Preprocessing,
    whole: Callable[[], tf.Tensor],
    by_decoder: Callable[[], tf.Tensor],
) -> tf.Tensor:
    """Takes the second way to shrink a JPEG if `settings` say so, or if it is too large."""
    if settings.shrink == "jpeg":
        return by_decoder()
    pixels = tf.reduce_prod(tf.image.extract_jpeg_shape(image, tf.int64)[:2])
    return tf.cond(pixels > MOST_WHOLE_JPEG_PIXELS, by_decoder, whole)


def decode_box(
    image: tf.Tensor, choose: ChooseBox, settings: Preprocessing, fast: bool = False
) -> tf.Tensor:
    """The chosen box, and of a large image only at the scale that `settings` need.

    `fast` gives up the last bit of accuracy of JPEG decoding, which training does not miss.
    """
    if image.dtype != tf.string:
        return cut_box(image, choose, settings)

    def whole() -> tf.Tensor:
        return cut_box(tf.io.decode_jpeg(image, 3, dct_method="INTEGER_ACCURATE"), choose, settings)

    def by_decoder() -> tf.Tensor:
        box = choose(tf.image.extract_jpeg_shape(image)[:2])

        def shrunk(ratio: int) -> tf.Tensor:
            return tf.io.decode_and_crop_jpeg(
                image,
                box // ratio if ratio > 1 else box,
                channels=settings.channels,
                ratio=ratio,
                fancy_upscaling=not fast,
                dct_method="INTEGER_FAST" if fast else "INTEGER_ACCURATE",
            )

        return at_ratio(box, settings.size, shrunk)

    def jpeg() -> tf.Tensor:
        box = by_decoder() if fast else shrunk_jpeg(image, settings, whole, by_decoder)
        return jpeg_in_srgb(box, FileBytes(image)) if settings.applies_profiles else box

    is_jpeg = tf.equal(tf.strings.substr(image, 0, 2), b"\xff\xd8")
    return tf.cond(is_jpeg, jpeg, lambda: cut_box(_decode_other(image), choose, settings))


def to_bytes(pixels: tf.Tensor) -> tf.Tensor:
    """Rounds floats that already lie in 0..255."""
    return tf.cast(pixels + 0.5, tf.uint8)


def to_square(pixels: tf.Tensor, settings: Preprocessing) -> tf.Tensor:
    """Resizes, with half-pixel centres, to float32 [size, size, channels]."""
    size, method = settings.size, settings.interpolation
    # Bilinear resizing stays as ML-Images' has always been. The others smooth as Pillow does.
    resized = functools.partial(tf.image.resize, method=method, antialias=method != "bilinear")
    if settings.resize == "pad":
        shape = tf.cast(tf.shape(pixels)[:2], tf.float32)
        inner = tf.maximum(1, tf.cast(tf.round(shape * size / tf.reduce_max(shape)), tf.int32))
        square = tf.image.resize_with_crop_or_pad(resized(pixels, inner), size, size)
    else:
        square = resized(pixels, [size, size])
    if method != "bilinear":  # The others overshoot, or keep the integer type.
        square = tf.clip_by_value(tf.cast(square, tf.float32), 0.0, 255.0)
    return tf.ensure_shape(square, [size, size, settings.channels])


def placed_box(shape: tf.Tensor, resize: str) -> tf.Tensor:
    """The central part that `resize` takes."""
    sides = tf.cast(shape, tf.float32)
    if resize == "crop":
        sides *= CROP_FRACTION
    elif resize == "center":
        sides = tf.fill([2], tf.reduce_min(sides) * CENTER_FRACTION)
    extent = tf.maximum(1, tf.cast(tf.round(sides), tf.int32))
    return tf.concat([(shape - extent) // 2, extent], 0)


def evaluation_view(image: tf.Tensor, settings: Preprocessing) -> tf.Tensor:
    choose = functools.partial(placed_box, resize=settings.resize)
    return to_bytes(to_square(decode_box(image, choose, settings), settings))
