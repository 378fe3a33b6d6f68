"""Scores a split with a tagger: during training, for `--mode=eval`, and for tuning thresholds."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from polytag.data_processing.pipeline.input_fn import RecordInput
from polytag.data_processing.records.split import Split
from polytag.evaluation.metrics import Evaluator
from polytag.evaluation.names import headline
from polytag.settings.config import Config
from polytag.settings.defaults import IMAGES_PER_DEVICE
from polytag.support.errors import DivergedError, UserError
from polytag.support.files import write_json
from polytag.tagger.datasets import validation_splits
from polytag.tagger.loading import load_model
from polytag.tagger.trained_model import TaggerFolder, TrainedModel
from polytag.training.cluster import Cluster
from polytag.training.engines import start_engine
from polytag.training.engines.devices import set_up_devices
from polytag.training.engines.failures import explained_failures
from polytag.training.engines.predictor import with_progress

# Flags that may differ from the model's when it is only being used.
_OVERRIDES = ("image_size", "resize", "scores", "prior_adjust")


def measure(
    model: TrainedModel, outputs: Iterable[dict[str, Any]]
) -> tuple[dict[str, float], Evaluator]:
    evaluator, loss = Evaluator(model.config.class_num), 0.0
    offsets = model.ranking_offsets()
    for batch in outputs:
        found = batch["predictions"]
        if not np.isfinite(found["logits"]).all():
            raise DivergedError("the model's outputs are not finite; lower --lr or set --clip_norm")
        evaluator.add(found["scores"], batch["labels"], found["logits"] + offsets)
        loss += float(batch["losses"]["loss"].sum())
    metrics = evaluator.result(model.thresholds)
    return metrics | {"loss": loss / evaluator.table.images}, evaluator


def model_for_use(config: Config) -> TrainedModel:
    """The model in `--model_dir`, with the flags that may override its own."""
    model = load_model(config.model_dir, config.weights)
    for name in ("class_num", "resnet_size", "head", "architecture"):
        if name in config.given and (asked := getattr(config, name)) != getattr(model.config, name):
            raise UserError(
                f"--{name}={asked}, but {config.model_dir} has {getattr(model.config, name)}"
            )
    changes = {name: getattr(config, name) for name in _OVERRIDES if name in config.given}
    model.config = dataclasses.replace(model.config, **changes)
    return model


def splits_for(model: TrainedModel, config: Config) -> dict[str, Split]:
    classes = model.classes
    return {
        name: split.with_classes(classes.names, classes.named, f"the model {config.model_dir}")
        for name, split in validation_splits(config, required=True).items()
    }


def score_split(model: TrainedModel, config: Config, split: Split) -> Iterator[dict[str, Any]]:
    """The model's outputs and the labels, batch by batch, on the engine that the flags choose."""
    engine = start_engine(config.general(), Cluster(), model.engine)
    source = RecordInput(split, model.preprocessing, threads=config.num_preprocess_threads)
    with explained_failures([split]):
        outputs = engine.predict(
            model.model_fn,
            model.weights,
            lambda: source.evaluation(config.batch_size or IMAGES_PER_DEVICE),
        )
        yield from with_progress(outputs, len(split), "evaluating")


def write_metrics(folder: TaggerFolder, results: dict[str, dict[str, float]], step: int) -> None:
    """The first split's metrics stand at the top level; any others under "other_splits"."""
    (name, first), *others = results.items()
    content = first | {"split": name, "step": step, "format_version": 1}
    write_json(folder.metrics, content | ({"other_splits": dict(others)} if others else {}))


def evaluate_tagger(config: Config) -> dict[str, dict[str, float]]:
    """`--mode=eval`."""
    set_up_devices(config.general())
    model = model_for_use(config)
    results = {
        name: measure(model, score_split(model, config, split))[0]
        for name, split in splits_for(model, config).items()
    }
    for name, metrics in results.items():
        print(
            f"{name}: {headline(metrics)} ({metrics['images']} images, "
            f"{metrics['mAP_classes']} classes)"
        )
    folder = TaggerFolder(config.model_dir)
    write_metrics(
        folder if folder.path.is_dir() else TaggerFolder(folder.path.parent), results, model.step
    )
    return results
