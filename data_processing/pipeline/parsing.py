"""The record layouts, as TensorFlow sees them. `records/examples.py` is their NumPy twin."""

import tensorflow as tf

from polytag.data_processing.records import examples, tfds_labels

_BYTES = tf.io.FixedLenFeature([], tf.string)
_INT = tf.io.FixedLenFeature([], tf.int64)
_INTS = tf.io.FixedLenSequenceFeature([], tf.int64, allow_missing=True)
_FLOATS = tf.io.FixedLenSequenceFeature([], tf.float32, allow_missing=True)


def _tfds_labels(listed: tf.Tensor, further: tf.Tensor, form: str) -> tuple[tf.Tensor, tf.Tensor]:
    if form in tfds_labels.FULL_CONFIDENCE:
        values = tf.cast(further, tf.float32) / tfds_labels.FULL_CONFIDENCE[form]
        ranks = tf.where(values > 0, values, 2.0)
    else:
        own, other = (examples.UNKNOWN, 1.0) if form == tfds_labels.DIFFICULT else (1.0, 0.0)
        ranks = tf.concat([tf.fill(tf.shape(listed), own), tf.fill(tf.shape(further), other)], 0)
        listed = tf.concat([listed, further], 0)
    ids, places = tf.unique(listed)
    highest = tf.math.unsorted_segment_max(ranks, places, tf.size(ids))
    return ids, tf.where(highest > 1, 0.0, highest)


def parse(payload: tf.Tensor, layout: str) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
    """Returns the image (encoded, or uint8 pixels for raw arrays) and its sparse labels.

    `ids` are class indices plus one, so that the zeros which pad a batch name no class.
    """
    key, form = tfds_labels.key_and_form(layout)
    schema = {
        examples.POLYTAG: {
            "image": _BYTES,
            "label_ids": _INTS,
            "label_values": _FLOATS,
            "unlisted": _INT,
        },
        examples.MLIMAGES: {"image": _BYTES, key: _BYTES},
        examples.RAW: {
            "image_raw": _BYTES,
            "height": _INT,
            "width": _INT,
            "depth": _INT,
            key: _INTS,
        },
    }.get(layout, {"image": _BYTES, key: _INTS})
    if form:
        schema[tfds_labels.KEYS[form]] = _FLOATS if form == tfds_labels.CONFIDENCES else _INTS
    found = tf.io.parse_single_example(payload, schema)
    if layout == examples.POLYTAG:
        ids, values, unlisted = found["label_ids"], found["label_values"], found["unlisted"]
    elif layout == examples.MLIMAGES:
        dense = tf.io.decode_raw(found[key], tf.float32)
        ids = tf.where(tf.not_equal(dense, 0.0))[:, 0]
        values, unlisted = tf.gather(dense, ids), 0
    elif form:
        ids, values = _tfds_labels(found[key], found[tfds_labels.KEYS[form]], form)
        unlisted = -1 if form in tfds_labels.OPEN_ENDED else 0
    else:
        ids = tf.unique(found[key]).y
        values = tf.ones_like(ids, tf.float32)
        unlisted = tf.where(tf.reduce_any(ids < 0), -1, 0)
    if layout == examples.RAW:
        shape = [found["height"], found["width"], found["depth"]]
        image = tf.reshape(tf.io.decode_raw(found["image_raw"], tf.uint8), shape)
    else:
        image = found["image"]
    return image, {"ids": ids + 1, "values": values, "unlisted": tf.cast(unlisted, tf.float32)}


def dense_labels(labels: dict[str, tf.Tensor], class_num: int) -> tf.Tensor:
    """A batch of sparse labels as [batch, classes]; meant to run on the training device."""
    ids = labels["ids"]
    # int32 shapes stay on the host. int64 ones would go to a GPU, and have to be fetched again.
    shape = tf.shape(ids)
    rows = tf.broadcast_to(tf.cast(tf.range(shape[0]), tf.int64)[:, None], shape)
    unlisted = labels["unlisted"][:, None]
    filled = tf.broadcast_to(unlisted, [shape[0], class_num + 1])
    dense = tf.tensor_scatter_nd_update(filled, tf.stack([rows, ids], -1), labels["values"])
    return tf.ensure_shape(dense[:, 1:], [ids.shape[0], class_num])
