"""A tagger with its classes and weights, and how a model folder describes it."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from polytag.data_processing.pipeline.preprocessing import Preprocessing
from polytag.evaluation.ranking import prior_offsets
from polytag.losses import LOSSES
from polytag.losses.base import Loss
from polytag.models.backbones import BACKBONES
from polytag.models.backbones.base import Backbone
from polytag.models.context import Context, Traced
from polytag.models.heads import HEADS, exemplars
from polytag.models.heads.base import Head
from polytag.settings.config import Config, stored_config, with_tuples
from polytag.support.arrays import Arrays
from polytag.support.errors import UserError
from polytag.support.files import read_versioned, write_json
from polytag.tagger.model_fn import Tagger
from polytag.training.model_folder import ModelFolder, read_weights, weights_step

_THRESHOLDS_VERSION = 1
# model.json's "network" has its own names for three fields, and these settings for every head.
_STORED_AS = {"resnet_size": "depth", "image_channels": "channels", "batch_norm_epsilon": "epsilon"}
_STORED_SETTINGS = (
    "architecture",
    "class_num",
    "head",
    "csra_lambda",
    "csra_temperature",
    "cosine_scale",
)


class TaggerFolder(ModelFolder):
    """A model folder, with the files that are derived from a tagger's weights."""

    def __init__(self, path: str | Path) -> None:
        super().__init__(path)
        self.exemplars = self.path / "exemplars.safetensors"
        self.metrics, self.thresholds = self.path / "metrics.json", self.path / "thresholds.json"


@dataclass(frozen=True)
class Classes:
    names: list[str]
    named: bool = True  # False if the names are only indices.
    parents: list[int] = field(default_factory=list)
    positives: list[int] = field(default_factory=list)  # In the training set.
    known: list[int] = field(default_factory=list)

    @classmethod
    def unnamed(cls, count: int) -> "Classes":
        return cls([str(index) for index in range(count)], named=False)


@dataclass
class TrainedModel:
    backbone: Backbone
    config: Config
    classes: Classes
    weights: Arrays = field(default_factory=dict)
    engine: str = ""
    step: int = -1
    thresholds: np.ndarray | None = None
    imported: bool = False  # From another program's weights, and not from a model folder.
    skipped: int = 0  # Tensors of the source that are no weights of the network.

    @property
    def head(self) -> Head:
        return HEADS.create(self.config.head, self.config.values())

    @property
    def loss(self) -> Loss:
        return LOSSES.create(self.config.loss, self.config.values())

    @property
    def preprocessing(self) -> Preprocessing:
        size, resize, backbone = self.config.image_size, self.config.resize, self.backbone
        return Preprocessing(size, backbone.image_channels, resize, backbone.interpolation)

    @property
    def model_fn(self) -> Tagger:
        second = exemplars.Exemplars(self.config.class_num, exemplars.count(self.weights))
        return Tagger(
            self.backbone,
            self.head,
            self.loss,
            self.config,
            second if self.config.exemplars else None,
        )

    def trace(self) -> tuple[Traced, int]:
        """The variables of the backbone and the head, and the pooled feature's width."""
        size, variables = self.config.image_size, Traced()
        with tf.Graph().as_default():
            images = tf.compat.v1.placeholder(
                tf.uint8, [1, size, size, self.backbone.image_channels]
            )
            features = self.backbone(images, Context(variables))
            self.head(features, Context(variables))
        return variables, features.pooled.shape[1]

    def without_exemplars(self) -> "TrainedModel":
        return dataclasses.replace(self, weights=exemplars.without(self.weights))

    def ranking_offsets(self) -> np.ndarray | float:
        """Added to the logits when an image's classes are ranked."""
        if not self.config.prior_adjust:
            return 0.0
        if not self.classes.positives:
            raise UserError("--prior_adjust needs class frequencies, which imported weights lack")
        return prior_offsets(self.classes.positives, self.classes.known, self.config.prior_adjust)

    def description(self) -> dict[str, Any]:
        network = {name: getattr(self.config, name) for name in _STORED_SETTINGS}
        network |= {_STORED_AS.get(name, name): v for name, v in vars(self.backbone).items()}
        images = self.preprocessing.description()
        return {"network": network, "preprocessing": images, "classes": vars(self.classes)}

    def save_thresholds(self, folder: TaggerFolder, thresholds: np.ndarray, **notes: Any) -> None:
        content = {"format_version": _THRESHOLDS_VERSION, "step": self.step} | notes
        content["prior_adjust"] = self.config.prior_adjust
        write_json(folder.thresholds, content | {"thresholds": thresholds.tolist()})


def untrained_model(config: Config) -> TrainedModel:
    backbone = BACKBONES.create(config.architecture, config.values())
    return TrainedModel(backbone, config, Classes.unnamed(config.class_num))


def described_model(description: dict[str, Any], folder: ModelFolder) -> TrainedModel:
    """The model of a folder's model.json, without weights."""
    if "network" not in description:
        raise UserError(
            f"{folder.path} holds a model_fn's own network; use polytag.predict with it"
        )
    try:
        stored = with_tuples(description["network"])
        stored |= {name: stored[key] for name, key in _STORED_AS.items() if key in stored}
        backbone = BACKBONES.create(stored["architecture"], stored)
        config = stored_config(description["flags"] | stored, description["given"])
        return TrainedModel(
            backbone, config, Classes(**description["classes"]), engine=description["engine"]
        )
    except (TypeError, KeyError, AttributeError) as error:
        raise UserError(f"{folder.description} is damaged: {error}") from None


def read_model(folder: TaggerFolder, which: str) -> TrainedModel:
    model, path = described_model(folder.read_description(), folder), folder.weights_file(which)
    model.weights, model.step = read_weights(path), weights_step(path)
    # Exemplars and thresholds of other weights would mislead.
    if folder.exemplars.exists() and weights_step(folder.exemplars) == model.step:
        model.weights |= read_weights(folder.exemplars)
    if folder.thresholds.exists():
        tuned = read_versioned(folder.thresholds, _THRESHOLDS_VERSION, ("step", "thresholds"))
        if len(tuned["thresholds"]) != model.config.class_num:
            raise UserError(
                f"{folder.thresholds} does not have {model.config.class_num} thresholds"
            )
        if tuned["step"] == model.step:
            model.thresholds = np.asarray(tuned["thresholds"], np.float32)
            model.config = dataclasses.replace(
                model.config, prior_adjust=tuned.get("prior_adjust", 0.0)
            )
    return model
