"""Prepares a graph's kernels for eight bits, from what they are given on sample images.

- A transformer has a few channels that are far larger than the rest, which would then get almost
  no range. Half of that imbalance moves into the kernel (SmoothQuant, Xiao et al. 2023).
- The channels between convolutions are evened out, as `equalization.py` says.
- Rounding a kernel shifts its mean output. The bias takes that back (Nagel et al. 2019).

The kernels come out as floats that eight bits hold exactly, so storing them loses no more.
"""

import copy

import numpy as np
import tensorflow as tf

from polytag.models.eight_bits import SMALLEST_KERNEL, TOP_VALUE, quantized
from polytag.support.console import progress
from polytag.tagger.export.equalization import equalize, streams
from polytag.tagger.export.graph import PortableGraph

_MOST_IMBALANCE = 100.0  # So that a channel which the samples leave silent is not blown up.


def _tensor(node_input: str) -> str:
    return node_input if ":" in node_input else f"{node_input}:0"


def _statistics(
    graph: PortableGraph, names: list[str], images: np.ndarray
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Of each channel of these tensors: the mean, and the largest magnitude."""
    found = dict.fromkeys(names, (np.zeros(1, np.float32),) * 2)
    batches = np.array_split(images, max(1, len(images) // 2))  # oneDNN is slow on a lone image.
    results = graph.run([_tensor(name) for name in names], batches)
    for batch, values in zip(
        progress(batches, desc="calibrating", unit="pair"), results, strict=True
    ):
        share = len(batch) / len(images)
        for name, value in zip(names, values, strict=True):
            rows, (mean, peak) = value.reshape(-1, value.shape[-1]), found[name]
            found[name] = mean + rows.mean(0) * share, np.maximum(peak, abs(rows).max(0))
    return found


def _balance(peaks: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    """What to divide each input by, and to multiply its row of the kernel with."""
    factors = np.sqrt((peaks + 1e-12) / (abs(kernel).max(1) + 1e-12))
    return (factors / np.median(factors)).clip(_MOST_IMBALANCE**-1, _MOST_IMBALANCE)


def _scale_input(graph: PortableGraph, node: tf.compat.v1.NodeDef, factors: np.ndarray) -> None:
    with tf.Graph().as_default() as scratch:
        weight = tf.compat.v1.placeholder(tf.float32, factors.shape, f"{node.name}/balance")
        tf.multiply(weight, weight, f"{node.name}/balanced")
    graph.weights[weight.op.name] = factors
    placeholder, product = scratch.as_graph_def().node
    product.input[0], node.input[0] = node.input[0], product.name
    graph.definition.node.extend([placeholder, product])


def _bias_of(graph: PortableGraph, node: tf.compat.v1.NodeDef) -> str | None:
    users = [user for user in graph.definition.node if node.name in user.input]
    adds = len(users) == 1 and users[0].op in ("BiasAdd", "AddV2")
    return users[0].input[1] if adds and users[0].input[1] in graph.weights else None


def _equalize(graph: PortableGraph, images: np.ndarray) -> None:
    found = list(streams(graph))
    names = [stream.rounded() for stream in found]
    statistics = _statistics(graph, sum(names, []), images) if found else {}
    for stream, own in zip(found, names, strict=True):
        equalize(graph, stream, np.max([statistics[name][1] for name in own], 0))


def calibrated(graph: PortableGraph, images: np.ndarray, top_in_backbone: int) -> PortableGraph:
    graph = PortableGraph(copy.deepcopy(graph.definition), dict(graph.weights))
    _equalize(graph, images)
    products = [
        node
        for node in graph.definition.node
        if node.op in ("MatMul", "Conv2D")
        and np.size(graph.weights.get(node.input[1], ())) >= SMALLEST_KERNEL
    ]
    backbone = tf.compat.v1.graph_util.extract_sub_graph(graph.definition, ["features"])
    in_backbone = {node.name for node in backbone.node}
    statistics = _statistics(graph, sorted({node.input[0] for node in products}), images)
    for node in products:
        (mean, peaks), kernel = statistics[node.input[0]], graph.weights[node.input[1]]
        transposed = node.op == "MatMul" and node.attr["transpose_b"].b
        kernel = kernel.T if transposed else kernel  # Now inputs and outputs are its last axes.
        if node.op == "MatMul" and node.name in in_backbone:
            factors = _balance(peaks, kernel)
            kernel, mean = kernel * factors[:, None], mean / factors
            _scale_input(graph, node, 1 / factors)
        top = top_in_backbone if node.name in in_backbone else TOP_VALUE
        whole, scales = quantized(kernel, kernel.ndim - 1, top)
        rounded = whole * scales
        graph.weights[node.input[1]] = rounded.T if transposed else rounded
        if bias := _bias_of(graph, node):
            lost = (mean @ (kernel - rounded)).reshape(-1, kernel.shape[-1]).sum(0)
            graph.weights[bias] = graph.weights[bias] + lost
    return graph
