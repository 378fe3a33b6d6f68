"""What the convolutional backbones share: how they run their layers, and read timm's weights."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from polytag.models.context import Context
from polytag.models.cpu_convolutions import has_no_gpu
from polytag.models.heads.base import BIAS, KERNEL
from polytag.models.ops import BATCH_NORM_VARIABLES, ConvLayers
from polytag.support.arrays import Arrays

Stages = Callable[[ConvLayers, tf.Tensor], list[tf.Tensor]]
_TORCH_NORM = dict(
    zip(("weight", "bias", "running_mean", "running_var"), BATCH_NORM_VARIABLES, strict=True)
)
# Arguments of timm's constructor that leave inference as it is, or that the shapes reveal.
_HARMLESS = (
    "num_classes",
    "in_chans",
    "drop_rate",
    "drop_path_rate",
    "drop_block_rate",
    "zero_init_last",
)


def unusual_arguments(hub_config: Any, **usual: Any) -> list[str]:
    """Returns what timm's config.json asks for beyond the plain network, each as NAME=VALUE."""
    arguments = {"global_pool": hub_config.get("global_pool") or "avg"}
    arguments |= hub_config.get("model_args") or {}
    usual |= {"global_pool": "avg", "output_stride": 32}
    return [f"{k}={v}" for k, v in arguments.items() if k not in _HARMLESS and usual.get(k) != v]


def from_torch(tensors: Arrays, classifier: str) -> Arrays:
    """Gives PyTorch's tensors the names and layouts of `ConvLayers`, and of the linear head."""
    converted = {}
    for name, value in tensors.items():
        module, _, part = name.rpartition(".")
        if module == classifier:
            converted[KERNEL if part == "weight" else BIAS] = value.T
        elif value.ndim == 4:
            converted[f"{module}/kernel"] = value.transpose(2, 3, 1, 0)
        elif np.ndim(tensors.get(f"{module}.weight", ())) == 4:
            converted[f"{module}/{part}"] = value
        elif part != "num_batches_tracked":
            converted[f"{module}/{_TORCH_NORM.get(part, part)}"] = value
    return {name: np.ascontiguousarray(value, np.float32) for name, value in converted.items()}


def _in_layout(
    stages: Stages, pixels: tf.Tensor, context: Context, epsilon: float
) -> list[tf.Tensor]:
    channels_first = context.data_format == "NCHW"
    x = tf.transpose(pixels, [0, 3, 1, 2]) if channels_first else pixels
    maps = stages(ConvLayers(context, epsilon), x)
    maps = [tf.transpose(each, [0, 2, 3, 1]) for each in maps] if channels_first else maps
    return [tf.cast(each, tf.float32) for each in maps]


def feature_maps(
    stages: Stages, pixels: tf.Tensor, context: Context, epsilon: float
) -> list[tf.Tensor]:
    """Runs `stages` in the context's layout. Returns their maps in float32, with channels last."""
    may_be_alone = pixels.shape[0] in (None, 1) and not (context.training or context.portable)
    if not (may_be_alone and has_no_gpu()):
        return _in_layout(stages, pixels, context, epsilon)
    # On AVX2, oneDNN convolves a lone image hundreds of times more slowly than a pair.
    count = tf.shape(pixels)[0]
    paired = tf.concat([pixels, pixels[: tf.maximum(2 - count, 0)]], 0)
    return [each[:count] for each in _in_layout(stages, paired, context, epsilon)]
