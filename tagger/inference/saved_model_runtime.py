"""Runs an exported SavedModel in TensorFlow."""

import threading
from pathlib import Path

import numpy as np
import tensorflow as tf

from polytag.data_processing.images.preprocessing import Preprocessing
from polytag.data_processing.records.examples import png_bytes
from polytag.tagger.inference.runtime import Outputs
from polytag.tagger.model.export_format import OUTPUTS
from polytag.training.engines.failures import explained_failures


class SavedModelRuntime:
    """A SavedModel takes only files, and crops and resizes them itself.

    Each input therefore becomes a PNG with just the border that the crop takes off again, and it
    needs no resizing. So every format that polytag decodes works, with the model's own scores.
    """

    batch_size, concurrency = 16, 1

    def __init__(self, folder: Path, settings: Preprocessing) -> None:
        self._loaded, size = tf.saved_model.load(str(folder)), settings.size
        self._source = str(folder)
        self._lock = threading.Lock()  # Version 1 must not run two batches at a time.
        side = next(n for n in range(size, 2 * size) if settings.extent(n, n)[0] == size)
        self._border = (before := (side - size) // 2), side - size - before

    def __call__(self, pixels: np.ndarray, **_: np.ndarray) -> Outputs:
        framed = np.pad(pixels, [(0, 0), self._border, self._border, (0, 0)])
        files = tf.constant(list(map(png_bytes, framed)))
        with self._lock, explained_failures(self._source):
            found = self._loaded.signatures["serving_default"](image_bytes=files)
        return Outputs(*(found[name].numpy() for name in OUTPUTS))
