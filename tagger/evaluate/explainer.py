"""Gives the report its heat maps and features: from the cache, and a few from the network."""

import dataclasses
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from polytag.data_processing.records.split import Split
from polytag.data_processing.sources.labelled_photos import pictures_in
from polytag.models.context import Context
from polytag.support.console import quietly
from polytag.tagger.inference.frozen_features import FrozenFeatures
from polytag.tagger.inference.heatmaps import whole_view, without_padding
from polytag.tagger.inference.training_features import some_features
from polytag.tagger.model.trained_model import TrainedModel
from polytag.training.step.variable_store import ConstantStore


@dataclasses.dataclass
class CachedExplainer:
    """An `Explainer`. Of each split, the network runs on at most `most_computed` images."""

    model: TrainedModel
    frozen: FrozenFeatures
    most_computed: int

    def features(self, split: Split) -> tuple[np.ndarray, np.ndarray]:
        with quietly():
            return some_features(self.frozen, split, self.most_computed)

    def heatmaps(self, split: Split) -> Iterator[tuple[int, np.ndarray]]:
        model, settings = self.model, whole_view(self.model.preprocessing)
        frozen, keys = self.frozen.with_resize(settings.resize), split.feature_keys()
        is_cached = frozen.patch_cache.has(keys) & frozen.cache.has(keys)
        positions = np.flatnonzero(is_cached | (np.arange(len(keys)) < self.most_computed))
        with quietly():
            patches = frozen.patches(split := split.subset(positions))
            described = frozen.of(split)[0]
        head, context = model.head, Context(ConstantStore(0, model.weights).get)
        run = tf.function(lambda row, cells: head.heatmaps(row, cells, context), autograph=False)
        for row, picture in enumerate(pictures_in(split)):
            maps = run(described[row, None], patches[row, None].astype(np.float32)).numpy()
            photo = picture.load(settings, model.pixel_range) if settings.resize == "pad" else None
            sides = (photo.height, photo.width) if photo else (1, 1)
            yield positions[row], without_padding(maps.transpose(2, 0, 1), settings, *sides)
