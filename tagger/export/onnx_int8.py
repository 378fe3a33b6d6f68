"""Puts an ONNX graph's products into eight bits, with standard ops only.

Every kernel is stored in eight bits. In the backbone a product's input is rounded too, so that the
runtime multiplies integers, unless the sample images show that this would drown its output. A head
stays in floats, since rare tags differ by less than one quantized value.
"""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper

from polytag.models.eight_bits import (
    SMALLEST_KERNEL,
    TOP_IN_ONNX,
    TOP_VALUE,
    quantized,
)
from polytag.support.arrays import Arrays

# Given tensors' names, it yields their values for each sample image.
Probe = Callable[[list[str]], Iterable[list[np.ndarray]]]

_MOST_NOISE = 0.08  # From rounding a product's input, as a share of its output's deviation.
_MOST_UNPACKED = 10_000_000  # Weights of a network that is worth holding in floats while it runs.


@dataclass
class _Spread:
    low: float = 0.0
    high: float = 0.0
    variance: float = 0.0

    @property
    def scale(self) -> float:
        return max((self.high - self.low) / 255, 1e-20)


def _spreads(names: list[str], probe: Probe) -> dict[str, _Spread]:
    spreads = {name: _Spread() for name in names}
    for count, values in enumerate(probe(names), 1):
        for spread, value in zip(spreads.values(), values, strict=True):
            spread.low, spread.high = min(spread.low, value.min()), max(spread.high, value.max())
            spread.variance += (value.var() - spread.variance) / count
    return spreads


def _upstream(graph: onnx.GraphProto, *outputs: str) -> set[str]:
    needed = set(outputs)
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed.update(node.input)
    return needed


class _Rewriter:
    """Builds the new list of nodes. `spreads` has the tensors that pass through eight bits."""

    def __init__(self, weights: Arrays, spreads: dict[str, _Spread]) -> None:
        self._weights, self._spreads = weights, spreads
        self._is_small = sum(value.size for value in weights.values()) <= _MOST_UNPACKED
        self.nodes: list[onnx.NodeProto] = []

    def _add(self, op: str, inputs: list[str], output: str, **options: Any) -> str:
        self.nodes.append(helper.make_node(op, inputs, [output], **options))
        return output

    def _constants(self, name: str, **values: np.ndarray) -> list[str]:
        self._weights |= {f"{name}/{part}": value for part, value in values.items()}
        return [f"{name}/{part}" for part in values]

    def product(self, node: onnx.NodeProto, top: int) -> onnx.NodeProto:
        """Returns the node that gives its result."""
        source, name = node.input[:2]
        kernel = self._weights[name]
        axis = 0 if node.op_type == "Conv" else kernel.ndim - 1
        values, scales = quantized(kernel, axis, top)
        own = f"{node.output[0]}/kernel"
        if node.op_type == "MatMul" and source in self._spreads:
            scales *= self._spreads[source].scale
            stored = self._constants(own, values=values, zero=np.zeros((), np.int8), scale=scales)
            inputs = [f"{source}/values", stored[0], f"{source}/zero", stored[1]]
            sums = self._add("MatMulInteger", inputs, f"{own}/sums")
            floats = self._add("Cast", [sums], f"{own}/floats", to=onnx.TensorProto.FLOAT)
            return helper.make_node("Mul", [floats, stored[2]], node.output)
        if self._is_small and source not in self._spreads:
            # A runtime does this once, as it loads, but DequantizeLinear anew for each batch.
            along = scales.reshape(-1, *[1] * (kernel.ndim - 1 - axis))
            stored = self._constants(own, values=values, scale=along)
            floats = self._add("Cast", stored[:1], f"{own}/floats", to=onnx.TensorProto.FLOAT)
            node.input[1] = self._add("Mul", [floats, stored[1]], own)
            return node
        zeros = np.zeros_like(scales, np.int8)
        stored = self._constants(own, values=values, scale=scales, zero=zeros)
        node.input[1] = self._add("DequantizeLinear", stored, own, axis=axis)
        return node

    def append(self, node: onnx.NodeProto) -> None:
        self.nodes.append(node)
        if spread := self._spreads.get(name := node.output[0]):
            zero = np.array(round(-spread.low / spread.scale), np.uint8)
            grid = self._constants(name, scale=np.array(spread.scale, np.float32), zero=zero)
            node.output[0] = f"{name}/exact"
            values = self._add("QuantizeLinear", [node.output[0], *grid], f"{name}/values")
            self._add("DequantizeLinear", [values, *grid], name)


