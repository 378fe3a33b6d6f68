"""Training views. Every random choice follows from the seed that is passed in."""

import math

import numpy as np
import tensorflow as tf

from polytag.data_processing.images.preprocessing import Preprocessing
from polytag.data_processing.pipeline.preprocessing import (
    decode_box,
    evaluation_view,
    to_bytes,
    to_square,
)

_RGB_TO_YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])
# In YIQ, saturation scales the two chroma axes and hue turns them. As matrices on RGB rows:
_KEEP_LUMA, _KEEP_CHROMA, _TURN_CHROMA = (
    (np.linalg.inv(_RGB_TO_YIQ) @ np.array(part) @ _RGB_TO_YIQ).T.astype(np.float32)
    for part in (np.diag([1, 0, 0]), np.diag([0, 1, 1]), [[0, 0, 0], [0, 0, -1], [0, 1, 0]])
)
_NOMINAL_SIDE = 1024


def random_box(shape: tf.Tensor, seed: tf.Tensor, min_area: float, relative: bool) -> tf.Tensor:
    """A box of at least `min_area` of the image, with an aspect from 0.75 to 1.33.

    With `relative`, the aspect is measured against the image's own, so that training sees the
    proportions that evaluation will.
    """
    frame = tf.constant([_NOMINAL_SIDE] * 2) if relative else shape
    begin, extent, _ = tf.image.stateless_sample_distorted_bounding_box(
        tf.concat([frame, [3]], 0),
        tf.zeros([1, 0, 4]),
        seed,
        min_object_covered=0.0,
        aspect_ratio_range=(0.75, 1.33),
        area_range=(min_area, 1.0),
        use_image_if_no_bounding_boxes=True,
    )
    begin, extent = begin[:2], extent[:2]
    if relative:
        begin, extent = begin * shape // frame, tf.maximum(1, extent * shape // frame)
    return tf.concat([begin, extent], 0)


def rotate(pixels: tf.Tensor, angle: tf.Tensor) -> tf.Tensor:
    """Turns a square about its centre, taking the nearest pixel and filling with black."""
    size, channels = pixels.shape[1:]
    axis = np.arange(size, dtype=np.float32) - (size - 1) / 2
    along, across = tf.cos(angle) * axis, tf.sin(angle) * axis
    # A lookup is several times faster than TensorFlow's projective transform. It reads from a
    # copy with a black frame, onto which everything outside is clipped.
    shift = (size - 1) / 2 + 1.5
    rows = tf.clip_by_value((along + shift)[:, None] + across, 0, size + 1)
    columns = tf.clip_by_value((shift - across)[:, None] + along, 0, size + 1)
    framed = tf.pad(tf.reshape(pixels, [size, -1]), [[1, 1], [channels, channels]])
    places = tf.cast(rows, tf.int32) * (size + 2) + tf.cast(columns, tf.int32)
    return tf.gather(tf.reshape(framed, [-1, channels]), places)


