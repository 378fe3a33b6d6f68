"""polytag's own model function: a ResNet, a head and a loss."""

import functools
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from polytag.data_processing.pipeline.parsing import dense_labels
from polytag.data_processing.records.examples import POSITIVE_FROM, UNKNOWN
from polytag.losses import adaptive
from polytag.losses.adaptive import NEG_COUNT, POS_COUNT
from polytag.losses.arcface import arcface
from polytag.losses.asl import asl
from polytag.losses.bce import bce
from polytag.losses.focal import focal
from polytag.losses.softmax import softmax
from polytag.models.heads import exemplars
from polytag.models.heads.linear import apply_head
from polytag.models.heads.prototypes import PrototypeMemory
from polytag.models.network import HEAD, Network, feature_maps
from polytag.models.ops import GraphLayers
from polytag.models.regions import pool_regions
from polytag.settings.config import Config
from polytag.tagger.mining import hardest_in_batch, image_errors
from polytag.training.step.model_fn import EVAL, PREDICT, TRAIN, ModelFn, Params, StepSpec
from polytag.training.step.optimizers import ramped_decay

_SHOWN_IMAGES = 6


def cell_losses(config: Config, logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    if config.loss == "focal":
        return focal(logits, labels, config.focal_gamma, config.pos_weight)
    if config.loss == "asl":
        return asl(logits, labels, config.asl_gamma_pos, config.asl_gamma_neg, config.asl_margin)
    if config.loss == "softmax":
        return softmax(logits, labels)
    if config.loss == "arcface":
        return arcface(logits, labels, config.cosine_scale, config.arcface_margin)
    return bce(logits, labels, config.pos_weight)


@dataclass
class Tagger(ModelFn):
    """Features are {"image": [batch, size, size, channels]}; labels are dense or sparse.

    With "boxes" and "sizes" among the features, each box gets a row instead of each image.
    """

    network: Network
    config: Config
    exemplar_count: int = 0

    def __post_init__(self) -> None:
        self.training_only = ("loss/", "vpl/")
        self.scales_loss = self.config.precision == "float16"

    def relative_rate(self, name: str) -> float:
        config = self.config
        return config.head_lr / config.lr if config.lr and name.startswith(HEAD) else 1.0

    @property
    def _memory(self) -> PrototypeMemory:
        config = self.config
        return PrototypeMemory(
            self.network.class_num, config.vpl_start, config.vpl_max_age, config.vpl_weight
        )

    def prepare(self, labels: Any, valid: Any) -> tuple[Any, dict[str, tf.Tensor]]:
        if isinstance(labels, dict):
            labels = dense_labels(labels, self.network.class_num)
        if valid is None:
            return labels, {}
        labels = tf.where(valid[:, None], labels, UNKNOWN)
        if self.config.loss != "adaptive":
            return labels, {}
        present = tf.reduce_max(labels, 0) >= self.config.mask_thres
        return labels, {"present": tf.cast(present, tf.float32)}

    def backbone(
        self, images: tf.Tensor, training: bool, params: Params
    ) -> tuple[list[tf.Tensor], Any]:
        """Returns each stage's feature map, and batch norm's new moving statistics."""
        config, replica = self.config, params.replica
        momentum = config.batch_norm_decay
        if training and "batch_norm_decay" not in config.given:
            momentum = ramped_decay(momentum, params.step, 19)
        layers = GraphLayers(
            params.variable,
            training=training,
            epsilon=self.network.epsilon,
            momentum=momentum,
            data_format=config.data_format if training else "NHWC",
            frozen_stages=config.freeze_stages,
            frozen_norm=config.freeze_batch_norm,
            mean_over_replicas=replica.mean if config.sync_batch_norm else None,
            replicas=replica.count,
        )
        precision = config.precision if training else "float32"
        return feature_maps(self.network, layers, images, precision), layers.statistics

    def drawn(self, params: Params) -> tf.Tensor:
        config = self.config
        return adaptive.draw_negatives(
            self.network.class_num, config.neg_select, config.random_seed, params.step
        )

    def _class_coefficients(self, spec: StepSpec, params: Params) -> tf.Tensor:
        shape = [self.network.class_num]
        pos, neg = (params.variable(n, shape, trainable=False) for n in (POS_COUNT, NEG_COUNT))
        state = adaptive.adapt(pos, neg, params.pooled["present"] > 0, self.drawn(params))
        spec.updates = {POS_COUNT: state.pos_count, NEG_COUNT: state.neg_count}
        spec.summaries = {**spec.summaries, **state._asdict()}
        return state.loss_coef

    def _add_training_loss(self, spec: StepSpec, labels: tf.Tensor, params: Params) -> None:
        config, predictions = self.config, spec.predictions
        cells = cell_losses(config, predictions["logits"], labels)
        spec.summaries = {**spec.summaries, "cell_loss": cells}
        if config.loss == "adaptive":
            cells *= self._class_coefficients(spec, params)
        per_image, divisor = tf.reduce_sum(cells, 1), params.batch_size
        if config.ohem == "batch":
            errors = tf.where(params.valid, image_errors(predictions["scores"], labels), -1.0)
            kept, divisor = hardest_in_batch(errors, config.ohem_ratio, params.replica)
            per_image = tf.where(kept, per_image, 0.0)
        spec.loss = tf.reduce_sum(per_image) / divisor
        best = tf.argmax(tf.where(labels >= 0, predictions["logits"], -1e30), 1)
        hits = tf.gather(labels, best, batch_dims=1) >= POSITIVE_FROM
        spec.tallies = {"train_accuracy": tf.reduce_sum(tf.cast(hits, tf.float32))}

    def build(self, features: Any, labels: Any, mode: str, params: Params) -> StepSpec:
        config, training = self.config, mode == TRAIN
        stages, statistics = self.backbone(features["image"], training, params)
        maps, more = stages[-1], {}
        if "boxes" in features:
            maps = pool_regions(maps, features["boxes"], features["sizes"])
        vary = None
        if training and config.vpl:
            vary = functools.partial(self._memory.vary, params.variable, params.step)
        logits, pooled = apply_head(
            self.network, params.variable, maps, vary, learn_bias=config.loss != "arcface"
        )
        if config.exemplars and not training and "boxes" not in features:
            more["descriptors"] = exemplars.describe(stages)
            if self.exemplar_count:
                logits = exemplars.blend(
                    params.variable, self.exemplar_count, more["descriptors"], logits
                )
        scores = tf.nn.softmax(logits) if config.softmax_scores else tf.sigmoid(logits)
        spec = StepSpec({"logits": logits, "scores": scores, "features": pooled} | more)
        if mode == EVAL:
            spec.loss = tf.reduce_sum(cell_losses(config, logits, labels)) / params.batch_size
        if mode in (EVAL, PREDICT):
            return spec
        spec.statistics = statistics
        if features["image"].dtype == tf.uint8:
            spec.summaries = {"images": features["image"][:_SHOWN_IMAGES]}
        self._add_training_loss(spec, labels, params)
        if config.vpl:
            spec.per_image["features"] = pooled
        if config.ohem_reuse:
            spec.per_image["error"] = image_errors(scores, labels)
            spec.per_image["position"] = tf.where(params.valid, features["position"], -1)
        return spec

    def finish(self, per_image: dict[str, Any], labels: Any, params: Params) -> tuple[Any, Any]:
        whole = {name: params.replica.gather(rows) for name, rows in per_image.items()}
        if not self.config.vpl:
            return {}, whole
        positive = params.replica.gather(labels) >= self.config.mask_thres
        features = whole.pop("features")
        return self._memory.written(params.variable, params.step, features, positive), whole
