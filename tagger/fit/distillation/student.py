"""The student: its settings, what it starts from, and the model function that teaches it."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf
from scipy import special

from polytag.data_processing.pipeline.input_fn import RecordInput
from polytag.data_processing.pipeline.order import Share
from polytag.models.backbones.base import Features
from polytag.models.heads.base import HEAD
from polytag.models.heads.mlp import Mlp
from polytag.settings.config import Config
from polytag.support.arrays import Arrays, evenly
from polytag.tagger.fit.distillation.teacher import Teacher
from polytag.tagger.fit.distillation.transfer_set import OUTPUTS
from polytag.tagger.model.model_fn import TaggerModelFn
from polytag.tagger.model.trained_model import TrainedModel
from polytag.training.step.model_fn import Params, StepSpec

STUDENT_WEIGHTS = "timm/mobilenetv3_large_100.ra_in1k"
# A small network gains much from more pixels than it was pretrained with, and can afford them.
_USUAL_SIZE = 256
_RATE, _HEAD_RATE = 3e-4, 4e-4  # For a batch of 32.
_SAMPLED = 4000  # Photos, for the mean and the variance of the teacher's logits.
# A tag's variance gets this share of the mean one on top, so that a constant tag does not dominate.
_FLOOR, _LEAST_VARIANCE = 0.1, 1e-3
_LOGIT_RANGE = -20.0, 7.0  # A teacher that is surer than that has no more to tell.
_FEATURE_WEIGHT = 0.3
_PROJECTION = "loss/projection"  # From the hidden layer to the teacher's feature. It does not ship.


def student_of(teacher: Teacher, pretrained: TrainedModel, config: Config) -> TrainedModel:
    """Returns the pretrained backbone with the teacher's tags, and the unset flags filled in."""
    about, model = teacher.description, teacher.opened.trained
    settings, backbone = about.preprocessing, pretrained.backbone.trunk()
    size = max(_USUAL_SIZE, settings.size)
    config = config.with_defaults(
        architecture=pretrained.config.architecture,
        resnet_size=pretrained.config.resnet_size,
        class_num=len(about.classes.names),
        loss="softmax" if about.softmax else "bce",
        pos_weight=1.0,
        image_size=size - size % backbone.size_step,
        resize=settings.resize,
        optimizer="adamw",
        lr_schedule="cosine",
        head="mlp",
        freeze_stages=2,
        freeze_batch_norm=True,  # The head has learned from features with the moving statistics.
        augment="crop",
        min_crop_area=0.8,
        max_to_keep=1,
        prior_adjust=model.config.prior_adjust if model else 0.0,
    )
    # So that the head's statistics go on from where they are, and do not start anew.
    config = dataclasses.replace(config, given=config.given | {"batch_norm_decay"})
    backbone.check_size(config.image_size)
    weights = {name: v for name, v in pretrained.weights.items() if not name.startswith(HEAD)}
    return TrainedModel(backbone, config, about.classes, weights, pixel_range=about.pixel_range)


def with_rates(config: Config) -> Config:
    """Takes a config whose batch is known."""
    config = config.with_defaults(lr=_RATE * math.sqrt(min(config.batch_size, 1024) / 32))
    return config.with_defaults(head_lr=config.lr * _HEAD_RATE / _RATE)


def wanted_outputs(student: TrainedModel, targets: np.ndarray) -> Arrays:
    """Returns the teacher's outputs for these photos, as the student is to learn them."""
    logits, features = (targets[name].astype(np.float32) for name in OUTPUTS)
    logits = special.log_softmax(logits, 1) if student.loss.single_label else logits
    return dict(zip(OUTPUTS, (logits.clip(*_LOGIT_RANGE), features), strict=True))


def _some_logits(student: TrainedModel, targets: np.ndarray) -> np.ndarray:
    return wanted_outputs(student, evenly(targets, _SAMPLED))["logits"]


def starting_head(student: TrainedModel, targets: np.ndarray) -> Arrays:
    """The head begins by giving every photo the teacher's mean logits."""
    bias = _some_logits(student, targets).mean(0)
    return student.head.starting_weights(bias, None, student.config.random_seed)


def tag_weights(logits: np.ndarray) -> np.ndarray:
    """Returns what each tag's squared error counts for, so that rare tags matter as much as any.

    Giving every photo the mean logits then has a loss of 1, unless the teacher does that too.
    """
    variances = logits.var(0) + _LEAST_VARIANCE
    weights = 1 / (variances + _FLOOR * variances.mean())
    return weights / (weights @ variances)


def student_input(
    student: TrainedModel, source: RecordInput, targets: np.ndarray, share: Share, batch_size: int
) -> tf.data.Dataset:
    """Returns augmented photos. In place of labels each has the teacher's outputs for the whole."""

    def look_up(positions: np.ndarray) -> list[np.ndarray]:
        return list(wanted_outputs(student, targets[positions]).values())

    def with_targets(features: Any, _: Any) -> Any:
        found = tf.numpy_function(look_up, [features["position"]], [tf.float32] * 2, stateful=False)
        shapes = ([batch_size, *targets.dtype[name].shape] for name in OUTPUTS)
        return features, dict(zip(OUTPUTS, map(tf.ensure_shape, found, shapes), strict=True))

    return source.training(share, batch_size).map(with_targets).prefetch(2)


@dataclass
class StudentModelFn(TaggerModelFn):
    """Learns the teacher's logits (Ba and Caruana 2014) and its feature (Romero et al. 2015).

    On its own photos a teacher's scores are nearly the labels. Only its logits still tell which of
    the absent tags come close.
    """

    tag_weights: np.ndarray = field(kw_only=True)
    widths: Sequence[int] = ()  # With these, its inputs are the stored means of such maps.

    @classmethod
    def of(cls, student: TrainedModel, targets: np.ndarray) -> "StudentModelFn":
        parts = student.backbone, student.head, student.loss, student.config
        return cls(*parts, tag_weights=tag_weights(_some_logits(student, targets)))

    def relative_rate(self, name: str) -> float:
        return super().relative_rate(HEAD if name.startswith(_PROJECTION) else name)

    def prepare(self, labels: Any, valid: Any) -> tuple[Any, dict[str, tf.Tensor]]:
        return labels, {}

    def build(self, features: Any, labels: Any, mode: str, params: Params) -> StepSpec:
        assert isinstance(self.head, Mlp)
        context = self._context(params, training=True)
        wanted = [labels[name] for name in OUTPUTS]
        if self.widths:
            found = Features.from_means(features["inputs"], self.widths)
        else:
            found = self.backbone(features["image"], context)
        hidden = self.head.hidden(found, context)
        logits, shape = self.head.output(hidden, context), [hidden.shape[1], wanted[1].shape[1]]
        projected = tf.matmul(hidden, context.variable(_PROJECTION, shape))
        per_image = {
            "logits/loss": tf.reduce_sum(tf.square(logits - wanted[0]) * self.tag_weights, 1),
            "features/loss": tf.reduce_mean(tf.square(projected - wanted[1]), 1),
        }
        parts = {
            name: tf.reduce_sum(tf.where(params.valid, each, 0.0)) / params.batch_size
            for name, each in per_image.items()
        }
        loss = parts["logits/loss"] + _FEATURE_WEIGHT * parts["features/loss"]
        return StepSpec(logits, loss, tallies=parts, statistics=context.statistics)
