"""Writes model.tflite."""

from pathlib import Path

import tensorflow as tf

from polytag.data_processing.images.preprocessing import Preprocessing
from polytag.tagger.export.graph import PortableGraph
from polytag.tagger.model.export_format import OUTPUTS, PIXELS


def write_litert(graph: PortableGraph, settings: Preprocessing, path: Path, int8: bool) -> None:
    """In `int8`, LiteRT rounds each product's input to the range that it has for that image."""
    module = tf.Module()
    with tf.device("/device:CPU:0"):
        module.weights = [tf.Variable(value, trainable=False) for value in graph.weights.values()]

    def tag(pixels: tf.Tensor) -> dict[str, tf.Tensor]:
        values = map(tf.convert_to_tensor, module.weights)
        inputs = dict(zip(graph.inputs(), values, strict=True)) | {f"{PIXELS}:0": pixels}
        found = tf.import_graph_def(graph.definition, inputs, [f"{name}:0" for name in OUTPUTS])
        return dict(zip(OUTPUTS, found, strict=True))

    shape = [None, settings.size, settings.size, settings.channels]
    signature = [tf.TensorSpec(shape, tf.uint8, PIXELS)]
    module.tag = tf.function(tag, input_signature=signature, autograph=False)
    traced = module.tag.get_concrete_function()
    converter = tf.lite.TFLiteConverter.from_concrete_functions([traced], module)
    converter.optimizations = [tf.lite.Optimize.DEFAULT] if int8 else []
    path.write_bytes(converter.convert())
