"""The student: its settings, what it starts from, and the model function that teaches it."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from scipy import special

from polytag.data_processing.pipeline.input_fn import RecordInput
from polytag.data_processing.pipeline.order import Share
from polytag.models.backbones.base import Features
from polytag.models.context import Context
from polytag.models.heads.base import HEAD
from polytag.models.heads.mlp import Mlp
from polytag.settings.config import Config
from polytag.support.arrays import Arrays, evenly
from polytag.tagger.evaluate.out_of_fold import as_scores
from polytag.tagger.fit.distillation.teacher import Teacher
from polytag.tagger.fit.distillation.transfer_set import OUTPUTS
from polytag.tagger.model.model_fn import TaggerModelFn
from polytag.tagger.model.trained_model import TrainedModel
from polytag.training.step.model_fn import Params, StepSpec

STUDENT_WEIGHTS = "timm/mobilenetv4_conv_small.e2400_r224_in1k"
# A small network gains much from more pixels than it was pretrained with, and can afford them.
_USUAL_SIZE = 288
_RATE, _HEAD_RATE = 1e-4, 4e-4  # For a batch of 32. A higher first one forgets the pretraining.
_MIXUP_POWER = 2.0  # The other photo's share is half of a uniform draw to this power.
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
        min_crop_area=0.6,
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


def _mean_scores(student: TrainedModel, targets: np.ndarray) -> np.ndarray:
    logits = evenly(targets, 2000)["logits"].astype(np.float32)
    return as_scores(logits, student.loss.single_label).mean(0).clip(1e-6, 1 - 1e-6)


def starting_head(student: TrainedModel, targets: np.ndarray) -> Arrays:
    """The head begins by giving every photo the teacher's mean scores."""
    bias = (np.log if student.loss.single_label else special.logit)(_mean_scores(student, targets))
    return student.head.starting_weights(bias, None, student.config.random_seed)


def student_input(
    source: RecordInput, targets: np.ndarray, share: Share, batch_size: int
) -> tf.data.Dataset:
    """Returns augmented photos. In place of labels each has the teacher's outputs for the whole."""

    def look_up(positions: np.ndarray) -> list[np.ndarray]:
        return [targets[name][positions].astype(np.float32) for name in OUTPUTS]

    def with_targets(features: Any, _: Any) -> Any:
        found = tf.numpy_function(look_up, [features["position"]], [tf.float32] * 2, stateful=False)
        shapes = ([batch_size, *targets.dtype[name].shape] for name in OUTPUTS)
        return features, dict(zip(OUTPUTS, map(tf.ensure_shape, found, shapes), strict=True))

    return source.training(share, batch_size).map(with_targets).prefetch(2)


@dataclass
class StudentModelFn(TaggerModelFn):
    """Learns the teacher's scores (Hinton et al. 2015) and its feature (Romero et al. 2015)."""

    feature_weight: float = 1.0
    widths: Sequence[int] = ()  # With these, its inputs are the stored means of such maps.

    @classmethod
    def of(cls, student: TrainedModel, targets: np.ndarray) -> "StudentModelFn":
        """The two losses begin equally large, whether there are six tags or hundreds."""
        means = _mean_scores(student, targets)
        entropy = special.entr(means) + (
            0 if student.loss.single_label else special.entr(1 - means)
        )
        parts = student.backbone, student.head, student.loss, student.config
        return cls(*parts, feature_weight=float(entropy.sum()))

    def relative_rate(self, name: str) -> float:
        return super().relative_rate(HEAD if name.startswith(_PROJECTION) else name)

    def prepare(self, labels: Any, valid: Any) -> tuple[Any, dict[str, tf.Tensor]]:
        return labels, {}

    def _mixed(
        self, images: tf.Tensor, targets: list[tf.Tensor], context: Context
    ) -> list[tf.Tensor]:
        """Blends each photo with another, and their targets alike (mixup, Zhang et al. 2018)."""
        count, _, side, channels = images.shape
        share = (
            0.5
            * tf.random.stateless_uniform([count, 1], context.random_key("mixup")) ** _MIXUP_POWER
        )
        every = tf.cast(tf.reshape(images, [count, -1]), tf.float32), *targets
        pixels, *targets = (each + share * (tf.reverse(each, [0]) - each) for each in every)
        # Arithmetic over an axis of three is slow, so the pixels go by whole rows.
        scale, offset = (np.tile(each, side) for each in self.backbone.pixel_transform())
        pixels = tf.reshape(pixels, [-1, side * channels]) * scale + offset
        return [tf.reshape(pixels, images.shape), *targets]

    def build(self, features: Any, labels: Any, mode: str, params: Params) -> StepSpec:
        assert isinstance(self.head, Mlp)
        context = self._context(params, training=True)
        scores, wanted = self.outputs(labels["logits"], training=True)["scores"], labels["features"]
        if self.widths:
            found = Features.from_means(features["inputs"], self.widths)
        else:
            pixels, scores, wanted = self._mixed(features["image"], [scores, wanted], context)
            found = self.backbone(pixels, context)
        hidden = self.head.hidden(found, context)
        logits, shape = self.head.output(hidden, context), [hidden.shape[1], wanted.shape[1]]
        projected = tf.matmul(hidden, context.variable(_PROJECTION, shape))
        per_image = {
            "scores/loss": tf.reduce_sum(self.loss(logits, scores), 1),
            "features/loss": tf.reduce_mean(tf.square(projected - wanted), 1),
        }
        parts = {
            name: tf.reduce_sum(tf.where(params.valid, each, 0.0)) / params.batch_size
            for name, each in per_image.items()
        }
        loss = parts["scores/loss"] + self.feature_weight * parts["features/loss"]
        return StepSpec(logits, loss, tallies=parts, statistics=context.statistics)
