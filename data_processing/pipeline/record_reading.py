"""Reads windows of records in TensorFlow, which verifies their checksums."""

import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from polytag.data_processing.pipeline.bucket_reads import spooled
from polytag.data_processing.pipeline.order import Window
from polytag.data_processing.pipeline.read_plans import (
    BYTES,
    OFFSET,
    RECORDS,
    SHARD,
    ReadPlan,
    plan_reads,
)
from polytag.data_processing.records.split import Split
from polytag.support.buckets import BucketPath

Windows = Callable[[], Iterator[Window]]
_PARALLEL_READS = 8


class Records(NamedTuple):
    """A window's serialized records. They are shared, and only copied by whoever decodes one."""

    read: tf.Tensor
    passed_on: tf.Tensor

    def at(self, place: tf.Tensor) -> tf.Tensor:
        return tf.cond(
            place >= 0,
            lambda: tf.gather(self.read, place),
            lambda: tf.gather(self.passed_on, -1 - place),
        )


def read_at_once(file: tf.Tensor, read: tf.Tensor) -> tf.data.Dataset:
    variant = tf.raw_ops.TFRecordDatasetV2(
        filenames=file[None],
        compression_type="",
        buffer_size=read[BYTES],
        byte_offsets=read[OFFSET][None],
    )
    payloads = tf.data.experimental.from_variant(variant, tf.TensorSpec([], tf.string))
    return payloads.take(read[RECORDS]).batch(read[RECORDS])


def in_parallel(read: Callable[..., tf.data.Dataset], files: Any, reads: Any) -> tf.data.Dataset:
    # Each read is one element and the block is longer, so the reads keep their order.
    return tf.data.Dataset.from_tensor_slices((files, reads)).interleave(
        read, _PARALLEL_READS, 2, _PARALLEL_READS, deterministic=True
    )


def untuned(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Every count of threads is given, and the tuner would only time each record at each stage."""
    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.with_options(options)


def _located(split: Split, plans: Iterator[ReadPlan]) -> Iterator[tuple[np.ndarray, ReadPlan]]:
    """Each plan, with the name of a local file for each of its reads."""
    if isinstance(split.folder, BucketPath):
        return spooled(plans, split.files)
    shards = np.array([os.fsencode(str(path)) for path in split.files], object)
    return ((shards[plan.reads[:, SHARD]], plan) for plan in plans)


def read_windows(split: Split, windows: Windows) -> tf.data.Dataset:
    """Yields each window's `Records`, its images' (place, position, valid), and its epoch."""

    def plans() -> Iterator[tuple[Any, ...]]:
        for files, plan in _located(split, plan_reads(split.index, windows())):
            images = plan.places, plan.window.positions, plan.window.valid
            yield files, plan.reads, plan.passed_on, images, plan.window.epoch

    def read(files: Any, reads: Any, *rest: Any) -> tf.data.Dataset:
        parts = in_parallel(read_at_once, files, reads)
        # These two move the records, where a concatenation would copy them.
        whole = parts.unbatch().batch(tf.reduce_sum(reads[:, RECORDS]))
        return whole.map(lambda payloads: (payloads, *rest))

    def pass_on(held: tf.Tensor, window: Any) -> Any:
        payloads, passed_on, *rest = window
        return tf.gather(payloads, passed_on), (Records(payloads, held), *rest)

    vector = tf.TensorSpec([None], tf.int64)
    signature = (
        tf.TensorSpec([None], tf.string),
        tf.TensorSpec([None, 4], tf.int64),
        vector,
        (vector, vector, tf.TensorSpec([None], tf.bool)),
        tf.TensorSpec([], tf.int64),
    )
    planned = tf.data.Dataset.from_generator(plans, output_signature=signature)
    return untuned(planned.flat_map(read).scan(tf.zeros([0], tf.string), pass_on).prefetch(1))
