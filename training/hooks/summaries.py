"""TensorBoard's scalars, histograms and images."""

import os
import socket
import time
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from polytag.data_processing.records.examples import png_bytes
from polytag.data_processing.records.tfrecord import write_frame
from polytag.training.hooks.base import Hook, StepResult
from polytag.training.hooks.history import Averages
from polytag.training.hooks.monitors import log_folder
from polytag.training.run import Results, Run

_Summary, _Event = tf.compat.v1.Summary, tf.compat.v1.Event
_BINS, _MOST_BINNED = 30, 1 << 18


def _histogram(values: np.ndarray) -> Any:
    """Of a regular sample when there are very many values, so that logging stays cheap."""
    flat = values.ravel()
    sample = flat[:: (len(flat) // _MOST_BINNED) | 1].astype(np.float64)
    sample = sample[np.isfinite(sample)]
    counts, edges = np.histogram(sample, _BINS)
    return tf.compat.v1.HistogramProto(
        min=edges[0],
        max=edges[-1],
        num=len(sample),
        sum=sample.sum(),
        sum_squares=np.square(sample).sum(),
        bucket_limit=edges[1:],
        bucket=counts,
    )


def summary_of(values: dict[str, Any]) -> Any:
    summary = _Summary()
    for tag, value in values.items():
        value = np.asarray(value)
        if value.ndim == 0:
            summary.value.add(tag=tag, simple_value=float(value))
        elif value.ndim == 4 and value.dtype == np.uint8:
            for number, pixels in enumerate(value):
                height, width, colorspace = pixels.shape
                image = _Summary.Image(height=height, width=width, colorspace=colorspace)
                image.encoded_image_string = png_bytes(pixels)
                summary.value.add(tag=f"{tag}/{number}", image=image)
        else:
            summary.value.add(tag=tag, histo=_histogram(value))
    return summary


class _EventFile:
    def __init__(self, folder: Path, first_step: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}.{os.getpid()}"
        self._path = folder / name
        self.add(file_version="brain.Event:2")
        # This makes TensorBoard drop what a killed run logged past its last checkpoint.
        self.add(step=first_step, session_log={"status": "START"})

    def add(self, **fields: Any) -> None:
        with open(self._path, "ab") as stream:
            write_frame(stream, _Event(wall_time=time.time(), **fields).SerializeToString())


class Summaries(Hook):
    """Losses are those of the logged step; accuracy and speed cover the interval before it."""

    def begin(self, run: Run) -> None:
        self._files: dict[str, _EventFile] = {}
        self._first_step = run.step + 1
        self._interval, self._since = Averages({}), time.monotonic()

    def _write(self, run: Run, name: str, values: dict[str, Any]) -> None:
        if name not in self._files:
            self._files[name] = _EventFile(log_folder(run) / name, self._first_step)
        self._files[name].add(step=run.step, summary=summary_of(values))

    def after_step(self, run: Run, result: StepResult) -> None:
        self._interval.add(result)
        if not run.is_logged(result.step):
            return
        values = result.scalars | result.summaries
        if "train_accuracy" in values:
            values["train_accuracy"] = self._interval.means()["train_accuracy"]
        now = time.monotonic()
        values["images_per_second"] = self._interval.sums["_images"] / (now - self._since)
        self._write(run, "train", values)
        self._interval, self._since = Averages({}), now

    def after_validation(self, run: Run, metrics: Results) -> None:
        for name, found in metrics.items():
            self._write(run, "eval_train" if name == "train" else name, found)
