"""Trains polytag's own tagger on records: the work behind `train.py`."""

import dataclasses
import functools

import numpy as np

from data_processing.manifest import Manifest
from data_processing.pipeline import RecordSource
from data_processing.split import Split
from evaluation.thresholds import tune_thresholds
from models.heads import prior_log_odds
from models.importing import transfer
from models.layers import glorot_uniform
from models.network import BIAS, KERNEL, Network
from support.console import log
from support.errors import UserError
from training import defaults, recipes
from training.checks import check_watched_metric
from training.config import Config
from training.datasets import training_split, validation_splits
from training.engines.base import Engine
from training.evaluating import explained_failures, measure, shown, write_metrics
from training.launch import Launch
from training.mining import EpochMiner, image_errors
from training.predictor import Predictor
from training.run import Run, Task
from training.saved import Classes, TrainedModel, described_network, load_model, load_pretrained
from training.store import Arrays


def _adopt(config: Config, pretrained: TrainedModel) -> Config:
    """Pretrained weights decide the architecture."""
    network = pretrained.network
    facts = {
        "architecture": network.architecture,
        "resnet_size": network.depth,
        "image_channels": network.channels,
    }
    for name, value in facts.items():
        if name in config.given and getattr(config, name) != value:
            raise UserError(
                f"--{name}={getattr(config, name)}, but {config.pretrain_ckpt} has {value}; "
                "leave the flag unset"
            )
    if pretrained.step >= 0:  # A polytag model also brings its head and its input size.
        config = config.with_defaults(head=network.head, image_size=pretrained.config.image_size)
    return config.with_defaults(batch_norm_epsilon=network.epsilon, **facts)


def build_network(config: Config, earlier: Network | None = None) -> Network:
    """Pixels are normalised as they were for the `earlier` network, whose weights this takes."""
    network = Network(
        config.architecture,
        config.resnet_size,
        config.class_num,
        config.image_channels,
        config.batch_norm_epsilon,
        config.head,
        config.csra_lambda,
        config.csra_temperature,
        config.cosine_scale,
    )
    return dataclasses.replace(network, mean=earlier.mean, std=earlier.std) if earlier else network


def starting_weights(model: TrainedModel, pretrained: TrainedModel | None) -> Arrays:
    """The head, and any pretrained backbone. What is missing starts at random."""
    config, classes = model.config, model.classes
    bias = prior_log_odds(classes.positives, classes.known) * (not config.single_label)
    if pretrained is None:
        return {BIAS: bias}
    random = np.random.default_rng(config.random_seed)
    head = {KERNEL: glorot_uniform(random, model.network.shapes()[KERNEL]), BIAS: bias}
    old_names = pretrained.classes.names
    if not (pretrained.classes.named and classes.named):
        # Bare indices match only an equally long list of a polytag model; ML-Images too
        # leaves a checkpoint's classifier behind.
        same_list = len(old_names) == len(classes.names) and not classes.named
        old_names = classes.names if same_list and pretrained.step >= 0 else []
    if (pretrained.network.head == "cosine") != (config.head == "cosine"):
        old_names = []
    moved = transfer(pretrained.weights, old_names, head, classes.names)
    pretrained.weights = {}
    log.info(
        "%s: loaded %d tensors, skipped %d; the head keeps %d of %d classes",
        *(config.pretrain_ckpt, moved.loaded, moved.skipped + pretrained.skipped),
        *(moved.kept_classes, len(classes.names)),
    )
    return moved.weights


def _check_labels(config: Config, data: Manifest) -> None:
    if config.single_label and data.most_tags > 1:
        raise UserError(
            f"--loss={config.loss} takes one label per image, but an image has {data.most_tags}"
        )
    if not any(data.positives):
        raise UserError("no training image has a positive label")


