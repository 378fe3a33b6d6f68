"""Evens out the channels between convolutions, which share one range in eight bits.

A channel that one layer divides by a factor, and the next multiplies with it, leaves the network's
outputs as they are (cross-layer equalization, Nagel et al. 2019). MobileNets need that most, since
a depthwise layer never mixes its channels, and some grow ten times as large as the rest.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from polytag.data_processing.images.links import connected
from polytag.tagger.export.graph import PortableGraph
from polytag.tagger.model.export_format import INTEGER_OUTPUTS, OUTPUTS

Node: TypeAlias = tf.compat.v1.NodeDef
_DEPTHWISE = "DepthwiseConv2dNative"
_CONVOLUTIONS = ("Conv2D", _DEPTHWISE)
# These pass on the factors of their first input. In polytag's graphs, a mean of maps is over their
# positions, and a gate is the second input of its product.
_PASSING = ("BiasAdd", "Relu", "Pad", "MaxPool", "Mean", "Mul", "Identity")
_LARGEST_FACTOR = 8.0  # So that a channel which the samples leave silent is not blown up.


class Stream(NamedTuple):
    """Maps whose channels share their factors, such as all that a chain of shortcuts adds up."""

    nodes: list[Node]  # Those that give the maps.
    readers: list[Node]  # The convolutions that take them.

    def rounded(self) -> list[str]:
        """Returns the names of the maps whose ranges decide the factors."""
        gates = [node for node in self.nodes if node.op == "Mul"]
        return sorted({node.input[0] for node in (*self.readers, *gates)})


def _passed_inputs(node: Node, graph: PortableGraph, kinds: dict[str, str]) -> list[str]:
    if node.op == "AddV2":
        is_shortcut = all(kinds.get(name) in (*_PASSING, "AddV2") for name in node.input)
        return list(node.input) if is_shortcut else []
    has_fixed_bias = node.op == "BiasAdd" and node.input[1] not in graph.weights
    return [node.input[0]] if node.op in _PASSING and not has_fixed_bias else []


def streams(graph: PortableGraph) -> Iterator[Stream]:
    """Yields those that only convolutions write and read."""
    nodes = list(graph.definition.node)
    places, kinds = {n.name: at for at, n in enumerate(nodes)}, {n.name: n.op for n in nodes}
    passed = {node.name: _passed_inputs(node, graph, kinds) for node in nodes}
    links = [(places[n], places[name.partition(":")[0]]) for n in passed for name in passed[n]]
    family = connected(len(nodes), *np.array(links, int).reshape(-1, 2).T)
    found = defaultdict[int, Stream](lambda: Stream([], []))
    barred = {family[places[name]] for name in (*OUTPUTS, *INTEGER_OUTPUTS) if name in places}
    for node, own in zip(nodes, family, strict=True):
        is_convolution = node.op in _CONVOLUTIONS and node.input[1] in graph.weights
        found[own].nodes.append(node)
        barred |= set() if is_convolution or passed[node.name] else {own}
        for name in node.input[len(passed[node.name]) :]:
            source = family[places[name.lstrip("^").partition(":")[0]]]
            if is_convolution and name == node.input[0]:
                found[source].readers.append(node)
            else:
                barred.add(source)
    yield from (stream for own, stream in found.items() if own not in barred)


def equalize(graph: PortableGraph, stream: Stream, peaks: np.ndarray) -> None:
    """Changes the graph's weights. Half of the channels' imbalance moves into the next kernels.

    Depthwise ones take all of it, since they have a scale for each channel.
    """
    share = 1.0 if all(node.op == _DEPTHWISE for node in stream.readers) else 0.5
    factors = (peaks / (np.median(peaks) + 1e-12)) ** share
    factors = factors.clip(1 / _LARGEST_FACTOR, _LARGEST_FACTOR)
    for node in stream.nodes:
        if node.op in (*_CONVOLUTIONS, "BiasAdd"):
            along = factors[:, None] if node.op == _DEPTHWISE else factors
            graph.weights[node.input[1]] = graph.weights[node.input[1]] / along
    for node in stream.readers:
        graph.weights[node.input[1]] = graph.weights[node.input[1]] * factors[:, None]
