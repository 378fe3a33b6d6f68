"""The features of a backbone that does not learn, computed once for each image."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from polytag.data_processing.pipeline.input_fn import RecordInput
from polytag.data_processing.pipeline.order import RECORDS_PER_READ
from polytag.data_processing.records.split import Split
from polytag.data_processing.sources.labelled_photos import (
    LabelledPhotos,
    pictures_in,
)
from polytag.models.backbones.base import Backbone
from polytag.models.context import Context, Traced
from polytag.support.arrays import digest_of
from polytag.support.console import log, progress
from polytag.support.vector_cache import CacheError, VectorCache
from polytag.tagger.inference.batches import Batches
from polytag.tagger.inference.tensorflow_runtime import image_specs
from polytag.tagger.model.trained_model import TrainedModel
from polytag.training.engines.devices import Devices
from polytag.training.engines.predictor import Predictor
from polytag.training.step.model_fn import ModelFn, Params, StepSpec

# Raise it when the same weights and preprocessing come to give other features.
_CACHE_VERSION = 1


def images_at_a_time(devices: Devices) -> int:
    return 64 if devices.gpus else 16


@dataclass
class Describer(ModelFn):
    """Predicts the channel means of every map. The last of them are the pooled feature."""

    backbone: Backbone
    precision: str

    def build(self, features: Any, labels: Any, mode: str, params: Params) -> StepSpec:
        context = Context(params.variable, precision=self.precision)
        return StepSpec(self.backbone(features["image"], context).means())


def _in_mixed_order(positions: np.ndarray) -> np.ndarray:
    """A pass that ends early then has a fair sample, even of records that are sorted by class."""
    lots = np.random.RandomState(0).rand(-(-len(positions) // RECORDS_PER_READ))
    return positions[np.argsort(np.repeat(lots, RECORDS_PER_READ)[: len(positions)], kind="stable")]


class FrozenFeatures:
    """Computes or looks up the features of `model`'s backbone and preprocessing."""

    def __init__(self, model: TrainedModel, devices: Devices, precision: str = "float32") -> None:
        self._model, settings, variables = model, model.preprocessing, Traced()
        with tf.Graph().as_default():
            images = tf.zeros([1, settings.size, settings.size, settings.channels], tf.uint8)
            found = model.backbone(images, Context(variables))
        self.widths = tuple(each.shape[3] for each in found.maps)
        self._weights = {name: model.weights[name] for name in variables}
        self._batch_size = images_at_a_time(devices)
        self._predictor = Predictor(Describer(model.backbone, precision), devices, paired=True)
        recipe = (repr(model.backbone), digest_of(self._weights), settings, precision)
        shrink = settings.shrink  # The preprocessing's `repr` leaves it out.
        self.cache = VectorCache((_CACHE_VERSION, *recipe, shrink), sum(self.widths))

    def _compute(
        self, split: Split, positions: np.ndarray, is_enough: Callable[[int], bool]
    ) -> bool:
        """Says whether it did them all."""
        if isinstance(split, LabelledPhotos):
            pictures = pictures_in(split, positions)
            batches = Batches(self._model.describe()).inputs(pictures, self._batch_size)
            images: Any = (({"image": inputs["pixels"]},) for _, inputs in batches)
            specs = (image_specs(self._model),)
        else:
            threads = self._model.config.num_preprocess_threads
            source = RecordInput(split, self._model.preprocessing, threads=threads)
            images = source.evaluation(self._batch_size, positions).map(
                lambda features, _: (features,)
            )
            specs = images.element_spec
        keys, done = split.feature_keys()[positions], 0
        with progress(total=len(positions), desc="features") as bar:
            for batch in self._predictor.run(self._weights, images, specs):
                rows = batch["predictions"]
                self.cache.add(keys[done : (done := done + len(rows))], rows)
                bar.update(len(rows))
                if is_enough(done):
                    break
        return done == len(positions)

    def pooled(self, means: np.ndarray) -> np.ndarray:
        return means[:, -self.widths[-1] :]

    def of(
        self,
        split: Split,
        is_enough: Callable[[int], bool] = lambda done: False,
        announce: Callable[[int], None] = lambda missing: None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns each image's `Features.means`, and a mask of those that are done.

        After each batch, `is_enough` is told how many are, and may end the work.
        """
        keys = split.feature_keys()
        vectors, found = self.cache.read(keys)
        log.info("features: %d of %d images are in the cache", found.sum(), len(found))
        announce(int((~found).sum()))
        if found.all():
            return vectors, found
        del vectors
        firsts = np.sort(np.unique(keys, return_index=True)[1])
        missing, cached = _in_mixed_order(firsts[~found[firsts]]), int(found.sum())
        is_whole = self._compute(split, missing, lambda done: is_enough(cached + done))
        vectors, found = self.cache.read(keys)
        if is_whole and not found.all():
            raise CacheError(f"another program has trimmed {self.cache.path}; run this one again")
        return vectors, found