class _Scoring:
    """The forward passes beside training, which share one traced copy of the network."""

    def __init__(self, model: TrainedModel, engine: Engine, splits: dict[str, Split]) -> None:
        self._model, self._engine, self._splits = model, engine, splits
        self._predictor = Predictor(model.job, engine.devices)
        config = model.config
        self._batch_size = max(1, config.batch_size // (engine.replicas * config.grad_accum_steps))
        self._batches = functools.cache(lambda name: self._dataset(splits[name]))
        self.latest: tuple[int, dict[str, dict[str, float]], np.ndarray] | None = None

    def _dataset(self, split: Split, positions: np.ndarray | None = None) -> object:
        model = self._model
        source = RecordSource(
            split, model.preprocessing, threads=model.config.num_preprocess_threads
        )
        return source.evaluation(self._batch_size, positions)

    def results(self, weights: Arrays, step: int) -> dict[str, dict[str, float]]:
        results, thresholds = {}, np.empty(0)
        for name, split in self._splits.items():
            outputs = shown(self._predictor.run(weights, self._batches(name)), len(split), name)
            results[name], evaluator = measure(self._model, outputs)
            if len(results) == 1:
                thresholds = tune_thresholds(evaluator.table)[0]
        self.latest = step, results, thresholds
        return results

    def validate(self, run: Run) -> dict[str, dict[str, float]]:
        return self.results(run.weights(), run.step)

    def errors(self, split: Split, weights: Arrays, positions: np.ndarray) -> np.ndarray:
        """Each worker scores a share of the images."""
        cluster, errors = self._engine.cluster, np.zeros(len(positions), np.float32)
        own = np.array_split(np.arange(len(positions)), cluster.workers)[cluster.index]
        outputs = self._predictor.run(weights, self._dataset(split, positions[own]))
        found = [
            image_errors(batch["predictions"]["scores"], batch["labels"]).numpy()
            for batch in shown(outputs, len(own), "mining")
        ]
        errors[own] = np.concatenate([np.empty(0), *found])
        return self._engine.sum_over_workers(errors)


def _write_results(run: Run, scoring: _Scoring) -> None:
    """Metrics and thresholds of the weights that the folder will be used with."""
    model = load_model(run.folder.path)
    if model.thresholds is not None and run.folder.metrics.exists():
        return
    if not scoring.latest or scoring.latest[0] != model.step:
        scoring.results(model.weights, model.step)
    assert scoring.latest
    _, results, thresholds = scoring.latest
    write_metrics(run.folder, results, model.step)
    model.save_thresholds(run.folder, thresholds, split=next(iter(results)))


def train_tagger(config: Config, hooks: tuple = (), needs_native: str = "") -> Run:
    launch = Launch.prepare(config, needs_native)
    config, engine = recipes.starting_weights(launch.config), launch.engine
    check_watched_metric(config)
    split, held_out = training_split(config), validation_splits(config)
    earlier, pretrained = None, None
    if launch.previous:
        earlier, known = described_network(launch.previous, launch.folder)
        split = split.with_classes(known.names, known.named, f"the model {config.model_dir}")
    elif "class_num" in config.given:
        split = split.with_classes(Classes.unnamed(config.class_num).names, False, "--class_num")
    elif not split.manifest.named and not split.manifest.source and split.manifest.single_label:
        most = max(other.class_num for other in (split, *held_out.values()))
        split = split.with_classes(Classes.unnamed(most).names, False, "the validation set")
    if config.pretrain_ckpt and not launch.previous:
        pretrained = load_pretrained(config.pretrain_ckpt)
        config, earlier = _adopt(config, pretrained), pretrained.network
    data = split.manifest
    held_out = {
        name: other.with_classes(data.classes, data.named, str(split.folder))
        for name, other in held_out.items()
    }
    config = defaults.for_tagging(config, data, engine.replicas)
    _check_labels(config, data)
    sizes = ", ".join(f"{name} {len(part)}" for name, part in ({"train": split} | held_out).items())
    log.info(
        "%s ResNet-%d, %d classes; images: %s",
        config.architecture,
        config.resnet_size,
        config.class_num,
        sizes,
    )

    classes = Classes(data.classes, data.named, data.parents, data.positives, data.known)
    model = TrainedModel(build_network(config, earlier), config, classes, {})
    scoring = _Scoring(model, engine, held_out)
    source = RecordSource(
        split,
        model.preprocessing,
        config.augment,
        config.min_crop_area,
        config.random_seed,
        config.num_preprocess_threads,
    )
    task = Task(model.job, source, lambda: starting_weights(model, pretrained), hooks=hooks)
    if held_out:
        task.validate = scoring.validate
    if config.ohem == "epoch":
        task.miner = EpochMiner(
            len(split), config.ohem_ratio, functools.partial(scoring.errors, split)
        )
    with explained_failures([split, *held_out.values()], engine.cluster.workers > 1):
        run = launch.run(task, config, split.digest(), model.description())
        if held_out and run.is_chief and not run.interrupted:
            _write_results(run, scoring)
    return run
