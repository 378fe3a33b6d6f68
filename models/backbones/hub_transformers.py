"""From the names and configurations of Hugging Face's `transformers` to a transformer of ours."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from polytag.models.heads.base import BIAS, KERNEL
from polytag.support.arrays import Arrays
from polytag.support.errors import UserError

_ACTIVATIONS = {"gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}
# Applied in turn to a module's path.
_MODULES = {
    r"encoder\.layers?\.": "blocks/",
    r"embeddings\.patch_embedding(s\.projection)?$": "embedding/patches",
    r"(attention\.attention\.query|self_attn\.q_proj)$": "attention/query",
    r"(attention\.attention\.key|self_attn\.k_proj)$": "attention/key",
    r"(attention\.attention\.value|self_attn\.v_proj)$": "attention/value",
    r"(attention\.output\.dense|(self_attn|attention)\.out_proj)$": "attention/output",
    r"(intermediate\.dense|mlp\.fc1|mlp\.weights_in)$": "mlp/in",
    r"(output\.dense|mlp\.fc2|mlp\.weights_out)$": "mlp/out",
    r"(layernorm_before|layer_norm1)$": "norm1",
    r"(layernorm_after|layer_norm2)$": "norm2",
    r"(post_layernorm|final_layer_norm|layernorm)$": "norm",
    r"layer_scale": "scale",
    r"\.": "/",
}
_USUAL = {"qkv_bias": True, "vision_use_head": True}


def refuse_unusual(config: Mapping[str, Any], usual: Mapping[str, Any]) -> None:
    if odd := [
        f"{key}={config[key]}" for key in usual if config.get(key, usual[key]) != usual[key]
    ]:
        raise UserError(
            f"its config.json asks for {' and '.join(odd)}, which polytag does not implement"
        )


def stated_scaling(hub_config: Mapping[str, Any]) -> dict[str, Any]:
    stated = hub_config.get("pretrained_cfg", {})
    return {key: tuple(stated[key]) for key in ("mean", "std") if key in stated}


def encoder_fields(config: Mapping[str, Any], activation: str, epsilon: float) -> dict[str, Any]:
    """A config.json leaves out what equals its family's defaults, which are a base model's."""
    asked = config.get("hidden_act", activation)
    refuse_unusual(config, _USUAL | ({} if asked in _ACTIVATIONS else {"hidden_act": activation}))
    return {
        "hidden_size": config.get("hidden_size", 768),
        "blocks": config.get("num_hidden_layers", 12),
        "attention_heads": config.get("num_attention_heads", 12),
        "mlp_size": config.get("intermediate_size", 3072),
        "activation": _ACTIVATIONS[asked],
        "norm_epsilon": config.get("layer_norm_eps", epsilon),
    }


def vision_fields(config: Mapping[str, Any], patch: int) -> dict[str, Any]:
    sides = {}
    for key, usual in (("patch_size", patch), ("image_size", 224)):
        sides[key] = int(np.ravel(config.get(key, usual))[0])
        if np.ptp(config.get(key, usual)):  # It is not a square.
            refuse_unusual(config, {key: usual})
    return {
        "image_channels": config.get("num_channels", 3),
        "patch_size": sides["patch_size"],
        "position_grid": sides["image_size"] // max(1, sides["patch_size"]),
    }


def _renamed(name: str, value: np.ndarray) -> Arrays:
    module, _, part = name.rpartition(".")
    for pattern, replacement in _MODULES.items():
        module = re.sub(pattern, replacement, module)
    if part == "lambda1":
        return {module: value}
    if part.startswith("in_proj_"):  # PyTorch's attention keeps three projections in one.
        leaf = "kernel" if value.ndim == 2 else "bias"
        thirds = zip(("query", "key", "value"), np.split(value, 3), strict=True)
        return {f"{module}/{role}/{leaf}": third.T for role, third in thirds}
    if part == "weight" and value.ndim == 4:
        return {f"{module}/kernel": value.transpose(2, 3, 1, 0).reshape(-1, len(value))}
    if re.search(r"norm\d?$", module):
        return {f"{module}/{'gamma' if part == 'weight' else 'beta'}": value}
    return {f"{module}/kernel": value.T} if part == "weight" else {f"{module}/{part}": value}


def from_hub_names(tensors: Arrays, own: Arrays) -> Arrays:
    """Renames `tensors`, and adds `own`, which already have our names."""
    found = [pair for name, value in tensors.items() for pair in _renamed(name, value).items()]
    return {name: np.ascontiguousarray(value, np.float32) for name, value in [*found, *own.items()]}


def with_class_token(tensors: Arrays, prefix: str) -> Arrays:
    """The weights of ViT and DINOv2, with or without a classifier."""
    unused = ("pooler.", "embeddings.mask_token")
    rest = {name.removeprefix(prefix): value for name, value in tensors.items()}
    rest = {name: value for name, value in rest.items() if not name.startswith(unused)}
    positions = rest.pop("embeddings.position_embeddings")[0]
    own = {
        "embedding/positions": positions[1:],
        "embedding/class_token": rest.pop("embeddings.cls_token")[0] + positions[:1],
    }
    if "classifier.weight" in rest:  # ViT's sees only the class token's half of the feature.
        kernel = rest.pop("classifier.weight").T
        own[KERNEL] = np.pad(kernel, [(0, 2 * positions.shape[1] - len(kernel)), (0, 0)])
        own[BIAS] = rest.pop("classifier.bias")
    return from_hub_names(rest, own)
