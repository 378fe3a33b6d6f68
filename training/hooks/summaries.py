"""TensorBoard's scalars, histograms and images."""

import time
from typing import Any

import numpy as np
import tensorflow as tf
from tensorboard.plugins.histogram import metadata as histogram_metadata
from tensorboard.plugins.image import metadata as image_metadata

from polytag.data_processing.records.examples import png_bytes
from polytag.support.errors import UserError, op_cause
from polytag.support.files import make_folder
from polytag.training.hooks.base import Hook, StepResult
from polytag.training.hooks.history import Averages
from polytag.training.hooks.monitors import log_folder
from polytag.training.run import Results, Run

_BINS, _MOST_BINNED = 30, 1 << 18
_HISTOGRAM = histogram_metadata.create_summary_metadata(None, None)
_IMAGE = image_metadata.create_summary_metadata(None, None)


def write_summaries(writer: Any, step: int, values: dict[str, Any]) -> None:
    """`tf.summary.histogram` and `.image` would take 4 to 13 times as long as this."""
    with tf.device("/device:CPU:0"), writer.as_default(step):
        for tag, value in values.items():
            value = np.asarray(value)
            if value.ndim == 0:
                tf.summary.scalar(tag, value)
            elif value.ndim == 4 and value.dtype == np.uint8:
                for number, pixels in enumerate(value):
                    image = [b"%d" % pixels.shape[1], b"%d" % len(pixels), png_bytes(pixels)]
                    tf.summary.write(f"{tag}/{number}", image, metadata=_IMAGE)
            else:  # Of a regular sample when there are very many values.
                sample = value.ravel()[:: (value.size // _MOST_BINNED) | 1].astype(np.float64)
                counts, edges = np.histogram(sample[np.isfinite(sample)], _BINS)
                tf.summary.write(tag, np.c_[edges[:-1], edges[1:], counts], metadata=_HISTOGRAM)
    writer.flush()


class Summaries(Hook):
    """Losses are those of the logged step; accuracy and speed cover the interval before it."""

    def begin(self, run: Run) -> None:
        self._writers: dict[str, Any] = {}
        # This makes TensorBoard drop what a killed run logged past its last checkpoint.
        restart = tf.compat.v1.Event(step=run.step + 1, session_log={"status": "START"})
        self._restart = restart.SerializeToString()
        self._interval, self._since, self._waited = Averages({}), time.monotonic(), 0.0

    def _write(self, run: Run, name: str, values: dict[str, Any]) -> None:
        make_folder(folder := log_folder(run) / name)
        try:
            if name not in self._writers:
                writer = self._writers[name] = tf.summary.create_file_writer(str(folder))
                tf.raw_ops.ImportEvent(writer=writer._resource, event=self._restart)
            write_summaries(self._writers[name], run.step, values)
        except tf.errors.OpError as error:  # A full disk would pass for a lack of memory.
            raise UserError(f"cannot write to {folder} ({op_cause(error)})") from None

    def after_step(self, run: Run, result: StepResult) -> None:
        self._interval.add(result, run.config.batch_size)
        self._waited += result.input_seconds
        if not run.is_logged(result.step):
            return
        values = result.scalars | result.summaries
        if "train_accuracy" in values:
            values["train_accuracy"] = self._interval.means()["train_accuracy"]
        now = time.monotonic()
        values["images_per_second"] = self._interval.sums["_images"] / (now - self._since)
        values["input_wait_share"] = min(1.0, self._waited / (now - self._since))
        self._write(run, "train", values)
        self._interval, self._since, self._waited = Averages({}), now, 0.0

    def after_validation(self, run: Run, metrics: Results) -> None:
        for name, found in metrics.items():
            self._write(run, "eval_train" if name == "train" else name, found)

    def end(self, run: Run) -> None:
        for writer in self._writers.values():
            writer.close()
