"""Works out a run of `train.py` before it starts: its engine, data, settings and network."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from polytag.data_processing.records.manifest import Manifest
from polytag.data_processing.records.split import Split
from polytag.models.heads.linear import prior_log_odds
from polytag.models.importing import transfer
from polytag.models.network import BIAS, KERNEL, Network
from polytag.models.ops import glorot_uniform
from polytag.settings.checks import check_resolved, check_watched_metric, native_only
from polytag.settings.config import Config
from polytag.settings.defaults import log_derived
from polytag.settings.inheritance import inherit
from polytag.support.arrays import Arrays
from polytag.support.console import log
from polytag.support.errors import UserError
from polytag.tagger import defaults, recipes
from polytag.tagger.datasets import training_split, validation_splits
from polytag.tagger.mining import EpochMiner
from polytag.tagger.trained_model import Classes, TrainedModel, described_network, load_pretrained
from polytag.tagger.validation import Validator
from polytag.training.cluster import Cluster
from polytag.training.controller import Controller
from polytag.training.engines import start_engine
from polytag.training.engines.base import Engine
from polytag.training.hooks.base import Hook
from polytag.training.model_folder import ModelFolder
from polytag.training.resume import earlier_run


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
    kernel = glorot_uniform(random, model.network.shapes()[KERNEL])
    # A short run never unlearns the starting noise of a rare class. A cosine has no scale.
    head = {KERNEL: kernel if config.head == "cosine" else kernel / 10, BIAS: bias}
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


def _faded_share(data: Manifest, batch_size: int) -> float:
    """Of the classes, those whose adaptive coefficient is at its floor in a typical step."""
    share = np.array([count for count in data.positives if count]) / data.images
    # The floor is reached after ten batches in a row with a positive.
    return float(np.mean((1 - (1 - share) ** batch_size) ** 10))


def _check_data(config: Config, data: Manifest) -> None:
    if config.single_label and data.most_tags > 1:
        raise UserError(
            f"--loss={config.loss} takes one label per image, but an image has {data.most_tags}"
        )
    if not any(data.positives):
        raise UserError("no training image has a positive label")
    if config.exemplars and not recipes.allows_exemplars(data):
        raise UserError(
            f"--exemplars takes at most {recipes.MAX_EXEMPLARS:,} images and "
            f"{recipes.MAX_EXEMPLAR_CELLS:,} images x classes, not {data.images:,} x "
            f"{len(data.classes):,}"
        )
    if config.loss == "adaptive" and _faded_share(data, config.batch_size) > 0.5:
        log.warning(
            "most classes are in nearly every batch, and the adaptive loss weighs such classes "
            "by 0.01, so training will be slow. Use --loss=bce or --recipe=finetune"
        )


@dataclass
class Plan:
    engine: Engine
    model: TrainedModel  # It has the resolved config, and no weights yet.
    split: Split
    held_out: dict[str, Split]
    pretrained: TrainedModel | None

    def __post_init__(self) -> None:
        self.splits = [self.split, *self.held_out.values()]
        self.validator = Validator(self.model, self.engine, self.held_out)

    def controller(self, hooks: Sequence[Hook]) -> Controller:
        config, errors = self.model.config, functools.partial(self.validator.errors, self.split)
        mines = config.ohem == "epoch"
        return Controller(
            config.general(),
            self.engine.cluster,
            images=len(self.split),
            data_digest=self.split.digest(),
            description=config.description() | self.model.description(),
            starting_weights=lambda: starting_weights(self.model, self.pretrained),
            validate=self.validator.validate if self.held_out else None,
            selector=EpochMiner(len(self.split), config.ohem_ratio, errors) if mines else None,
            hooks=hooks,
        )


def _with_layout(config: Config, engine: Engine) -> Config:
    wants_nchw = config.data_format in ("NCHW", "channels_first")
    if wants_nchw and not engine.devices.gpus:
        log.info("--data_format=%s has no effect on a CPU, which uses NHWC", config.data_format)
    return dataclasses.replace(
        config, data_format="NCHW" if wants_nchw and engine.devices.gpus else "NHWC"
    )


def prepare(config: Config) -> Plan:
    """Raises UserError for whatever cannot work. Writes nothing."""
    cluster, folder = Cluster.from_environment(), ModelFolder(config.model_dir)
    config = inherit(config, resumed := earlier_run(folder))
    engine = start_engine(config.general(), cluster, resumed, native_only(config, cluster.workers))
    config = recipes.starting_weights(_with_layout(config, engine))
    check_watched_metric(config)
    split, held_out = training_split(config), validation_splits(config)
    earlier, pretrained = None, None
    if resumed:
        earlier, known = described_network(resumed, folder)
        split = split.with_classes(known.names, known.named, f"the model {config.model_dir}")
    elif "class_num" in config.given:
        split = split.with_classes(Classes.unnamed(config.class_num).names, False, "--class_num")
    elif not split.manifest.named and not split.manifest.source and split.manifest.single_label:
        most = max(other.class_num for other in (split, *held_out.values()))
        split = split.with_classes(Classes.unnamed(most).names, False, "the validation set")
    if config.pretrain_ckpt and not resumed:
        pretrained = load_pretrained(config.pretrain_ckpt).without_exemplars()
        config, earlier = _adopt(config, pretrained), pretrained.network
    data = split.manifest
    held_out = {
        name: other.with_classes(data.classes, data.named, str(split.folder))
        for name, other in held_out.items()
    }
    config = defaults.for_tagging(config, data, engine.replicas)
    _check_data(config, data)
    check_resolved(config, engine.replicas)
    sizes = ", ".join(f"{name} {len(part)}" for name, part in ({"train": split} | held_out).items())
    log.info(
        "%s ResNet-%d, %d classes; images: %s",
        config.architecture,
        config.resnet_size,
        config.class_num,
        sizes,
    )
    log_derived(config)
    classes = Classes(data.classes, data.named, data.parents, data.positives, data.known)
    model = TrainedModel(build_network(config, earlier), config, classes, {})
    return Plan(engine, model, split, held_out, pretrained)
