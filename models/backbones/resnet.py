"""The two ResNet families, from normalised pixels to the maps of the stem and the four stages."""

from collections.abc import Iterator
from typing import Any

from polytag.models.ops import Layers

FIRST_WIDTH = 64
BLOCKS = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
    200: (3, 24, 36, 3),
}


def _blocks(layers: Layers, depth: int) -> Iterator[tuple[int, int]]:
    for stage, count in enumerate(BLOCKS[depth]):
        layers.enter_stage(stage)
        for block in range(count):
            yield stage, block


def _convolutions(depth: int, stage: int, stride: int) -> list[tuple[int, int, int]]:
    """(filters, kernel size, stride) along a block's main branch."""
    width = FIRST_WIDTH << stage
    if depth < 50:
        return [(width, 3, stride), (width, 3, 1)]
    return [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]


def mlimages_resnet(layers: Layers, x: Any, depth: int) -> list[Any]:
    """Pre-activation, no pooling in the stem, and stride 2 in every stage.

    The names are those in ML-Images' checkpoints.
    """
    layers.enter_stage(0)
    x = layers.conv(x, "init/init_conv/conv2d", FIRST_WIDTH, 7, 2)
    maps = []
    for stage, block in _blocks(layers, depth):
        conv = f"stages_{stage}_block_{block}/conv{{}}_b{{}}/conv2d".format
        norm = f"stages_{stage}_block_{block}/conv{{}}_b{{}}_bn/batch_normalization".format
        *inner, last = _convolutions(depth, stage, 1 if block else 2)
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


def standard_resnet(layers: Layers, x: Any, depth: int) -> list[Any]:
    """ResNet v1.5, with the module names of timm and torchvision."""
    layers.enter_stage(0)
    x = layers.max_pool(layers.relu(layers.conv_norm(x, "conv1", "bn1", FIRST_WIDTH, 7, 2)))
    maps = []
    for stage, block in _blocks(layers, depth):
        if block == 0:
            maps.append(x)
        name = f"layer{stage + 1}.{block}"
        stride = 2 if stage and not block else 1
        shapes = _convolutions(depth, stage, stride)
        shortcut = x
        if block == 0 and (stage or depth >= 50):
            projection = (f"{name}.downsample.0", f"{name}.downsample.1")
            shortcut = layers.conv_norm(x, *projection, shapes[-1][0], 1, stride)
        for number, shape in enumerate(shapes, 1):
            x = layers.conv_norm(x, f"{name}.conv{number}", f"{name}.bn{number}", *shape)
            x = layers.relu(layers.add(x, shortcut) if number == len(shapes) else x)
    return [*maps, x]


FAMILIES = {"mlimages": mlimages_resnet, "standard": standard_resnet}
