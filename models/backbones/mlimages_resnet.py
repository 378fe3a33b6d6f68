"""ML-Images' ResNet: pre-activation, no pooling in the stem, and stride 2 in every stage."""

import re
from typing import Any

from polytag.models.backbones.base import Backbone
from polytag.models.backbones.resnet import ResNet
from polytag.support.arrays import Arrays


class MlImagesResNet(ResNet):
    """The variables' names are those in ML-Images' checkpoints."""

    block_name = r"stages_(\d)_block_(\d+)"

    def stages(self, layers: Any, x: Any) -> list[Any]:
        x = layers.conv(x, "init/init_conv/conv2d", self.stem_width, 7, 2)
        maps = []
        for stage, block in self.blocks():
            conv = f"stages_{stage}_block_{block}/conv{{}}_b{{}}/conv2d".format
            norm = f"stages_{stage}_block_{block}/conv{{}}_b{{}}_bn/batch_normalization".format
            *inner, last = self.convolutions(stage, 1 if block else 2)
            shortcut = x
            if block == 0:
                maps.append(x)
                shortcut = layers.relu(layers.norm(x, norm(1, 1)))
                shortcut = layers.conv(shortcut, conv(1, 1), last[0], 1, 2)
            x = layers.relu(layers.norm(x, norm(1, 2)))
            for number, shape in enumerate(inner, 1):
                x = layers.relu(layers.conv_norm(x, conv(number, 2), norm(number + 1, 2), *shape))
            x = layers.add(layers.conv(x, conv(len(inner) + 1, 2), *last), shortcut)
        return [*maps, layers.relu(layers.norm(x, "global_pool/bn/batch_normalization"))]

    def stage_of(self, variable: str) -> int:
        match = re.match(self.block_name, variable)
        return int(match[1]) if match else 0 if variable.startswith("init/") else 3

    @classmethod
    def recognise(cls, tensors: Arrays, hub_config: Any) -> tuple[Backbone, Arrays] | None:
        return cls.fitting(tensors, "init/init_conv/conv2d/kernel", hub_config)
