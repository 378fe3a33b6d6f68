"""DINOv2 (Oquab et al. 2023): a vision transformer with a learned scale on each branch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from polytag.models.backbones import hub_transformers as hub
from polytag.models.backbones.base import IMAGENET_MEAN, IMAGENET_STD, Backbone
from polytag.models.backbones.transformer import VisionTransformer
from polytag.support.arrays import Arrays

_USUAL_SIDE = 16  # In patches. The embeddings are for 518 px, but its makers evaluate at 224.


@dataclass(frozen=True)
class DINOv2(VisionTransformer):
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    patch_size: int = 14
    position_grid: int = _USUAL_SIDE
    scaled_branches = True

    def defaults(self) -> Mapping[str, Any]:
        size = min(self.position_grid, _USUAL_SIDE) * self.patch_size
        return {**super().defaults(), "image_size": size}

    @classmethod
    def recognise(cls, tensors: Arrays, hub_config: Any) -> tuple[Backbone, Arrays] | None:
        if hub_config.get("model_type") != "dinov2":
            return None
        fields = hub.encoder_fields(hub_config, "gelu", 1e-6) | hub.vision_fields(hub_config, 14)
        fields["mlp_size"] = int(fields["hidden_size"] * hub_config.get("mlp_ratio", 4))
        if hub_config.get("use_swiglu_ffn"):  # Two thirds as wide, rounded up to eights.
            fields |= {"activation": "swiglu", "mlp_size": (fields["mlp_size"] * 2 // 3 + 7) & ~7}
        weights = hub.with_class_token(tensors, "dinov2.")
        return cls(**fields | hub.stated_scaling(hub_config)), weights
