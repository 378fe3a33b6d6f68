"""A backbone and a loss as a contributor would add them. Each is one registry line away."""

from dataclasses import dataclass

import tensorflow as tf

from polytag.losses.base import Loss, known_only
from polytag.models.backbones.base import Backbone, Features
from polytag.models.ops import dense, glorot_uniform


@dataclass(frozen=True)
class PatchMixer(Backbone):
    """Dense layers on patches, with dropout. It has no convolution and no batch norm."""

    width: int = 12
    mean: tuple[float, ...] = (0.25,)
    interpolation = "bicubic"

    def build(self, pixels, context):
        x = tf.nn.space_to_depth(pixels, 4)
        for stage in range(4):
            kernel = context.variable(f"mixer/{stage}", [x.shape[3], self.width], glorot_uniform)
            x = tf.tanh(dense(x, tf.cast(kernel, x.dtype)))
        if context.training:
            x = tf.nn.experimental.stateless_dropout(x, 0.1, context.random_key("mixer"), "philox")
        return Features.of([tf.cast(x, tf.float32)])

    def stage_of(self, variable):
        return int(variable[-1])

    def defaults(self):
        return {"image_size": 12, "resize": "squash"}

    @classmethod
    def recognise(cls, tensors, hub_config):
        if hub_config.get("model_type") != "mixer":
            return None
        weights = {name.replace("blocks.", "mixer/"): value for name, value in tensors.items()}
        return cls(width=hub_config["hidden_size"], std=(0.3,)), weights


class Unchanged(Backbone):
    """Takes its input as the feature map."""

    def build(self, pixels, context):
        return Features.of([pixels])


class Brier(Loss):
    def __call__(self, logits, labels):
        return known_only(labels, tf.square(tf.sigmoid(logits) - labels))
