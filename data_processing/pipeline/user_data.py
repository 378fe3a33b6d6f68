"""Batches from a user's arrays or `tf.data.Dataset`, in the form that records give them.

Each batch is ({"inputs", "position", "valid"}, labels), or without labels just (features,).
"""

import functools
import hashlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from polytag.data_processing.pipeline.dataset_content import certainly_differs, dataset_content
from polytag.data_processing.pipeline.order import Share
from polytag.support.arrays import digest_of
from polytag.support.console import progress
from polytag.support.errors import UserError


def as_tuples(nest: Any) -> Any:
    """tf.data takes a list for one tensor, not for several."""
    if isinstance(nest, dict):
        return {key: as_tuples(value) for key, value in nest.items()}
    if isinstance(nest, list | tuple) and nest and not np.isscalar(nest[0]) and not _is_rows(nest):
        return tuple(as_tuples(value) for value in nest)
    return np.asarray(nest)


def _is_rows(nest: Any) -> bool:
    return isinstance(nest[0], list | tuple) and bool(nest[0]) and np.isscalar(nest[0][0])


def _batch(position: Any, valid: Any, features: Any, *labels: Any) -> tuple[Any, ...]:
    def narrow(tensor: tf.Tensor) -> tf.Tensor:
        return tf.cast(tensor, tf.float32) if tensor.dtype == tf.float64 else tensor

    features, labels = tf.nest.map_structure(narrow, (features, labels))
    return {"inputs": features, "position": position, "valid": valid}, *labels


class ArrayInput:
    """`parts` is (features, labels) or (features,). The order is the same as for records."""

    def __init__(self, parts: tuple[Any, ...]) -> None:
        self._parts = tuple(as_tuples(part) for part in parts)
        arrays = tf.nest.flatten(self._parts)
        lengths = {len(array) if array.ndim else 0 for array in arrays}
        if len(lengths) != 1 or 0 in lengths:
            raise UserError(f"all arrays need the same, non-zero length, not {sorted(lengths)}")
        if any(array.dtype.kind not in "biufS" for array in arrays):
            raise UserError("arrays must hold numbers or bytes")
        self._length, self._content = lengths.pop(), ""

    def __len__(self) -> int:
        return self._length

    def digest(self) -> str:
        """Of the shapes and a sample of the rows."""
        digest = hashlib.sha256()
        for array in tf.nest.flatten(self._parts):
            digest.update(repr(array.shape).encode() + array[:: len(self) // 64 + 1].tobytes())
        return digest.hexdigest()[:16]

    def content(self) -> str:
        if not self._content:
            arrays = tf.nest.flatten(self._parts)
            self._content = digest_of({str(place): array for place, array in enumerate(arrays)})
        return self._content

    def has_content(self, content: str) -> bool:
        return content == self.content()

    sample, overlaps = content, has_content

    def _dataset(self, rows: Any, batch_size: int | None) -> tf.data.Dataset:
        def batches() -> Iterator[Any]:
            for positions, valid in rows():
                yield positions, valid, *tf.nest.map_structure(lambda a: a[positions], self._parts)  # noqa: B023

        def spec(array: np.ndarray) -> tf.TensorSpec:
            kind = tf.string if array.dtype.kind == "S" else array.dtype
            return tf.TensorSpec([batch_size, *array.shape[1:]], kind)

        specs = tf.nest.map_structure(
            spec, (np.zeros(0, np.int64), np.zeros(0, bool), *self._parts)
        )
        return (
            tf.data.Dataset.from_generator(batches, output_signature=specs).map(_batch).prefetch(2)
        )

    def training(self, share: Share, batch_size: int) -> tf.data.Dataset:
        def rows() -> Iterator[Any]:
            for window in share.windows():
                yield from zip(*(part.reshape(-1, batch_size) for part in window[:2]), strict=True)

        return self._dataset(rows, batch_size)

    def evaluation(self, batch_size: int) -> tf.data.Dataset:
        def rows() -> Iterator[Any]:
            for start in range(0, len(self), batch_size):
                positions = np.arange(start, min(start + batch_size, len(self)))
                yield positions, np.ones(len(positions), bool)

        return self._dataset(rows, None)


class DatasetInput:
    """A finite dataset of (features, labels), or of features when not `labelled`.

    If every first dimension is unknown, the elements are taken as batches. A dataset has no
    index, so every worker reads all of it and a resume reads the epoch up to its place.
    """

    def __init__(self, dataset: tf.data.Dataset, labelled: bool) -> None:
        specs = tf.nest.flatten(dataset.element_spec)
        if any(spec.shape.rank is None for spec in specs):
            raise UserError("the dataset's shapes are unknown; set them with tf.ensure_shape")
        if all(spec.shape.rank and spec.shape[0] is None for spec in specs):
            dataset = dataset.unbatch()
        if not labelled:
            dataset = dataset.map(lambda *parts: (parts if len(parts) > 1 else parts[0],))
        elif not isinstance(dataset.element_spec, tuple) or len(dataset.element_spec) != 2:
            raise UserError("the dataset must yield pairs of (features, labels)")
        self._dataset, self._length = dataset, int(dataset.cardinality())
        if self._length == tf.data.INFINITE_CARDINALITY:
            raise UserError("the dataset must be one finite epoch: remove repeat()")
        if self._length < 0:
            self._length = sum(1 for _ in progress(dataset, desc="counting"))
        if not self._length:
            raise UserError("the dataset is empty")

    def __len__(self) -> int:
        return self._length

    def digest(self) -> str:
        return f"dataset of {len(self)}"

    @functools.cached_property
    def _content(self) -> str:
        return dataset_content(self._dataset, len(self))

    def content(self) -> str:
        return self._content

    def has_content(self, content: str) -> bool:
        return not certainly_differs(self._dataset, len(self), self._content, content)

    def sample(self) -> str:
        return self._content

    def overlaps(self, sample: str) -> bool:
        return self.has_content(sample)

    def _examples(self) -> tf.data.Dataset:
        if tf.compat.v1.executing_eagerly_outside_functions():
            return self._dataset
        # An Estimator's graph cannot hold a dataset that was made outside it.
        specs = self._dataset.element_spec
        return tf.data.Dataset.from_generator(
            self._dataset.as_numpy_iterator, output_signature=specs
        )

    def training(self, share: Share, batch_size: int) -> tf.data.Dataset:
        order, examples = share.order, self._examples().enumerate()
        steps = math.ceil(len(self) / order.batch_size)

        def epoch(number: tf.Tensor) -> tf.data.Dataset:
            mixed = examples.shuffle(order.shuffle_buffer, order.seed + number, False)
            filled = mixed.repeat().take(steps * order.batch_size).enumerate()
            return filled.map(lambda place, pair: _batch(pair[0], place < len(self), *pair[1]))

        def own_lanes(*batch: Any) -> Any:
            return tf.nest.map_structure(lambda rows: rows[share.lanes], batch)

        stream = tf.data.Dataset.range(share.epoch, 1 << 40).flat_map(epoch)
        own = stream.batch(order.batch_size).skip(share.skip_steps).map(own_lanes)
        return own.unbatch().batch(batch_size, drop_remainder=True).prefetch(2)

    def evaluation(self, batch_size: int) -> tf.data.Dataset:
        examples = self._examples().enumerate().map(lambda at, parts: _batch(at, True, *parts))
        return examples.batch(batch_size).prefetch(2)
