"""ResNet v1.5, with the module names of timm and torchvision. It also reads transformers'."""

import re
from typing import Any

from polytag.models.backbones.base import IMAGENET_MEAN, IMAGENET_STD, Backbone
from polytag.models.backbones.convolutional import from_torch
from polytag.models.backbones.hub_transformers import refuse_unusual
from polytag.models.backbones.resnet import ResNet
from polytag.support.arrays import Arrays

_IMAGENET = {"mean": IMAGENET_MEAN, "std": IMAGENET_STD}
_USUAL = {
    "hidden_act": "relu",
    "downsample_in_first_stage": False,
    "downsample_in_bottleneck": False,
}


def _timm_name(name: str) -> str:
    """Of a tensor that has its name from `transformers`."""
    name = name.removeprefix("resnet.").replace("classifier.1.", "fc.")
    place = r"embedder\.embedder|encoder\.stages\.(\d)\.layers\.(\d+)\.(?:shortcut|layer\.(\d))"
    if not (match := re.fullmatch(rf"(?:{place})\.(convolution|normalization)\.(\w+)", name)):
        return name
    stage, block, number, kind, part = match.groups()
    is_norm = kind == "normalization"
    module = f"{'bn' if is_norm else 'conv'}{int(number or 0) + 1}"
    if stage is None:
        return f"{module}.{part}"
    module = module if number else f"downsample.{int(is_norm)}"
    return f"layer{int(stage) + 1}.{block}.{module}.{part}"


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
        if hub_config.get("model_type") == "resnet":
            refuse_unusual(hub_config, _USUAL)
            tensors = {_timm_name(name): value for name, value in tensors.items()}
        weights = from_torch(tensors, "fc") if "conv1.weight" in tensors else tensors
        stated = _IMAGENET | hub_config.get("pretrained_cfg", {})
        return cls.fitting(weights, "conv1/kernel", hub_config | {"pretrained_cfg": stated})
