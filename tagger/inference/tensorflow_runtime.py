"""Runs a model folder's network in TensorFlow."""

import queue
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from polytag.settings.defaults import IMAGES_PER_DEVICE
from polytag.tagger.model.description import OUTPUTS, Description
from polytag.tagger.model.trained_model import TrainedModel
from polytag.training.engines.failures import explained_failures
from polytag.training.engines.predictor import with_own_kernels
from polytag.training.step.variable_store import ConstantStore


def description_of(model: TrainedModel) -> Description:
    thresholds, top_k = model.tagging_rule()
    offsets = np.broadcast_to(model.ranking_offsets(), len(model.classes.names))
    return Description(
        classes=model.classes.names,
        preprocessing=model.preprocessing,
        pixel_range=model.pixel_range,
        softmax=model.model_fn.softmax_scores,
        feature_width=model.trace()[1],
        thresholds=thresholds,
        top_k=top_k,
        ranking_offsets=offsets if offsets.any() else None,
    )


def _traced(model: TrainedModel) -> Any:
    store, model_fn, settings = ConstantStore(0, model.weights), model.model_fn, model.preprocessing

    def run(pixels: tf.Tensor) -> list[tf.Tensor]:
        found = model_fn.infer(({"image": pixels},), store)["predictions"]
        return [found[name] for name in OUTPUTS]

    squares = tf.TensorSpec([None, settings.size, settings.size, settings.channels], tf.uint8)
    return tf.function(run, autograph=False).get_concrete_function(squares)


class TensorFlowRuntime:
    """Each device has a copy of the weights. As in `predict`, a CPU takes two half batches."""

    def __init__(self, model: TrainedModel, source: str, devices: Sequence[str] = ()) -> None:
        """Without `devices`, it takes the first GPU, or else the CPU."""
        devices = devices or [
            f"/device:{'GPU' if tf.config.get_visible_devices('GPU') else 'CPU'}:0"
        ]
        copies = 2 if list(devices) == ["/device:CPU:0"] else 1
        self.concurrency, self.batch_size = copies * len(devices), IMAGES_PER_DEVICE // copies
        self._source = source
        self._free: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        for device in devices:
            with explained_failures(source), tf.device(device):
                function = _traced(model)
                self._free.put((device, function))
                if copies > 1:
                    (squares,), _ = function.structured_input_signature
                    self._free.put((device, with_own_kernels(function, squares)))

    def __call__(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        device, function = lane = self._free.get()
        try:
            with explained_failures(self._source), tf.device(device):
                scores, features = function(tf.constant(pixels))
                return scores.numpy(), features.numpy()
        finally:
            self._free.put(lane)
