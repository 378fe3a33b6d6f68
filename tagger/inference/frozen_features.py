"""The features of a backbone that does not learn, computed once for each image."""

import functools
import gc
import itertools
import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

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
from polytag.models.heads.base import Head
from polytag.support.arrays import as_halves, digest_of
from polytag.support.console import log, progress
from polytag.support.vector_cache import VectorCache
from polytag.tagger.inference.batches import Batches
from polytag.tagger.inference.tensorflow_runtime import image_specs
from polytag.tagger.model.trained_model import TrainedModel
from polytag.training.engines.devices import Devices
from polytag.training.engines.failures import explained_failures
from polytag.training.engines.predictor import Predictor
from polytag.training.step.model_fn import ModelFn, Params, StepSpec
from polytag.training.team import Team

# Raise it when the same weights and preprocessing come to give other features.
_CACHE_VERSION = 1
INT8 = "int8"
_TIMED_IMAGES = 48
_FEWEST_SHARED, _BATCHES_PER_COUNT = 16, 8  # The first are images per worker.


def images_at_a_time(devices: Devices, precision: str = "float32") -> int:
    """In int8 each image runs by itself, and a larger batch would only leave the CPU's cache."""
    return 4 if precision == INT8 else 64 if devices.gpus else 16


@dataclass
class Describer(ModelFn):
    """Predicts what `head` stores of each image, and its patches too if these are asked for."""

    backbone: Backbone
    precision: str
    head: Head = field(default_factory=lambda: Head(0))
    integer_blocks: Mapping[Any, Any] = field(default_factory=dict)
    with_patches: bool = False

    def build(self, features: Any, labels: Any, mode: str, params: Params) -> StepSpec:
        floats = "float32" if self.precision == INT8 else self.precision
        context = Context(params.variable, precision=floats, integer_blocks=self.integer_blocks)
        described = self.head.describe(found := self.backbone(features["image"], context))
        return StepSpec((described, self.head.patches(found)) if self.with_patches else described)


