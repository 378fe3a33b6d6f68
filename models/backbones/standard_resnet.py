"""ResNet v1.5, with the module names of timm and torchvision."""

import re
from typing import Any

import numpy as np

from polytag.models.backbones.base import Backbone
from polytag.models.backbones.resnet import ResNet
from polytag.models.heads.base import BIAS, KERNEL
from polytag.models.ops import BATCH_NORM_VARIABLES
from polytag.support.arrays import Arrays

_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_TORCH_NORM = dict(
    zip(("weight", "bias", "running_mean", "running_var"), BATCH_NORM_VARIABLES, strict=True)
)


def _from_torch(tensors: Arrays) -> Arrays:
    converted = {}
    for name, value in tensors.items():
        module, _, part = name.rpartition(".")
        if module == "fc":
            converted[KERNEL if part == "weight" else BIAS] = value.T
        elif value.ndim == 4:
            converted[f"{module}/kernel"] = value.transpose(2, 3, 1, 0)
        elif part != "num_batches_tracked":
            converted[f"{module}/{_TORCH_NORM.get(part, part)}"] = value
    return {name: np.ascontiguousarray(value, np.float32) for name, value in converted.items()}


class StandardResNet(ResNet):
    block_name = r"layer(\d)\.(\d+)"

    def stages(self, layers: Any, x: Any) -> list[Any]:
        x = layers.max_pool(layers.relu(layers.conv_norm(x, "conv1", "bn1", self.stem_width, 7, 2)))
        maps = []
        for stage, block in self.blocks():
            if block == 0:
                maps.append(x)
            name = f"layer{stage + 1}.{block}"
            stride = 2 if stage and not block else 1
            shapes = self.convolutions(stage, stride)
            shortcut = x
            if block == 0 and (stage or self.resnet_size >= 50):
                projection = (f"{name}.downsample.0", f"{name}.downsample.1")
                shortcut = layers.conv_norm(x, *projection, shapes[-1][0], 1, stride)
            for number, shape in enumerate(shapes, 1):
                x = layers.conv_norm(x, f"{name}.conv{number}", f"{name}.bn{number}", *shape)
                x = layers.relu(layers.add(x, shortcut) if number == len(shapes) else x)
        return [*maps, x]

    def stage_of(self, variable: str) -> int:
        match = re.match(self.block_name, variable)
        return int(match[1]) - 1 if match else 0

    @classmethod
    def recognise(cls, tensors: Arrays, hub_config: Any) -> tuple[Backbone, Arrays] | None:
        weights = _from_torch(tensors) if "conv1.weight" in tensors else tensors
        stated = _IMAGENET | hub_config.get("pretrained_cfg", {})
        return cls.fitting(weights, "conv1/kernel", hub_config | {"pretrained_cfg": stated})
