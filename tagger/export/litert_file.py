"""Writes model.tflite."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from polytag.data_processing.images.preprocessing import Preprocessing
from polytag.tagger.export.graph import PortableGraph
from polytag.tagger.model.export_format import INTEGER_OUTPUTS, OUTPUTS, PIXELS


def _converter(graph: PortableGraph, pixels: tf.TensorSpec, outputs: Sequence[str]) -> Any:
    module = tf.Module()
    with tf.device("/device:CPU:0"):
        module.weights = [tf.Variable(value, trainable=False) for value in graph.weights.values()]

    def tag(pixels: tf.Tensor) -> dict[str, tf.Tensor]:
        values = map(tf.convert_to_tensor, module.weights)
        inputs = dict(zip(graph.inputs(), values, strict=True)) | {f"{PIXELS}:0": pixels}
        found = tf.import_graph_def(graph.definition, inputs, [f"{name}:0" for name in outputs])
        return dict(zip(outputs, found, strict=True))

    module.tag = tf.function(tag, input_signature=[pixels], autograph=False)
    traced = module.tag.get_concrete_function()
    return tf.lite.TFLiteConverter.from_concrete_functions([traced], module)


def write_litert(graph: PortableGraph, settings: Preprocessing, path: Path, int8: bool) -> None:
    """In `int8`, LiteRT rounds each product's input to the range that it has for that image."""
    shape = [None, settings.size, settings.size, settings.channels]
    converter = _converter(graph, tf.TensorSpec(shape, tf.uint8, PIXELS), OUTPUTS)
    converter.optimizations = [tf.lite.Optimize.DEFAULT] if int8 else []
    path.write_bytes(converter.convert())


def write_integer_litert(graph: PortableGraph, samples: np.ndarray, path: Path) -> None:
    """Every tensor is an integer, in the range that it has on the `samples`.

    It takes one image at a time, since accelerators need fixed shapes.
    """
    images = samples.astype(np.float32)
    images[0, 0, :2] = [[0], [255]]  # The input's steps are then those of its bytes.
    pixels = tf.TensorSpec(images[:1].shape, tf.float32, PIXELS)
    converter = _converter(graph, pixels, INTEGER_OUTPUTS)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([image[None]] for image in images)
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
    converter.inference_input_type, converter.inference_output_type = tf.uint8, tf.int8
    path.write_bytes(converter.convert())
