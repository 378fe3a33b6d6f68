"""From an encoded image to the uint8 square that the network takes, without randomness."""

import functools
from collections.abc import Callable
from dataclasses import replace

import tensorflow as tf

from polytag.data_processing.squares import CENTER_FRACTION, Preprocessing

# Takes the image's [height, width]; gives [top, left, height, width].
ChooseBox = Callable[[tf.Tensor], tf.Tensor]


def _decode_other(data: tf.Tensor, channels: int) -> tf.Tensor:
    def png() -> tf.Tensor:
        pixels = tf.io.decode_png(data, channels=4)

        def over_white() -> tf.Tensor:
            values = tf.cast(pixels, tf.float32)
            return to_bytes(255 - (255 - values[..., :3]) * values[..., 3:] / 255)

        return tf.cond(tf.reduce_min(pixels[..., 3]) < 255, over_white, lambda: pixels[..., :3])

    def other() -> tf.Tensor:
        return tf.io.decode_image(data, channels=3, expand_animations=False)

    is_png = tf.equal(tf.strings.substr(data, 0, 4), b"\x89PNG")
    return _with_channels(tf.cond(is_png, png, other), channels)


def in_pixel_range(data: tf.Tensor, low: float, high: float) -> tf.Tensor:
    """A 16-bit PNG becomes an 8-bit one, as in conversion. Other images stay as they are."""

    def scaled() -> tf.Tensor:
        values = tf.cast(tf.io.decode_png(data, dtype=tf.uint16), tf.float32)
        channels = tf.shape(values)[-1]
        is_alpha = (tf.range(channels) == channels - 1) & (channels % 2 == 0)
        levels = tf.where(is_alpha, values / 257, (values - low) / ((high - low) / 255))
        return tf.io.encode_png(to_bytes(tf.clip_by_value(levels, 0, 255)), compression=1)

    header = tf.io.decode_raw(data, tf.uint8, fixed_length=25)  # It ends with the bit depth.
    is_deep = tf.equal(tf.strings.substr(data, 0, 4), b"\x89PNG") & (header[24] == 16)
    return tf.cond(is_deep, scaled, lambda: data)


def _with_channels(pixels: tf.Tensor, channels: int) -> tf.Tensor:
    """Grey is repeated to three channels; colour is weighted to one."""
    last = tf.shape(pixels)[-1] - 1
    colour = pixels if pixels.shape[-1] == 3 else tf.gather(pixels, _rgb_of(last), axis=-1)
    if channels == 1:
        colour = to_bytes(tf.tensordot(tf.cast(colour, tf.float32), [[0.299], [0.587], [0.114]], 1))
    return tf.ensure_shape(colour, [None, None, channels])


def _rgb_of(last_channel: tf.Tensor) -> tf.Tensor:
    return tf.where(last_channel >= 2, [0, 1, 2], [0, 0, 0])


def _cut(pixels: tf.Tensor, choose: ChooseBox) -> tf.Tensor:
    top, left, height, width = tf.unstack(choose(tf.shape(pixels)[:2]), 4)
    return pixels[top : top + height, left : left + width]


def decode_box(
    image: tf.Tensor, choose: ChooseBox, size: int, channels: int, fast: bool = False
) -> tf.Tensor:
    """Decodes only the chosen box, and of a large JPEG only at the scale that `size` needs.

    `fast` gives up the last bit of accuracy of JPEG decoding, which training does not miss.
    """
    if image.dtype != tf.string:
        return _cut(_with_channels(image, channels), choose)

    def jpeg() -> tf.Tensor:
        box = choose(tf.image.extract_jpeg_shape(image)[:2])

        def at_scale(ratio: int) -> tf.Tensor:
            return tf.io.decode_and_crop_jpeg(
                image,
                box // ratio if ratio > 1 else box,
                channels=channels,
                ratio=ratio,
                fancy_upscaling=not fast,
                dct_method="INTEGER_FAST" if fast else "INTEGER_ACCURATE",
            )

        enough = tf.reduce_min(box[2:]) >= [2 * size, 4 * size, 8 * size]
        scales = [functools.partial(at_scale, ratio) for ratio in (1, 2, 4, 8)]
        return tf.switch_case(tf.reduce_sum(tf.cast(enough, tf.int32)), scales)

    is_jpeg = tf.equal(tf.strings.substr(image, 0, 2), b"\xff\xd8")
    return tf.cond(is_jpeg, jpeg, lambda: _cut(_decode_other(image, channels), choose))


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


def _placed_box(shape: tf.Tensor, resize: str, place: tuple[float, float]) -> tf.Tensor:
    sides = tf.cast(shape, tf.float32)
    if resize == "crop":
        sides *= 0.8
    elif resize == "center":
        sides = tf.fill([2], tf.reduce_min(sides) * CENTER_FRACTION)
    extent = tf.maximum(1, tf.cast(tf.round(sides), tf.int32))
    corner = tf.cast(tf.cast(shape - extent, tf.float32) * place, tf.int32)
    return tf.concat([corner, extent], 0)


def evaluation_view(
    image: tf.Tensor, settings: Preprocessing, place: tuple[float, float] = (0.5, 0.5)
) -> tf.Tensor:
    """The one view that evaluation, prediction and the export all use."""
    choose = functools.partial(_placed_box, resize=settings.resize, place=place)
    return to_bytes(
        to_square(decode_box(image, choose, settings.size, settings.channels), settings)
    )


def ten_views(image: tf.Tensor, settings: Preprocessing) -> tf.Tensor:
    """The corners and the centre at ML-Images' 224-of-256 scale, each also mirrored."""
    crops = replace(settings, resize="center")
    places = [(0.0, 0.0), (0.0, 1.0), (1.0, 0.0), (1.0, 1.0), (0.5, 0.5)]
    views = tf.stack([evaluation_view(image, crops, place) for place in places])
    return tf.concat([views, tf.reverse(views, [2])], 0)
