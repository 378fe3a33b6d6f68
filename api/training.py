"""`polytag.train`, `evaluate` and `predict`, around a user's own model function."""

import dataclasses
import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from polytag.api.global_state import preserving_global_state
from polytag.api.keras_callbacks import KerasCallbacks
from polytag.api.user_model import (
    UserFunction,
    UserModelFn,
    labels_of,
    metrics_by_output,
    named_outputs,
)
from polytag.data_processing.images.preprocessing import Preprocessing
from polytag.data_processing.pipeline.input_fn import RecordInput
from polytag.data_processing.pipeline.user_data import ArrayInput, DatasetInput
from polytag.data_processing.records.identity import Identified
from polytag.data_processing.records.split import open_split
from polytag.data_processing.records.statistics import without_training_images
from polytag.evaluation.named import compute_metrics
from polytag.flags import OPTIONS
from polytag.settings import defaults
from polytag.settings.checks import check_resolved, native_only
from polytag.settings.config import Config, make_config, stored_config
from polytag.settings.defaults import log_derived
from polytag.settings.inheritance import inherit
from polytag.support.console import log
from polytag.support.errors import UserError
from polytag.support.files import existing_folder
from polytag.training.cluster import Cluster
from polytag.training.controller import Controller
from polytag.training.engines import choose_engine, make_engine, start_engine
from polytag.training.engines.devices import set_up_devices
from polytag.training.engines.failures import explained_failures
from polytag.training.engines.predictor import Predictor, with_progress
from polytag.training.hooks.base import Hook, StepResult
from polytag.training.hooks.best_model import CHOSEN_ON
from polytag.training.model_folder import ModelFolder
from polytag.training.resume import earlier_run
from polytag.training.run import Results, Run
from polytag.training.step.model_fn import EVAL


def _config(model_dir: str | Path, settings: Mapping[str, Any]) -> Config:
    if idle := [name for name in settings if name in OPTIONS and OPTIONS[name].tagger_only]:
        raise UserError(f"{idle[0]} has no meaning for a model_fn of your own")
    return make_config({**settings, "model_dir": model_dir})


def _source(data: Any, config: Config, labelled: bool = True, has_gpu: bool = False) -> Any:
    if isinstance(data, str | os.PathLike):
        return RecordInput(
            open_split(os.fspath(data), config.max_bad_records),
            Preprocessing(
                config.image_size,
                config.image_channels,
                config.resize,
                shrink=config.shrink,
                colour_profiles=config.colour_profiles,
            ),
            config.augment,
            config.min_crop_area,
            config.random_seed,
            config.num_preprocess_threads,
            augments_on_device=config.augments_on_device(has_gpu),
        )
    if isinstance(data, tf.data.Dataset):
        return DatasetInput(data, labelled)
    if labelled and not (isinstance(data, tuple | list) and len(data) == 2):
        raise UserError(
            "data must be (features, labels), a tf.data.Dataset, or a folder of records"
        )
    return ArrayInput(tuple(data) if labelled else (data,))


def _identity(source: Any) -> Identified:
    return source.split if isinstance(source, RecordInput) else source


def _wrapped(model_fn: UserFunction, source: Any) -> UserModelFn:
    return UserModelFn(model_fn, source.split.class_num if isinstance(source, RecordInput) else 0)


def _joined(batches: list[Any]) -> Any:
    return tf.nest.map_structure(lambda *parts: np.concatenate(parts), *batches)


def _measure(
    model: UserModelFn, outputs: Iterable[Any], name: str, run: Run | None
) -> dict[str, float]:
    batches: list[Any] = []
    hooks: Sequence[Hook] = ()

    def notify(event: str, *arguments: Any) -> None:
        for hook in hooks:
            getattr(hook, event)(run, *arguments)

    for batch in outputs:
        if not batches:  # The spec exists once the first batch has run.
            hooks = model.specs[EVAL].validation_hooks
            notify("begin")
        batches.append(batch)
        losses = {key: float(rows[0]) for key, rows in batch["losses"].items()}
        images = len(batch["losses"]["loss"])
        notify("after_step", StepResult(run.step if run else 0, losses, images, reported=batch))
    whole, spec = _joined(batches), model.specs[EVAL]
    results = {key: float(rows.mean(dtype=np.float64)) for key, rows in whole["losses"].items()}
    names, found = list(named_outputs(spec.predictions)), named_outputs(whole["predictions"])
    for output, metrics in metrics_by_output(spec.metrics, names).items():
        values = compute_metrics(metrics, labels_of(output, whole["labels"], names), found[output])
        results |= {f"{output}/{k}" if len(names) > 1 else k: v for k, v in values.items()}
    notify("after_validation", {name: results})
    notify("end")
    return results


