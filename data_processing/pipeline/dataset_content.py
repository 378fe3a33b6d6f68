"""Tells one `tf.data.Dataset` from another, though it may be shuffled and randomly augmented.

Its content is written as words: the length, a digest of the types and shapes, a digest of the
whole examples, and one for each of their tensors. No digest depends on the examples' order.
"""

import math
from typing import Any

import numpy as np
import tensorflow as tf
import xxhash
from google.protobuf.message import DecodeError

from polytag.support.console import progress

_BATCH_VALUES, _VARYING_VALUES = 1 << 22, 1 << 18


def _row_hashes(rows: np.ndarray) -> list[int]:
    if rows.dtype == object:
        return [xxhash.xxh3_64_intdigest(b"\0".join(row)) for row in rows.reshape(len(rows), -1)]
    return [xxhash.xxh3_64_intdigest(row.tobytes()) for row in rows]


def _is_fixed(spec: Any) -> bool:
    return isinstance(spec, tf.TensorSpec) and spec.shape.is_fully_defined()


def _batchable(*parts: Any) -> tuple[tf.Tensor, ...]:
    """Turns each tensor whose shape can vary into a string."""

    def serialized(value: Any) -> tf.Tensor:
        components = tf.nest.flatten(value, expand_composites=True)
        return tf.strings.join([tf.io.serialize_tensor(each) for each in components])

    values = tf.nest.flatten(parts)
    return tuple(v if _is_fixed(tf.type_spec_from_value(v)) else serialized(v) for v in values)


def dataset_content(dataset: tf.data.Dataset, length: int) -> str:
    specs = tf.nest.flatten(dataset.element_spec)
    layout = ascii([(spec.dtype.name, spec.shape.as_list()) for spec in specs])
    words = [f"dataset/{length}", xxhash.xxh3_64_hexdigest(layout.encode())]
    values = sum(math.prod(s.shape) if _is_fixed(s) else _VARYING_VALUES for s in specs)
    sums = np.zeros(1 + len(specs), np.uint64)
    batches = dataset.map(_batchable).batch(int(np.clip(_BATCH_VALUES // max(1, values), 1, 1024)))
    with progress(total=length, desc="recognising the dataset") as bar:
        for batch in batches.as_numpy_iterator():
            hashes = np.array([_row_hashes(rows) for rows in tf.nest.flatten(batch)], np.uint64).T
            sums += np.c_[np.array(_row_hashes(hashes), np.uint64), hashes].sum(0, np.uint64)
            bar.update(len(hashes))
    return " ".join(words + [f"{int(total):x}" for total in sums])


def _draws_random_numbers(dataset: tf.data.Dataset) -> bool:
    """Such a dataset can repeat itself within a process, and still differ in the next."""
    try:
        variant = tf.data.experimental.to_variant(dataset)
        written = tf.raw_ops.DatasetToGraphV2(input_dataset=variant, external_state_policy=1)
        graph = tf.compat.v1.GraphDef.FromString(written.numpy())
    except (tf.errors.OpError, DecodeError):
        return True
    nodes = [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
    return any("Random" in node.op for node in nodes)


def certainly_differs(dataset: tf.data.Dataset, length: int, content: str, other: str) -> bool:
    """A digest counts only if a second reading gives it again. `content` is the first's."""
    own, theirs = content.split(), other.split()
    if own == theirs or own[:2] != theirs[:2] or len(own) != len(theirs):
        return own[:2] != theirs[:2]
    again = dataset_content(dataset, length).split()
    labels = len(tf.nest.flatten(dataset.element_spec[1]))
    counted = slice(-labels, None) if _draws_random_numbers(dataset) else slice(None)
    return any(a == b != c for a, b, c in list(zip(own, again, theirs, strict=True))[counted])
