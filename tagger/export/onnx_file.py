"""Writes model.onnx."""

import copy
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import tf2onnx
from onnx import helper, numpy_helper

from polytag.support.arrays import Arrays
from polytag.support.console import progress
from polytag.support.onnx_runtime import CPU, onnx_module
from polytag.tagger.export import onnx_int8
from polytag.tagger.export.graph import PortableGraph
from polytag.tagger.model.export_format import ONNX_WEIGHTS, OUTPUTS, PIXELS

_OPSET = 17
_MOST_IN_ONE_FILE = 2_000_000_000  # A protocol buffer ends at 2 GiB.
_PAGE = 1 << 16  # A runtime can map weights that begin at a multiple of this.


def _write(model: onnx.ModelProto, weights: Arrays, path: Path) -> None:
    """`model` has no weights of its own. Those that do not fit in the file go beside it."""
    model = copy.deepcopy(model)
    apart = sum(value.nbytes for value in weights.values()) > _MOST_IN_ONE_FILE
    path.with_name(ONNX_WEIGHTS).unlink(missing_ok=True)
    for name, value in weights.items():
        tensor = numpy_helper.from_array(value, name)
        if apart and value.size >= 1024:
            with open(path.with_name(ONNX_WEIGHTS), "ab") as stream:
                stream.write(bytes(-stream.tell() % _PAGE))
                place = stream.tell(), stream.write(tensor.raw_data)
            onnx.external_data_helper.set_external_data(tensor, ONNX_WEIGHTS, *place)
            tensor.ClearField("raw_data")
        model.graph.initializer.append(tensor)
    path.write_bytes(model.SerializeToString())


def _take_weights(model: onnx.ModelProto) -> Arrays:
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    del model.graph.initializer[:]
    return weights


def _converted(graph: PortableGraph) -> tuple[onnx.ModelProto, Arrays]:
    names = {f"{name}:0": name for name in (PIXELS, *OUTPUTS)}
    model, _ = tf2onnx.convert.from_graph_def(
        graph.definition,
        input_names=[f"{PIXELS}:0", *graph.inputs()],
        output_names=[f"{name}:0" for name in OUTPUTS],
        opset=_OPSET,
        tensors_to_rename=names,
    )
    del model.graph.input[1:]
    return model, _take_weights(model) | graph.inputs()


def _simplified(
    model: onnx.ModelProto, weights: Arrays, scratch: Path
) -> tuple[onnx.ModelProto, Arrays]:
    """The runtime's basic level turns kernels to ONNX's layout, and uses only standard ops."""
    _write(model, weights, scratch / "converted.onnx")
    options = onnx_module().SessionOptions()
    options.graph_optimization_level = onnx_module().GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(scratch / "simple.onnx")
    options.log_severity_level = 4
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry(
        "session.optimized_model_external_initializers_file_name", "simple.data"
    )
    onnx_module().InferenceSession(scratch / "converted.onnx", options, [CPU])
    simple = onnx.load(scratch / "simple.onnx", load_external_data=False)
    weights = {
        t.name: numpy_helper.to_array(copy.deepcopy(t), str(scratch))
        for t in simple.graph.initializer
    }
    del simple.graph.initializer[:], simple.graph.value_info[:], simple.opset_import[:]
    simple.opset_import.append(helper.make_opsetid("", _OPSET))
    return simple, weights


def write_onnx(
    graph: PortableGraph,
    classes: list[str],
    path: Path,
    samples: np.ndarray | None = None,
    rounds_inputs: bool = True,
) -> None:
    """The model is quantized if there are `samples`, which are preprocessed images."""
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        model, weights = _simplified(*_converted(graph), Path(scratch))

        def probe(names: list[str]) -> Iterator[list[np.ndarray]]:
            assert samples is not None
            opened = copy.deepcopy(model)
            opened.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
            _write(opened, weights, probed := Path(scratch, "probed.onnx"))
            session = onnx_module().InferenceSession(probed, providers=[CPU])
            for pixels in progress(samples, desc="measuring ranges"):
                yield session.run(names, {PIXELS: pixels[None]})

        if samples is not None:
            onnx_int8.quantize(model.graph, weights, probe if rounds_inputs else None)
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    helper.set_model_props(model, {"classes": json.dumps(classes)})
    _write(model, weights, path)
