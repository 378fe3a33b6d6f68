"""A tagger as a plain TensorFlow graph from pixels to scores and features, for the converters.

Its weights stand beside it, since a converter would copy them many times.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from polytag.models.context import Context
from polytag.models.ops import per_channel
from polytag.support.arrays import Arrays
from polytag.tagger.model.export_format import INTEGER_OUTPUTS, OUTPUTS, PIXELS
from polytag.tagger.model.trained_model import TrainedModel
from polytag.training.step.variable_store import ConstantStore


@dataclass
class PortableGraph:
    definition: tf.compat.v1.GraphDef
    weights: Arrays  # By the name of the placeholder that stands for each.

    def inputs(self) -> dict[str, np.ndarray]:
        return {f"{name}:0": value for name, value in self.weights.items()}

    def run(self, names: Sequence[str], batches: list[np.ndarray]) -> Iterator[list[np.ndarray]]:
        """Yields the values of these tensors for each of the batches."""
        with tf.Graph().as_default() as graph:
            tf.import_graph_def(self.definition, name="")
        with _on_the_cpu(graph) as session:
            for pixels in batches:
                yield session.run(list(names), self.inputs() | {f"{PIXELS}:0": pixels})


def _on_the_cpu(graph: tf.Graph) -> Any:
    config = tf.compat.v1.ConfigProto(device_count={"GPU": 0})
    # TensorFlow 2.15's optimizer takes some weights for constants, and crashes if they are fed.
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    return tf.compat.v1.Session(graph=graph, config=config)


def _downstream(graph: tf.Graph, sources: set[str]) -> set[str]:
    reached = set(sources)
    for op in graph.get_operations():  # Each comes after its inputs.
        if any(tensor.op.name in reached for tensor in op.inputs):
            reached.add(op.name)
    return reached


def _folded(graph: tf.Graph, weights: Arrays, outputs: Sequence[str]) -> PortableGraph:
    """What follows from weights alone, such as a kernel with its batch norm, becomes a weight."""
    varying = _downstream(graph, {PIXELS})
    fixed = _downstream(graph, set(weights)) - varying
    uses = [
        (op.name, place, tensor)
        for op in graph.get_operations()
        for place, tensor in enumerate(op.inputs)
        if op.name in varying and tensor.op.name in fixed
    ]
    with _on_the_cpu(graph) as session:
        feeds = {f"{name}:0": value for name, value in weights.items()}
        values = session.run([tensor for _, _, tensor in uses], feeds)
    with graph.as_default():
        names = [tf.compat.v1.placeholder(t.dtype, t.shape, "weight").op.name for _, _, t in uses]
    definition = graph.as_graph_def()
    nodes = {node.name: node for node in definition.node}
    for (user, place, _), name in zip(uses, names, strict=True):
        nodes[user].input[place] = name
    needed = tf.compat.v1.graph_util.extract_sub_graph(definition, list(outputs))
    kept = {node.name for node in needed.node}
    return PortableGraph(needed, {n: v for n, v in zip(names, values, strict=True) if n in kept})


def portable_graph(model: TrainedModel, for_integers: bool = False) -> PortableGraph:
    """`for_integers` takes the pixels as floats, and ends at the head's own logits."""
    store, settings, weights = ConstantStore(0, model.weights), model.preprocessing, {}

    def weight(name: str, shape: Sequence[int], *_: Any, **__: Any) -> tf.Tensor:
        tensor = tf.compat.v1.placeholder(tf.float32, shape, "saved")
        weights[tensor.op.name] = store.saved(name, shape)
        return tensor

    with tf.Graph().as_default() as graph:
        shape = [None, settings.size, settings.size, settings.channels]
        pixels = tf.compat.v1.placeholder(tf.float32 if for_integers else tf.uint8, shape, PIXELS)
        context = Context(weight, portable=True, in_integers=for_integers)
        outputs = INTEGER_OUTPUTS if for_integers else OUTPUTS
        with tf.name_scope("network"):
            if for_integers:
                normalised = per_channel(pixels, *model.backbone.pixel_transform())
                features = model.backbone(normalised, context)
                found = {"logits": model.head(features, context), "features": features.pooled}
            else:
                found = model.model_fn.predictions({"image": pixels}, context)
        for name in outputs:
            tf.identity(found[name], name)
    return _folded(graph, weights, outputs)
