"""A tagger with its classes and weights, and how model.json describes it."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from polytag.data_processing.images.pixel_range import PixelRange, stored_pixel_range
from polytag.data_processing.images.preprocessing import Preprocessing
from polytag.data_processing.records.labels import check_groups, is_hierarchy
from polytag.evaluation.figures import BEST_EPOCH, FIT, PRIOR
from polytag.evaluation.operating_point import Target
from polytag.evaluation.ranking import prior_offsets
from polytag.losses import LOSSES
from polytag.losses.base import Loss
from polytag.models.backbones import BACKBONES
from polytag.models.backbones.base import Backbone
from polytag.models.context import Context, Traced
from polytag.models.heads import HEADS, exemplars
from polytag.models.heads.base import Head
from polytag.models.heads.distilled import hidden_units
from polytag.settings.config import Config, make_config, stored_config, stored_misfit, with_tuples
from polytag.support.arrays import Arrays, digest_of
from polytag.support.errors import DamagedError, UserError
from polytag.support.json_formats import misfit
from polytag.tagger.model.description import DEFAULT_TAGS, Classes, Description
from polytag.tagger.model.model_fn import TaggerModelFn
from polytag.training.model_folder import ModelFolder

_CHOICES = ("resnet_size", "head", "loss", "resize", "shrink", "scores")
_DESCRIBED: dict[str, dict[str, Any]] = {
    "network": {"architecture": str, "class_num": int},
    "classes": {
        "names": [str],
        "named": bool,
        "parents": [float],
        "positives": [int],
        "known": [int],
    },
}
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


@dataclass
class TrainedModel:
    backbone: Backbone
    config: Config
    classes: Classes
    weights: Arrays = field(default_factory=dict)
    engine: str = ""
    step: int = -1
    weights_file: str = ""  # The name of the file in the model folder that they are from.
    thresholds: np.ndarray | None = None
    target: Target | None = None  # What they were tuned for, if not F1.
    # What validation images chose (see `figures`), and a sample of them; version 1 has their name.
    choices: dict[str, str] = field(default_factory=dict)
    imported: bool = False  # From another program's weights, and not from a model folder.
    pixel_range: PixelRange | None = None  # As its training images were converted.
    skipped: int = 0  # Tensors of the source that are no weights of the network.

    @property
    def head(self) -> Head:
        sizes = HEADS.load(self.config.head).sizes_in(self.weights)
        return HEADS.create(
            self.config.head, self.config.values() | {"backbone": self.backbone, **sizes}
        )

    @property
    def loss(self) -> Loss:
        return LOSSES.create(self.config.loss, self.config.values())

    @property
    def preprocessing(self) -> Preprocessing:
        config, backbone = self.config, self.backbone
        return Preprocessing(
            size=config.image_size,
            channels=backbone.image_channels,
            resize=config.resize,
            interpolation=backbone.interpolation,
            shrink=config.shrink,
            colour_profiles=config.colour_profiles,
        )

    @property
    def model_fn(self) -> TaggerModelFn:
        sizes = exemplars.count(self.weights), hidden_units(self.weights, exemplars.PREFIX)
        second = (
            exemplars.Exemplars(self.config.class_num, *sizes) if self.config.exemplars else None
        )
        positives = np.array(self.classes.positives)
        lacking = (positives > 0) & (positives == self.classes.known)
        parts = self.backbone, self.head, self.loss, self.config
        return TaggerModelFn(*parts, second, lacking, self.classes.structure())

    def trace(self) -> tuple[Traced, int]:
        """Returns the variables of the backbone and the head, and the pooled feature's width."""
        size, variables = self.config.image_size, Traced()
        with tf.Graph().as_default():
            images = tf.compat.v1.placeholder(
                tf.uint8, [1, size, size, self.backbone.image_channels]
            )
            features = self.backbone(images, Context(variables))
            self.head(features, Context(variables))
        return variables, features.pooled.shape[1]

    def digest(self) -> str:
        """Hashes the weights with their exemplars. Whatever is derived from them records it."""
        return digest_of(self.weights)

    def provenance(self) -> dict[str, Any]:
        return {"file": self.weights_file, "step": self.step, "digest": self.digest()}

    def with_exemplars(self, fitted: Arrays) -> "TrainedModel":
        """Replaces its exemplars, and drops the thresholds, which were tuned for other scores."""
        kept = {
            name: sample
            for name, sample in self.choices.items()
            if name in (BEST_EPOCH, FIT, PRIOR)
        }
        weights = exemplars.without(self.weights) | fitted
        return dataclasses.replace(
            self, weights=weights, thresholds=None, target=None, choices=kept
        )

    def without_exemplars(self) -> "TrainedModel":
        return self.with_exemplars({})

    def describe(self) -> Description:
        offsets, classes = None, self.classes
        if strength := self.config.prior_adjust:
            if not classes.positives:
                raise UserError(
                    "--prior_adjust needs class frequencies, which imported weights lack"
                )
            offsets = prior_offsets(classes.positives, classes.known, strength)
        lists_best = self.thresholds is None or (self.loss.single_label and not self.target)
        return Description(
            classes=classes,
            preprocessing=self.preprocessing,
            pixel_range=self.pixel_range,
            softmax=self.model_fn.softmax_scores,
            thresholds=self.thresholds,
            target=self.target,
            top_k=DEFAULT_TAGS if lists_best else 0,
            ranking_offsets=offsets,
        )

    def content(self) -> dict[str, Any]:
        """Returns its part of model.json."""
        network = {name: getattr(self.config, name) for name in _STORED_SETTINGS}
        network |= {_STORED_AS.get(name, name): v for name, v in vars(self.backbone).items()}
        images = self.preprocessing.description()
        if self.pixel_range:
            images["pixel_range"] = list(self.pixel_range)
        classes = {k: v for k, v in vars(self.classes).items() if v or k in _DESCRIBED["classes"]}
        return {"network": network, "preprocessing": images, "classes": classes}


