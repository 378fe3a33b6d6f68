"""SigLIP's image tower (Zhai et al. 2023). Its summary is comparable with the vector of a text."""

from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from polytag.models.backbones import hub_transformers as hub
from polytag.models.backbones.base import Backbone
from polytag.models.backbones.transformer import VisionTransformer
from polytag.models.transformer_ops import TransformerLayers
from polytag.support.arrays import Arrays

_NOT_OF_IMAGES = ("text_model.", "logit_", "classifier.")


@dataclass(frozen=True)
class SigLIP(VisionTransformer):
    activation: str = "gelu_tanh"
    class_token = False

    def summary(self, tokens: tf.Tensor, layers: TransformerLayers) -> tf.Tensor:
        """A learned probe attends to the patches."""
        probe, rows = (
            layers.table("head/probe", 1, self.hidden_size),
            tf.reshape(tokens, [-1, self.hidden_size]),
        )
        probes = tf.tile(probe, [tf.shape(tokens)[0], 1])
        x = layers.attention(probes, rows, "head/attention", (1, tokens.shape[1]))
        return x + layers.mlp(layers.norm(x, "head/norm"), "head/mlp")

    @classmethod
    def recognise(cls, tensors: Arrays, hub_config: Any) -> tuple[Backbone, Arrays] | None:
        if hub_config.get("model_type") not in ("siglip", "siglip_vision_model"):
            return None
        config = hub_config.get("vision_config") or hub_config
        fields = hub.encoder_fields(config, "gelu_pytorch_tanh", 1e-6) | hub.vision_fields(
            config, 16
        )
        rest = {
            name.removeprefix("vision_model."): value
            for name, value in tensors.items()
            if not name.startswith(_NOT_OF_IMAGES)
        }
        own = {
            "embedding/positions": rest.pop("embeddings.position_embedding.weight"),
            "head/probe": rest.pop("head.probe")[0],
        }
        return cls(**fields | hub.stated_scaling(hub_config)), hub.from_hub_names(rest, own)