def _in_mixed_order(positions: np.ndarray) -> np.ndarray:
    """A pass that ends early then has a fair sample, even of records that are sorted by class."""
    lots = np.random.RandomState(0).rand(-(-len(positions) // RECORDS_PER_READ))
    return positions[np.argsort(np.repeat(lots, RECORDS_PER_READ)[: len(positions)], kind="stable")]


def _never(done: int) -> bool:
    return False


class Sharing(NamedTuple):
    """Says where the machines of a fit keep its features, and who computes them."""

    folder: Path | None = None
    writes: bool = False  # New ones go there too, and not to this machine's own cache.
    team: Team | None = None

    @property
    def workers(self) -> int:
        return self.team.workers if self.team else 1


_ALONE = Sharing()


def _help_with_features(
    team: Team, model: TrainedModel, precision: str, folder: Path, split: Split, patches: bool
) -> None:
    frozen = FrozenFeatures(model, team.join(), precision, Sharing(folder, True, team))
    with explained_failures(model.config.model_dir, [split]):
        frozen.compute_share(team, split, _never, patches)
    frozen.unload()


class FrozenFeatures:
    """Computes or looks up what `model`'s head needs of its backbone."""

    def __init__(
        self,
        model: TrainedModel,
        devices: Devices,
        precision: str = "float32",
        sharing: Sharing = _ALONE,
    ) -> None:
        self.model, self.devices, self._precision = model, devices, precision
        self.sharing = sharing
        settings, variables, head = model.preprocessing, Traced(), model.head
        with tf.Graph().as_default():
            images = tf.zeros([1, settings.size, settings.size, settings.channels], tf.uint8)
            found = model.backbone(images, Context(variables))
            width, self.patch_shape = head.describe(found).shape[1], head.patches(found).shape[1:]
        self.widths = tuple(each.shape[3] for each in found.maps)
        if width != sum(self.widths):
            self.widths = width - self.widths[-1], self.widths[-1]
        self._weights = {name: model.weights[name] for name in variables}
        self._predictors: dict[bool, Predictor] = {}
        recipe = (repr(model.backbone), digest_of(self._weights), settings, precision)
        shrink = settings.shrink  # The preprocessing's `repr` leaves it out.
        self.recipe = _CACHE_VERSION, *recipe, shrink
        places, cells = (sharing.folder, sharing.writes), math.prod(self.patch_shape)
        self.cache = VectorCache(self.recipe, width, "<f4", *places)
        self.patch_cache = VectorCache((*self.recipe, "patches"), cells, "<f2", *places)
        self.seconds_per_image = 0.0  # On all workers, by the latest pass that was long enough.

    def with_resize(self, resize: str) -> "FrozenFeatures":
        if resize == self.model.config.resize:
            return self
        model = replace(self.model, config=replace(self.model.config, resize=resize))
        return FrozenFeatures(model, self.devices, self._precision, self.sharing)

    @functools.cached_property
    def _integer_blocks(self) -> Mapping[Any, Any]:
        return self.model.backbone.integer_blocks(self._weights) if self._precision == INT8 else {}

    def unload(self) -> None:
        """Frees the copies of the weights that a pass runs on. The next pass makes them again."""
        self._predictors.clear()
        vars(self).pop("_integer_blocks", None)
        gc.collect()  # Traced functions refer to themselves, and so outlive their last use.

    def _inputs(self, split: Split, positions: np.ndarray) -> tuple[Any, Any]:
        """Returns the batches, and their specs."""
        model, size = self.model, images_at_a_time(self.devices, self._precision)
        if isinstance(split, LabelledPhotos):
            batches = Batches(model.describe()).inputs(pictures_in(split, positions), size)
            return (({"image": inputs["pixels"]},) for _, inputs in batches), (image_specs(model),)
        source = RecordInput(
            split, model.preprocessing, threads=model.config.num_preprocess_threads
        )
        images = source.evaluation(size, positions).map(lambda features, _: (features,))
        return images, images.element_spec

    def computed(
        self, split: Split, positions: np.ndarray, with_patches: bool = False
    ) -> Iterator[tuple[np.ndarray, Any]]:
        """Runs the backbone, and stores the features. Yields each batch's positions and patches."""
        if not len(positions):
            return
        if with_patches not in self._predictors:
            parts = self.model.backbone, self._precision, self.model.head, self._integer_blocks
            describer = Describer(*parts, with_patches)
            self._predictors[with_patches] = Predictor(describer, self.devices, paired=True)
        keys, done, warm = split.feature_keys(), 0, None
        outputs = self._predictors[with_patches].run(self._weights, *self._inputs(split, positions))
        with progress(total=len(positions), desc="features") as bar:
            for batch in outputs:
                rows, patches = (
                    batch["predictions"] if with_patches else (batch["predictions"], None)
                )
                own = positions[done : (done := done + len(rows))]
                self.cache.add(keys[own], rows)
                bar.update(len(rows))
                yield own, patches
                if (timed := done - (warm := warm or (done, time.monotonic()))[0]) >= _TIMED_IMAGES:
                    each = (time.monotonic() - warm[1]) / timed
                    self.seconds_per_image = each / self.sharing.workers

    def _stored(self, split: Split, positions: np.ndarray, patches: bool) -> Iterator[int]:
        """Yields the size of each batch, once the caches have it."""
        keys = split.feature_keys()
        for own, found in self.computed(split, positions, patches):
            if patches:
                self.patch_cache.add(keys[own], as_halves(found.reshape(len(own), -1)))
            yield len(own)

    def compute_share(
        self, team: Team, split: Split, is_enough: Callable[[int], bool], patches: bool
    ) -> bool:
        """Every worker calls it. After each few batches they count, and the chief may end it."""
        sizes = self._stored(split, team.share(np.arange(len(split))), patches)
        done = stops = 0
        while done < len(split) and not stops:
            own = sum(itertools.islice(sizes, _BATCHES_PER_COUNT))
            done += int(team.sum(np.array([own], float))[0])
            stops = int(team.sum(np.array([is_enough(done)], float))[0])
        return done == len(split)

    def _compute(
        self, split: Split, positions: np.ndarray, is_enough: Callable[[int], bool], patches: bool
    ) -> bool:
        """Says whether it did them all."""
        team, is_few = self.sharing.team, len(positions) < _FEWEST_SHARED * self.sharing.workers
        if team and team.workers > 1 and not is_few:
            keys, folder = split.feature_keys()[positions], split.folder.absolute()
            records = Split(folder, split.manifest, split.index[positions], keys)
            backbone = replace(self.model, weights=self._weights)
            arguments = backbone, self._precision, self.sharing.folder, records, patches
            with team.together(_help_with_features, *arguments):
                return self.compute_share(team, records, is_enough, patches)
        done = 0
        for size in self._stored(split, positions, patches):
            if is_enough(done := done + size):
                break
        return done == len(positions)

    def add_missing(self, split: Split) -> int:
        """Computes the features that the cache lacks, and returns their number."""
        missing = np.flatnonzero(~self.cache.has(split.feature_keys()))
        self._compute(split, missing, _never, patches=False)
        return len(missing)

    def pooled(self, means: np.ndarray) -> np.ndarray:
        return means[:, -self.widths[-1] :]

    def patches(self, split: Split) -> np.ndarray:
        """Returns each image's `Head.patches` in float16, and leaves them in the cache."""
        rows, found = self.patch_cache.read(keys := split.feature_keys())
        if not found.all():
            self._compute(split, missing := np.flatnonzero(~found), _never, patches=True)
            rows[missing] = self.patch_cache.required(keys[missing])
        return rows.reshape(-1, *self.patch_shape)

    def of(
        self,
        split: Split,
        is_enough: Callable[[int], bool] = _never,
        announce: Callable[[int], None] = lambda missing: None,
        with_patches: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns each image's `Head.describe`, and a mask of those that are done.

        After each batch, `is_enough` is told how many are, and may end the work. Of the images that
        the cache lacks, those at the positions `with_patches` come first, and leave their patches.
        """
        keys = split.feature_keys()
        found = self.cache.has(keys)
        log.info("features: %d of %d images are in the cache", found.sum(), len(found))
        announce(int((~found).sum()))
        firsts = np.sort(np.unique(keys, return_index=True)[1])
        first = np.zeros(0, int) if with_patches is None else with_patches[~found[with_patches]]
        rest = _in_mixed_order(firsts[~found[firsts] & ~np.isin(keys[firsts], keys[first])])
        cached = int(found.sum())
        is_whole = cached == len(keys) or (
            self._compute(split, first, lambda done: is_enough(cached + done), True)
            and self._compute(
                split, rest, lambda done: is_enough(cached + len(first) + done), False
            )
        )
        vectors, found = self.cache.read(keys)
        if is_whole and len(damaged := np.flatnonzero(~found)):
            self._compute(split, damaged, _never, patches=False)
            vectors[damaged], found[damaged] = self.cache.required(keys[damaged]), True
        return vectors, found