def untrained_model(config: Config) -> TrainedModel:
    backbone = BACKBONES.create(config.architecture, config.values())
    return TrainedModel(backbone, config, Classes.unnamed(config.class_num))


def _described(description: dict[str, Any]) -> TrainedModel:
    """Raises ValueError, or what a backbone's constructor does, if the description is not sound."""
    if cause := misfit(description, _DESCRIBED):
        raise ValueError(cause)
    stored = with_tuples(description["network"])
    stored |= {name: stored[key] for name, key in _STORED_AS.items() if key in stored}
    if cause := stored_misfit(stored):
        raise ValueError(cause)
    backbone = BACKBONES.create(stored["architecture"], stored)
    config = stored_config(description["flags"] | stored, description["given"])
    classes, count = Classes(**description["classes"]), config.class_num
    lengths = {len(classes.names), len(classes.parents) or count, len(classes.known) or count}
    counted = len(classes.positives) == len(classes.known)
    is_tree = not classes.parents or is_hierarchy(classes.parents, count)
    if lengths != {count} or not counted or not is_tree:
        raise ValueError(f"its lists of classes are not those of {count} classes")
    check_groups(classes.one_of, count)
    make_config({name: getattr(config, name) for name in _CHOICES})
    scaling = {"mean": list(backbone.mean), "std": list(backbone.std)}
    if cause := misfit(scaling, {"mean": [float], "std": [float]}):
        raise ValueError(cause)
    if not (backbone.mean and backbone.std and all(backbone.std) and config.image_size):
        raise ValueError("its preprocessing is not sound")
    model = TrainedModel(backbone, config, classes, engine=description["engine"])
    model.pixel_range = stored_pixel_range(description)
    return model


def described_model(description: dict[str, Any], folder: ModelFolder) -> TrainedModel:
    """Returns the model of a folder's model.json, without weights."""
    if "network" not in description and "classes" not in description:
        raise UserError(
            f"{folder.path} holds a model_fn's own network; use polytag.predict with it"
        )
    try:
        return _described(description)
    except (ValueError, TypeError, KeyError) as error:
        raise DamagedError(folder.description, error) from None
