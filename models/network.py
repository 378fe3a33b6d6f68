"""A whole network's description, and its backbone."""

from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from polytag.models.backbones.resnet import FAMILIES
from polytag.models.ops import GraphLayers, ShapeLayers

HEAD, KERNEL, BIAS = "logits/", "logits/dense/kernel", "logits/dense/bias"


@dataclass(frozen=True)
class Network:
    """All that is needed to rebuild a network around its weights."""

    architecture: str
    depth: int
    class_num: int
    channels: int = 3
    epsilon: float = 1e-5
    head: str = "linear"
    csra_lambda: float = 0.1
    csra_temperature: float = 1.0
    cosine_scale: float = 20.0
    # Of pixels in 0..1. These values give ML-Images' range of -1 to 1.
    mean: tuple[float, ...] = (0.5,)
    std: tuple[float, ...] = (0.5,)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every variable's name and shape."""
        layers = ShapeLayers()
        width = FAMILIES[self.architecture](layers, self.channels, self.depth)[-1]
        return layers.shapes | {KERNEL: (width, self.class_num), BIAS: (self.class_num,)}

    def pixel_transform(self) -> tuple[np.ndarray, np.ndarray]:
        """The scale and offset, per channel, that normalise values in 0..255."""
        mean, std = (
            np.resize(np.array(part, np.float32), self.channels) for part in (self.mean, self.std)
        )
        return 1 / (255 * std), -mean / std


def feature_maps(
    network: Network, layers: GraphLayers, images: tf.Tensor, dtype: str
) -> list[tf.Tensor]:
    """NHWC images to float32 NHWC maps. uint8 pixels are normalised; floats already are."""
    if images.dtype == tf.uint8:
        scale, offset = network.pixel_transform()
        images = tf.cast(images, tf.float32) * scale + offset
    x = tf.cast(images, dtype)
    channels_first = layers.data_format == "NCHW"
    x = tf.transpose(x, [0, 3, 1, 2]) if channels_first else x
    return [
        tf.cast(tf.transpose(each, [0, 2, 3, 1]) if channels_first else each, tf.float32)
        for each in FAMILIES[network.architecture](layers, x, network.depth)
    ]