def _colour_change(draws: tf.Tensor, channels: int) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Brightness, contrast, and the matrix of saturation and hue, each as [..., rows, columns]."""
    values = draws * [32.0, 0.5, 0.2 * 2 * math.pi, 0.5] + [0.0, 1.0, 0.0, 1.0]
    brightness, saturation, hue, contrast = tf.unstack(values[..., None, None], axis=-3)
    colour = tf.ones_like(contrast)
    if channels == 3:
        colour = _KEEP_LUMA + saturation * (tf.cos(hue) * _KEEP_CHROMA + tf.sin(hue) * _TURN_CHROMA)
    return brightness, contrast, colour


def jitter(pixels: tf.Tensor, draws: tf.Tensor) -> tf.Tensor:
    """Brightness, saturation, hue and contrast as one affine map. `draws` are in [-1, 1)."""
    size, channels = pixels.shape[1:]
    brightness, contrast, colour = _colour_change(draws, channels)
    # Reductions and broadcasts over an axis of three are slow, so they go by image rows.
    lines = tf.reshape(pixels, [size, size * channels])
    mean = tf.reduce_mean(tf.reshape(tf.reduce_mean(lines, 0), [size, channels]), 0, keepdims=True)
    offset = (1 - contrast) * tf.matmul(mean, colour) + brightness
    mixed = tf.matmul(tf.reshape(pixels, [-1, channels]), contrast * colour)
    shifted = tf.nn.bias_add(tf.reshape(mixed, lines.shape), tf.tile(offset[0], [size]))
    return tf.reshape(tf.clip_by_value(shifted, 0.0, 255.0), pixels.shape)


def _random_square(
    image: tf.Tensor, seed: tf.Tensor, settings: Preprocessing, augment: str, min_area: float
) -> tuple[tf.Tensor, tf.Tensor]:
    """A float32 crop, and the draws for the rest: flip, which third, angle, and four colours."""
    relative = augment != "mlimages" and settings.resize != "center"
    cut = decode_box(
        image,
        lambda shape: random_box(shape, seed, min_area, relative),
        settings,
        fast=True,
    )
    draws = tf.random.stateless_uniform([7], seed + [1 << 40, 0], -1.0, 1.0)
    return to_square(cut, settings), draws


def training_view(
    image: tf.Tensor, seed: tf.Tensor, settings: Preprocessing, augment: str, min_area: float
) -> tf.Tensor:
    """A uint8 square. `augment` is "mlimages", "light", "crop" or "none"."""
    if augment == "none":
        return evaluation_view(image, settings)
    square, draws = _random_square(image, seed, settings, augment, min_area)
    if augment == "crop":
        return to_bytes(square)
    flip, kind, angle, colours = draws[0], draws[1], draws[2], draws[3:]
    if augment == "light":
        view = to_bytes(square)
    else:
        view = tf.switch_case(
            tf.cast((kind + 1) * 1.5, tf.int32),
            [
                lambda: to_bytes(jitter(rotate(square, angle * (math.pi / 4)), colours)),
                lambda: to_bytes(jitter(square, colours)),
                lambda: to_bytes(square),
            ],
        )
    return tf.cond(flip < 0, lambda: tf.reverse(view, [1]), lambda: view)


def unfinished_view(
    image: tf.Tensor, seed: tf.Tensor, settings: Preprocessing, augment: str, min_area: float
) -> dict[str, tf.Tensor]:
    """The host's part of `training_view`: the crop, and the draws for `finish_views`."""
    square, draws = _random_square(image, seed, settings, augment, min_area)
    rest = {} if augment == "crop" else {"draws": draws[:1] if augment == "light" else draws}
    return {"image": to_bytes(square)} | rest


def _flip_and_rotate(pixels: tf.Tensor, flip: tf.Tensor, angle: tf.Tensor) -> tf.Tensor:
    size = pixels.shape[1]
    centre, sign, zero = (size - 1) / 2, tf.where(flip < 0, -1.0, 1.0), tf.zeros_like(flip)
    cos, sin = tf.cos(angle), tf.sin(angle)
    # The column, and then the row, that a pixel comes from: weights of its own two, and a constant.
    column = [sign * cos, -sin, centre * (1 - sign * cos + sin)]
    row = [sign * sin, cos, centre * (1 - sign * sin - cos)]
    with tf.device("/device:CPU:0"):  # The op reads it there; a GPU's own zero would be fetched.
        black = tf.constant(0.0)
    return tf.raw_ops.ImageProjectiveTransformV3(
        images=pixels,
        transforms=tf.stack([*column, *row, zero, zero], 1),
        output_shape=[size, size],
        fill_value=black,
        interpolation="NEAREST",
    )


def _jitter_batch(pixels: tf.Tensor, draws: tf.Tensor) -> tf.Tensor:
    _, size, _, channels = pixels.shape
    brightness, contrast, colour = _colour_change(draws, channels)
    points = tf.reshape(pixels, [-1, size * size, channels])
    offset = (1 - contrast) * tf.matmul(tf.reduce_mean(points, 1, True), colour) + brightness
    mixed = tf.matmul(points, contrast * colour) + offset
    return tf.reshape(tf.clip_by_value(mixed, 0.0, 255.0), [-1, size, size, channels])


def finish_views(features: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    """The rest of `training_view`, for a whole batch on the training device, where it is due."""
    if "draws" not in features:
        return features
    pixels, draws = tf.cast(features["image"], tf.float32), features["draws"]
    if draws.shape[1] == 1:
        pixels = _flip_and_rotate(pixels, draws[:, 0], tf.zeros_like(draws[:, 0]))
    else:
        third = (draws[:, 1] + 1) * 1.5
        angle = tf.where(third < 1, draws[:, 2] * (math.pi / 4), 0.0)
        colours = tf.where(third[:, None] < 2, draws[:, 3:], 0.0)  # Zeros change nothing.
        pixels = _jitter_batch(_flip_and_rotate(pixels, draws[:, 0], angle), colours)
    others = {name: value for name, value in features.items() if name != "draws"}
    return others | {"image": tf.reshape(to_bytes(pixels), tf.shape(features["image"]))}
