"""From a split and an order to batches, as `tf.data` pipelines."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from polytag.data_processing.pipeline.augmentation import training_view, unfinished_view
from polytag.data_processing.pipeline.order import Share, Window, in_sequence
from polytag.data_processing.pipeline.parsing import parse
from polytag.data_processing.pipeline.preprocessing import Preprocessing, evaluation_view
from polytag.data_processing.records.split import Split
from polytag.data_processing.records.tfrecord import FRAME_BYTES
from polytag.support.process import cores

Windows = Callable[[], Iterator[Window]]
_PARALLEL_READS = 8


def plan_reads(index: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Groups records into sequential runs.

    Returns rows of (shard, byte offset, count), and for each position its place among the
    records that those runs yield.
    """
    wanted, places = np.unique(positions, return_inverse=True)
    shard, offset, length = (index[wanted][key].astype(np.int64) for key in index.dtype.names or ())
    follows = (shard[1:] == shard[:-1]) & (offset[1:] == offset[:-1] + length[:-1] + FRAME_BYTES)
    starts = np.flatnonzero(np.append(True, ~follows))
    return np.stack([shard[starts], offset[starts], np.diff(starts, append=len(wanted))], 1), places


def read_windows(split: Split, windows: Windows) -> tf.data.Dataset:
    """Yields (serialized record, position, valid, epoch) in the windows' order."""
    files = tf.constant([str(path) for path in split.files])

    def plans() -> Iterator[tuple[Any, ...]]:
        for window in windows():
            yield (*plan_reads(split.index, window.positions), *window)

    def read_run(run: tf.Tensor) -> tf.data.Dataset:
        variant = tf.raw_ops.TFRecordDatasetV2(
            filenames=tf.gather(files, run[:1]),
            compression_type="",
            buffer_size=0,
            byte_offsets=run[1:2],
        )
        payloads = tf.data.experimental.from_variant(variant, tf.TensorSpec([], tf.string))
        return payloads.take(run[2]).batch(run[2])

    def read_window(runs: Any, places: Any, positions: Any, valid: Any, epoch: Any) -> Any:
        # Each run is one element and the block is longer, so the runs keep their order.
        runs_read = tf.data.Dataset.from_tensor_slices(runs).interleave(
            read_run, _PARALLEL_READS, 2, num_parallel_calls=_PARALLEL_READS, deterministic=True
        )
        whole = runs_read.unbatch().batch(tf.reduce_sum(runs[:, 2]))
        return whole.map(lambda payloads: (payloads, places, positions, valid, epoch))

    def deliver(payloads: Any, places: Any, positions: Any, valid: Any, epoch: Any) -> Any:
        # One at a time, since reordering the whole window would hold a second copy of it.
        rows = tf.data.Dataset.from_tensor_slices((places, positions, valid))
        return rows.map(lambda place, *rest: (tf.gather(payloads, place), *rest, epoch))

    vector = tf.TensorSpec([None], tf.int64)
    signature = (
        tf.TensorSpec([None, 3], tf.int64),
        vector,
        vector,
        tf.TensorSpec([None], tf.bool),
        tf.TensorSpec([], tf.int64),
    )
    planned = tf.data.Dataset.from_generator(plans, output_signature=signature)
    return planned.flat_map(read_window).prefetch(1).flat_map(deliver)


@dataclass(frozen=True)
class RecordInput:
    """Batches of ({"image", "position", "valid"}, sparse labels). Images stay uint8.

    With `means`, a row per record, those rows come under that key, and no image is decoded.
    """

    split: Split
    preprocessing: Preprocessing
    augment: str = "none"
    min_area: float = 0.7
    seed: int = 0
    threads: int = 0
    means: np.ndarray | None = None
    places: np.ndarray | None = None  # Each class's index in the batches, or -1 to drop it.
    augments_on_device: bool = False  # Training batches then have "draws", for `finish_views`.

    def __len__(self) -> int:
        return len(self.split)

    def _view(self, image: tf.Tensor, seed: tf.Tensor, training: bool) -> dict[str, tf.Tensor]:
        if not training or self.augment == "none":
            return {"image": evaluation_view(image, self.preprocessing)}
        how = (image, seed, self.preprocessing, self.augment, self.min_area)
        return unfinished_view(*how) if self.augments_on_device else {"image": training_view(*how)}

    def _batches(self, windows: Windows, batch_size: int, training: bool) -> tf.data.Dataset:
        def example(payload: Any, position: Any, valid: Any, epoch: Any) -> Any:
            image, labels = parse(payload, self.split.manifest.layout)
            if self.places is not None:
                labels["ids"] = tf.gather(np.append(0, self.places + 1), labels["ids"])
            if self.means is not None:
                return {"position": position, "valid": valid}, labels
            seed = tf.stack([tf.constant(self.seed, tf.int64), epoch * (1 << 40) + position])
            return self._view(image, seed, training) | {
                "position": position,
                "valid": valid,
            }, labels

        options = tf.data.Options()
        options.threading.max_intra_op_parallelism = 1
        batches = (
            read_windows(self.split, windows)
            .map(example, num_parallel_calls=self.threads or cores(), deterministic=True)
            .padded_batch(batch_size, drop_remainder=training)
        )
        if self.means is not None:
            batches = batches.map(self._with_means)
        return batches.prefetch(2).with_options(options)

    def _with_means(self, features: Any, labels: Any) -> Any:
        means, positions = self.means, features["position"]
        assert means is not None
        rows = tf.numpy_function(lambda at: means[at], [positions], tf.float32, stateful=False)
        shape = [positions.shape[0], means.shape[1]]
        return features | {"means": tf.ensure_shape(rows, shape)}, labels

    def training(self, share: Share, batch_size: int) -> tf.data.Dataset:
        return self._batches(share.windows, batch_size, training=True)

    def evaluation(self, batch_size: int, positions: np.ndarray | None = None) -> tf.data.Dataset:
        """Each image (of `positions`, if given) once and in order; the last batch may be short."""
        chosen = np.arange(len(self)) if positions is None else positions
        return self._batches(lambda: in_sequence(chosen), batch_size, training=False)
