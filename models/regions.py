"""Region pooling: a small feature map for each box, from one pass over the image."""

import tensorflow as tf

CROP_SIZE = 14


def pool_regions(feature_map: tf.Tensor, boxes: tf.Tensor, image_sizes: tf.Tensor) -> tf.Tensor:
    """Returns [boxes, 7, 7, channels].

    `boxes` are rows of (image index, x0, y0, x1, y1) in pixels, and `image_sizes` rows of
    (height, width). Coordinate 0 lies on the first cell of the map and the image's side on the
    last.
    """
    owners = tf.cast(boxes[:, 0], tf.int32)
    sizes = tf.gather(tf.cast(image_sizes, tf.float32), owners)
    corners = tf.gather(boxes, [2, 1, 4, 3], axis=1) / tf.tile(sizes, [1, 2])
    # Just inside the map: rounding past its edge would read zeros.
    corners = tf.clip_by_value(corners, 0.0, 1 - 1e-6)
    crops = tf.image.crop_and_resize(feature_map, corners, owners, [CROP_SIZE, CROP_SIZE])
    return tf.nn.max_pool2d(crops, 2, 2, "VALID")
