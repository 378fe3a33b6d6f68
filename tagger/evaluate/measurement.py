"""Scores a split with a tagger: during training, for `--mode=eval`, and for tuning thresholds."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from polytag.data_processing.pipeline.input_fn import RecordInput
from polytag.data_processing.records.split import Split
from polytag.data_processing.records.statistics import warn_of_other_ranges
from polytag.evaluation.figures import THRESHOLDS, Figures
from polytag.evaluation.metrics import Evaluator
from polytag.evaluation.thresholds import cross_fitted, folds_of
from polytag.settings.config import Config
from polytag.support.console import log
from polytag.support.errors import DivergedError, UserError
from polytag.support.vector_cache import CacheError
from polytag.tagger.datasets import validation_splits
from polytag.tagger.inference.frozen_features import FrozenFeatures
from polytag.tagger.model.folder import TaggerFolder
from polytag.tagger.model.loading import load_model
from polytag.tagger.model.trained_model import TrainedModel
from polytag.training.cluster import Cluster
from polytag.training.engines import start_engine
from polytag.training.engines.devices import Devices, set_up_devices
from polytag.training.engines.failures import explained_failures
from polytag.training.engines.predictor import with_progress

# Flags that may differ from the model's when it is only being used.
_OVERRIDES = ("image_size", "resize", "scores", "prior_adjust")


class Measurement(NamedTuple):
    evaluator: Evaluator
    loss: float

    def metrics(self, thresholds: np.ndarray | None = None) -> dict[str, float]:
        return self.evaluator.result(thresholds) | {"loss": self.loss}

    def figures(self, model: TrainedModel, name: str, split: Split) -> Figures:
        """The metrics, marked where the split helped to choose something of the model."""
        found = Figures(self.metrics(model.thresholds), model.chosen_on(name, split))
        if THRESHOLDS in found.chosen_here:
            found.metrics |= cross_fitted(self.evaluator.table, folds_of(split), model.target)
        return found


def measure(model: TrainedModel, outputs: Iterable[dict[str, Any]]) -> Measurement:
    evaluator, loss = Evaluator(model.config.class_num), 0.0
    offsets = model.ranking_offsets()
    for batch in outputs:
        found = batch["predictions"]
        if not np.isfinite(found["logits"]).all():
            raise DivergedError("the model's outputs are not finite; lower --lr or set --clip_norm")
        evaluator.add(found["scores"], batch["labels"], found["logits"] + offsets)
        loss += float(batch["losses"]["loss"].sum())
    return Measurement(evaluator, loss / evaluator.table.images)


def model_for_use(config: Config) -> TrainedModel:
    """The model in `--model_dir`, with the flags that may override its own."""
    changes = {name: getattr(config, name) for name in _OVERRIDES if name in config.given}
    model = load_model(config.model_dir, config.weights, **changes)
    for name in ("class_num", "resnet_size", "head", "architecture"):
        if name in config.given and (asked := getattr(config, name)) != getattr(model.config, name):
            raise UserError(
                f"--{name}={asked}, but {config.model_dir} has {getattr(model.config, name)}"
            )
    return model


def splits_for(model: TrainedModel, config: Config) -> dict[str, Split]:
    classes, splits = model.classes, validation_splits(config, required=True)
    warn_of_other_ranges(model.pixel_range, splits)
    return {
        name: split.with_classes(classes.names, classes.named, f"the model {config.model_dir}")
        for name, split in splits.items()
    }


def _cached_means(model: TrainedModel, devices: Devices, split: Split) -> np.ndarray | None:
    """Refits share their backbone, so each photo is put through it once, whichever is measured."""
    if model.config.head != "kernel":
        return None
    try:
        return FrozenFeatures(model, devices).of(split)[0]
    except CacheError as error:
        log.warning("%s", error)
        return None


def score_split(
    model: TrainedModel, config: Config, split: Split, places: np.ndarray | None = None
) -> Iterator[dict[str, Any]]:
    """The model's outputs and the labels, batch by batch, on the engine that the flags choose."""
    engine = start_engine(config.general(), Cluster(), model.engine)
    threads = config.num_preprocess_threads
    with explained_failures(config.model_dir, [split]):
        means = _cached_means(model, engine.devices, split)
        source = RecordInput(
            split, model.preprocessing, threads=threads, means=means, places=places
        )
        outputs = engine.predict(
            model.model_fn,
            model.weights,
            lambda: source.evaluation(config.batch_size or engine.prediction_batch),
        )
        yield from with_progress(outputs, len(split), "evaluating")


def evaluate_tagger(config: Config) -> None:
    """`--mode=eval`."""
    set_up_devices(config.general())
    model, folder = model_for_use(config), TaggerFolder(config.model_dir)
    folder = folder if folder.path.is_dir() else TaggerFolder(folder.path.parent)
    folder.claim(folder.metrics)
    measured = {}
    for name, split in splits_for(model, config).items():
        figures = measure(model, score_split(model, config, split)).figures(model, name, split)
        measured[name] = split, figures
        print(*figures.lines(name), sep="\n")
    folder.write_derived(model, measured=measured)