@preserving_global_state()
def train(
    model_fn: UserFunction,
    data: Any,
    *,
    model_dir: str | Path,
    validation: Any = None,
    callbacks: Sequence[Any] = (),
    **settings: Any,
) -> list[dict[str, Any]]:
    """Trains, or resumes, and returns the history: a dict per epoch.

    `data` is (features, labels) as arrays, a `tf.data.Dataset` of such pairs, or a folder of
    records. `validation` is one more of these, or a dict of several by name. `settings` are
    `train.py`'s flags.
    """
    config, cluster = _config(model_dir, settings), Cluster.from_environment()
    config = inherit(config, resumed := earlier_run(ModelFolder(model_dir)))
    lacking = native_only(config, cluster.workers) + (["Keras callbacks"] if callbacks else [])
    engine = start_engine(config.general(), cluster, resumed["engine"] if resumed else "", lacking)
    if resumed and "network" in resumed:
        raise UserError(f"{model_dir} holds a run of train.py; use a new model_dir")
    if callbacks and cluster.workers > 1:
        raise UserError("Keras callbacks work on one machine only; use train_hooks across machines")
    if config.augment != "mlimages":
        config = config.with_defaults(resize="squash")
    source = _source(data, config, has_gpu=bool(engine.devices.gpus))
    config = defaults.for_any_model(config, len(source), engine.replicas)
    if not isinstance(validation, Mapping):
        validation = {} if validation is None else {"val": validation}
    held_out = {name: _source(part, config) for name, part in validation.items()}
    if isinstance(source, RecordInput):
        records = {n: part.split for n, part in held_out.items() if isinstance(part, RecordInput)}
        for name, split in without_training_images(records, source.split).items():
            held_out[name] = dataclasses.replace(held_out[name], split=split)
    models = {name: _wrapped(model_fn, part) for name, part in held_out.items()}
    predictors = {name: Predictor(model, engine.devices) for name, model in models.items()}
    per_device = max(1, config.batch_size // (engine.replicas * config.grad_accum_steps))
    batches = functools.cache(lambda name: held_out[name].evaluation(per_device))

    def validate(run: Run) -> Results:
        weights = run.weights()
        return {
            name: _measure(models[name], predictor.run(weights, batches(name)), name, run)
            for name, predictor in predictors.items()
        }

    keras.utils.set_random_seed(config.random_seed)
    check_resolved(config, engine.replicas)
    log_derived(config)
    controller = Controller(
        config.general(),
        cluster,
        data=_identity(source),
        description=config.description(),
        validate=validate if held_out else None,
        validation_sets={name: _identity(part) for name, part in held_out.items()},
        hooks=[KerasCallbacks(callbacks)] if callbacks else [],
    )
    splits = [part.split for part in (source, *held_out.values()) if isinstance(part, RecordInput)]
    with explained_failures(config.model_dir, splits, cluster.workers > 1):
        return engine.train(_wrapped(model_fn, source), source.training, controller).state[
            "history"
        ]


def _infer(
    model_fn: UserFunction, data: Any, config: Config, labelled: bool
) -> tuple[UserModelFn, Any]:
    folder = ModelFolder(existing_folder(config.model_dir, "model_dir"))
    if not folder.description.exists():
        raise UserError(f"{folder.path} holds no model")
    description = folder.read_description()
    if "network" in description:
        raise UserError(f"{folder.path} holds a model of train.py; open it with polytag.load")
    name = choose_engine(config.general(), description["engine"])
    engine = make_engine(name, set_up_devices(config.general()), Cluster())
    source = _source(data, stored_config(description["flags"] | config.explicit(), {}), labelled)
    model, saved = _wrapped(model_fn, source), folder.load_weights(config.weights)
    if labelled and CHOSEN_ON in saved.notes and _identity(source).overlaps(saved.notes[CHOSEN_ON]):
        log.warning("these figures are in-sample: this data chose the best epoch")

    def batches() -> tf.data.Dataset:
        dataset = source.evaluation(config.batch_size or engine.prediction_batch)
        return dataset if labelled else dataset.map(lambda features, *_: (features,))

    return model, with_progress(
        engine.predict(model, saved.tensors, batches), len(source), "images"
    )


@preserving_global_state()
def evaluate(
    model_fn: UserFunction, data: Any, *, model_dir: str | Path, **settings: Any
) -> dict[str, float]:
    """Returns the loss, each output's loss, and the spec's metrics."""
    model, outputs = _infer(model_fn, data, _config(model_dir, settings), labelled=True)
    return _measure(model, outputs, "val", None)


@preserving_global_state()
def predict(
    model_fn: UserFunction, features: Any, *, model_dir: str | Path, **settings: Any
) -> Any:
    """Returns the spec's predictions as NumPy arrays, in the order of `features`."""
    _, outputs = _infer(model_fn, features, _config(model_dir, settings), labelled=False)
    return _joined([batch["predictions"] for batch in outputs])
