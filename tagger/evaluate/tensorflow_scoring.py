"""The ways to score labelled images that only a model folder has."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from polytag.data_processing.pipeline.input_fn import RecordInput
from polytag.evaluation.matching import label_batches
from polytag.models.backbones.base import Features
from polytag.models.context import Context
from polytag.models.heads.base import FittedHead
from polytag.settings.config import Config
from polytag.support.cache_bound import trim_cache
from polytag.support.console import log
from polytag.support.vector_cache import CacheError
from polytag.tagger.evaluate.measurement import Labelled, Scored
from polytag.tagger.inference.frozen_features import FrozenFeatures
from polytag.tagger.inference.opening import start_devices
from polytag.tagger.inference.votes import mean_votes
from polytag.tagger.model.trained_model import TrainedModel
from polytag.training.cluster import Cluster
from polytag.training.engines import start_engine
from polytag.training.engines.failures import explained_failures
from polytag.training.engines.predictor import with_progress
from polytag.training.step.variable_store import VariableStore


def from_outputs(outputs: Iterable[dict[str, Any]], total: int, title: str) -> Iterator[Scored]:
    """Takes what `ModelFn.infer` gives for labelled batches."""
    for batch in with_progress(outputs, total, title):
        found, loss = batch["predictions"], float(batch["losses"]["loss"].sum())
        yield Scored(found["scores"], found["logits"], batch["labels"], loss)


def from_records(model: TrainedModel, config: Config, data: Labelled) -> Iterator[Scored]:
    """Runs the input pipeline and the engine that training would."""
    engine = start_engine(config.general(), Cluster(), model.engine)
    threads, size = config.num_preprocess_threads, config.batch_size or engine.prediction_batch
    source = RecordInput(data.split, model.preprocessing, threads=threads, places=data.places)
    with explained_failures(config.model_dir, [data.split]):
        outputs = engine.predict(model.model_fn, model.weights, lambda: source.evaluation(size))
        yield from from_outputs(outputs, len(data.split), "evaluating")


def with_losses(model: TrainedModel, batches: Iterable[Scored]) -> Iterator[Scored]:
    for batch in batches:
        cells = model.loss(tf.constant(batch.logits), tf.constant(batch.labels))
        yield batch._replace(loss=float(tf.reduce_sum(cells)))


def from_means(
    model: TrainedModel,
    means: np.ndarray,
    widths: Sequence[int],
    labels: Iterable[np.ndarray],
    votes: Mapping[str, np.ndarray] | None = None,
) -> Iterator[Scored]:
    """Runs the head on a frozen backbone's `means`, in the batches that the labels come in."""
    context, done = Context(VariableStore(0, model.weights).get), 0
    for batch in labels:
        rows = slice(done, done := done + len(batch))
        own = {name: tf.constant(each[rows]) for name, each in (votes or {}).items()}
        features = Features.from_means(tf.constant(means[rows]), widths)._replace(votes=own)
        found = model.model_fn.outputs(model.head(features, context))
        yield Scored(found["scores"].numpy(), found["logits"].numpy(), batch)


def from_cached_features(
    model: TrainedModel, config: Config, data: Labelled
) -> Iterator[Scored] | None:
    """Refits share their backbone, so each photo goes through it once, whichever is measured.

    Returns None for a model that is no fit, or if the cache fails.
    """
    if not isinstance(model.head, FittedHead):
        return None
    try:
        with explained_failures(config.model_dir, [data.split]):
            frozen = FrozenFeatures(model, start_devices(config))
            votes, means = mean_votes(frozen, data.split), frozen.of(data.split)[0]
        trim_cache()
    except CacheError as error:
        log.warning("%s", error)
        return None
    labels = label_batches(data.split, data.places, model.config.class_num)
    return with_losses(model, from_means(model, means, frozen.widths, labels, votes))