def _without_gemm(graph: onnx.GraphProto, weights: Arrays) -> list[onnx.NodeProto]:
    """ONNX Runtime has an integer product with a float result for MatMul, and none for Gemm."""
    nodes = []
    for node in graph.node:
        options = {a.name: helper.get_attribute_value(a) for a in node.attribute}
        plain = options.get("alpha", 1) == options.get("beta", 1) == 1 and not options.get("transA")
        if not (node.op_type == "Gemm" and plain and node.input[1] in weights):
            nodes.append(node)
            continue
        if options.get("transB"):
            weights[node.input[1]] = weights[node.input[1]].T
        bias, result = node.input[2:], node.output[0]
        product = f"{result}/product" if bias else result
        nodes.append(helper.make_node("MatMul", node.input[:2], [product]))
        nodes += [helper.make_node("Add", [product, *bias], [result])] if bias else []
    return nodes


def _after_relu(name: str, nodes: list[onnx.NodeProto]) -> str:
    users = [node for node in nodes if name in node.input]
    return users[0].output[0] if [user.op_type for user in users] == ["Relu"] else name


def _to_round(
    products: list[onnx.NodeProto], graph: onnx.GraphProto, weights: Arrays, probe: Probe
) -> dict[str, _Spread]:
    """The tensors that pass through eight bits. An integer convolution needs its output so too."""
    nodes = list(graph.node)
    ends = [(node, node.input[0], _after_relu(node.output[0], nodes)) for node in products]
    spreads = _spreads(sorted({name for _, *names in ends for name in names}), probe)
    chosen = set()
    for node, source, result in ends:
        kernel, is_convolution = weights[node.input[1]], node.op_type == "Conv"
        gain = np.square(kernel).sum() / kernel.shape[0 if is_convolution else 1]
        noise = gain * spreads[source].scale ** 2 / 12
        noise += spreads[result].scale ** 2 / 12 if is_convolution else 0
        if noise <= _MOST_NOISE**2 * spreads[result].variance:
            chosen |= {source, result} if is_convolution else {source}
    return {name: spreads[name] for name in chosen}


def _replace_nodes(graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> None:
    copies = [copy.deepcopy(node) for node in nodes]
    del graph.node[:]
    graph.node.extend(copies)


def quantize(graph: onnx.GraphProto, weights: Arrays, probe: Probe | None) -> None:
    """Changes `graph` and its `weights`. `probe` runs them as they are when it is called.

    Without one, only the kernels are rounded, and the products stay in floats.
    """
    _replace_nodes(graph, _without_gemm(graph, weights))
    products = {
        node.output[0]: node
        for node in graph.node
        if node.op_type in ("Conv", "MatMul")
        and np.size(weights.get(node.input[1], ())) >= SMALLEST_KERNEL
    }
    backbone = _upstream(graph, "features")
    in_backbone = [node for name, node in products.items() if name in backbone]
    spreads = _to_round(in_backbone, graph, weights, probe) if probe and in_backbone else {}
    rewriter = _Rewriter(weights, spreads)
    for node in graph.node:
        top = TOP_IN_ONNX if probe and node.output[0] in backbone else TOP_VALUE
        rewriter.append(rewriter.product(node, top) if node.output[0] in products else node)
    _replace_nodes(graph, rewriter.nodes)
    needed = _upstream(graph, *(output.name for output in graph.output))
    _replace_nodes(graph, [node for node in graph.node if needed.intersection(node.output)])
    for name in weights.keys() - needed:
        del weights[name]
