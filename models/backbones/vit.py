"""The vision transformer of Dosovitskiy et al. (2021)."""

from typing import Any

from polytag.models.backbones import hub_transformers as hub
from polytag.models.backbones.base import Backbone
from polytag.models.backbones.transformer import VisionTransformer
from polytag.support.arrays import Arrays


class ViT(VisionTransformer):
    @classmethod
    def recognise(cls, tensors: Arrays, hub_config: Any) -> tuple[Backbone, Arrays] | None:
        if hub_config.get("model_type") != "vit":
            return None
        fields = hub.encoder_fields(hub_config, "gelu", 1e-12) | hub.vision_fields(hub_config, 16)
        return cls(**fields | hub.stated_scaling(hub_config)), hub.with_class_token(tensors, "vit.")
