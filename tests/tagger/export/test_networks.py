"""Every backbone and every head converts, in float32 and in int8."""

import dataclasses
import json

import numpy as np
import onnx
import pytest
import tensorflow as tf

import polytag
from polytag.data_processing.records.split import open_split
from polytag.data_processing.sources.pictures import in_records
from polytag.models.backbones import BACKBONES
from polytag.models.context import Context, Traced
from polytag.models.heads import HEADS, exemplars, kernel, mlp
from polytag.tagger.export import calibration, onnx_file, onnx_int8
from polytag.tagger.export.equalization import equalize, streams
from polytag.tagger.export.graph import portable_graph
from polytag.tagger.export.int8_cost import cost_in_words
from polytag.tagger.export.int8_images import Int8Images
from polytag.tagger.export.steps import write_network
from polytag.tagger.inference.litert_runtime import LiteRtRuntime
from polytag.tagger.inference.onnx_runtime import OnnxRuntime
from polytag.tagger.inference.opening import OpenedModel
from polytag.tagger.inference.tensorflow_runtime import TensorFlowRuntime
from polytag.tagger.model.description import Classes
from polytag.tagger.model.export_format import FILES
from polytag.tagger.model.loading import load_pretrained
from tests.helpers import CLASSES, TRANSFORMERS, coloured_images, ruled_weights, untrained

pytestmark = pytest.mark.usefixtures("four_stages")
NETWORKS = {
    "mlimages": {"head": "csra", "exemplars": True},
    "standard": {"head": "linear", "loss": "softmax", "image_channels": 1},
    "mobilenetv3": {"head": "mlp"},
    "mobilenetv4": {"head": "csra", "image_size": 32},
    "vit": {"head": "cosine"},
    "dinov2": {"head": "linear", "exemplars": True, "image_size": 24},
    "siglip": {"head": "kernel"},
    "siglip_dinov2": {"head": "mixed"},
}
SOURCES = {"siglip_dinov2": f"{TRANSFORMERS / 'siglip'}+{TRANSFORMERS / 'dinov2_swiglu'}"}
MOST_ERROR = {"onnx": 0.12, "litert": 0.05}  # LiteRT has twice the levels, and a range per image.
IMAGES = coloured_images(7, seed=3)[0]


def model_of(name, **changes):
    """Weights that it lacks follow a rule."""
    settings = {"image_size": 16, "class_num": 5, "loss": "bce"} | NETWORKS[name] | changes
    if name.startswith(("mlimages", "standard", "mobilenet")):
        model = untrained(name, 18, **settings)
    else:
        model = load_pretrained(SOURCES.get(name, str(TRANSFORMERS / name)))
        model.config = dataclasses.replace(model.config, **settings)
    own = {name: value for name, value in model.weights.items() if not name.startswith("logits")}
    model.weights = {kernel.SUPPORT_VECTORS: range(80), kernel.NAME_KERNEL: range(16)}
    model.weights |= {exemplars.SUPPORT_VECTORS: range(80)}
    model.weights |= {kernel.CENTRE: range(9 * 32)}
    size, channels = model.preprocessing.size, model.preprocessing.channels
    with tf.Graph().as_default():
        pixels = tf.zeros((1, size, size, channels), tf.uint8)
        model.model_fn.predictions({"image": pixels}, Context(traced := Traced()))
    model.weights = ruled_weights({name: shape for name, (shape, _) in traced.items()}) | own
    if kernel.CALIBRATION in model.weights:  # The rule's slope would flatten the scores.
        model.weights[kernel.CALIBRATION] = np.float32([1, 0])
    if mlp.SCALE in model.weights:  # And so would its small scales.
        model.weights[mlp.SCALE] *= 100
    return dataclasses.replace(model, classes=Classes(CLASSES), imported=True)


def tagger(model, runtime=None):
    runtime = runtime or TensorFlowRuntime(model, "")
    return polytag.Tagger(OpenedModel("", model.describe(), {}, "", lambda: runtime, None))


def exported(model, kind, folder, int8=None):
    cost = write_network(model, "", kind, folder, int8)[1]
    path = folder / FILES[kind][0]
    return OnnxRuntime(path) if kind == "onnx" else LiteRtRuntime(path, model.describe()), cost


def test_the_cases_cover_every_backbone_and_head():
    assert set(NETWORKS) == set(BACKBONES)
    assert {case["head"] for case in NETWORKS.values()} == set(HEADS)


@pytest.mark.parametrize(
    "name",  # The pair has the ops of its two halves, so it alone runs on both TensorFlow lines.
    [
        n if n in ("dinov2", "siglip") else pytest.param(n, marks=pytest.mark.engines)
        for n in NETWORKS
    ],
)
def test_it_gives_the_models_outputs_in_batches_of_any_size(name, tmp_path):
    model = model_of(name)
    size, channels = model.preprocessing.size, model.preprocessing.channels
    squares = np.random.RandomState(0).randint(0, 256, (37, size, size, channels), np.uint8)
    expected = TensorFlowRuntime(model, "")(squares)
    assert expected[0].std(0).max() > 1e-3
    for kind in ("onnx", "litert"):
        (tmp_path / kind).mkdir()
        network = exported(model, kind, tmp_path / kind)[0]
        for count in (1, 37, 2):
            for found, wanted in zip(network(squares[:count])[:2], expected[:2], strict=True):
                np.testing.assert_allclose(found, wanted[:count], atol=1e-4, rtol=1e-4)
    written = onnx.load(tmp_path / "onnx/model.onnx")
    onnx.checker.check_model(written, full_check=True)
    assert {node.domain for node in written.graph.node} == {""}
    assert json.loads(written.metadata_props[0].value) == CLASSES


@pytest.mark.parametrize("kind", ["onnx", "litert"])
@pytest.mark.parametrize("name", ["mlimages", "siglip_dinov2"])
@pytest.mark.engines
def test_int8_stays_close(name, kind, data, tmp_path, monkeypatch):
    for module in (calibration, onnx_int8):
        monkeypatch.setattr(module, "SMALLEST_KERNEL", 200)
    model, samples = model_of(name), list(in_records(open_split(data / "train")))
    network, cost = exported(model, kind, tmp_path, Int8Images(samples, None, False))
    found, expected = tagger(model, network).features(IMAGES), tagger(model).features(IMAGES)
    assert 1e-4 < np.linalg.norm(found - expected) / np.linalg.norm(expected) < MOST_ERROR[kind]
    assert "cost in mAP is not known" in cost_in_words(cost)[-1]
    if name == "mlimages":
        (written,) = tmp_path.glob("model.*")
        assert written.stat().st_size < sum(value.nbytes for value in model.weights.values()) / 3
    if kind == "onnx":
        onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
        graph = onnx.load(tmp_path / "model.onnx").graph
        stored = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
        kernels = {n.output[0]: stored.get(n.input[0]) for n in graph.node if n.input} | stored
        rounded = {n.output[0] for n in graph.node if n.input and n.input[0].endswith("/values")}
        integer = [
            kernels[node.input[1]]
            for node in graph.node
            if node.op_type == "MatMulInteger"
            or (node.op_type == "Conv" and node.input[0] in rounded)
        ]
        # A CPU without VNNI adds two products with inputs up to 255 in 16 bits.
        assert 2 * 255 * max(int(abs(k).max()) for k in integer if k is not None) < 2**15


@pytest.mark.parametrize(
    ("name", "for_integers"),
    [("standard", False), ("mobilenetv3", False), ("mobilenetv3", True), ("mobilenetv4", False)],
)
def test_evening_out_channels_changes_the_weights_and_no_output(name, for_integers):
    graph, random = portable_graph(model := model_of(name), for_integers), np.random.default_rng(0)
    size, channels = model.preprocessing.size, model.preprocessing.channels
    pixels = random.integers(0, 256, (2, size, size, channels), "u1")
    outputs = ["logits:0" if for_integers else "scores:0", "features:0"]
    before, weights = next(graph.run(outputs, [pixels])), dict(graph.weights)
    np.testing.assert_allclose(before[1], TensorFlowRuntime(model, "")(pixels).features, atol=1e-5)
    for stream in streams(graph):
        width = graph.weights[stream.readers[0].input[1]].shape[2]
        equalize(graph, stream, random.uniform(0.1, 10, width).astype("f"))
    assert sum(graph.weights[name] is not weights[name] for name in weights) >= 6
    for found, expected in zip(next(graph.run(outputs, [pixels])), before, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "norm", "reader"),
    [
        ("mobilenetv4", "blocks.2.0.pw_exp.bn", "blocks.2.0.dw_mid.conv"),
        ("mobilenetv3", "blocks.1.1.bn1", "blocks.1.1.conv_dw"),  # Hard swish lies between them.
    ],
)
def test_integers_bear_channels_of_very_different_sizes(
    data, tmp_path, monkeypatch, name, norm, reader
):
    model = model_of(name, head="linear")
    large = np.where(np.arange(48) % 8, 1, 40).astype("f")
    for part in ("gamma", "beta"):
        model.weights[f"{norm}/{part}"] *= large
    model.weights[f"{reader}/kernel"] /= large
    samples = Int8Images(list(in_records(open_split(data / "train"))), None, False)
    expected = tagger(model).features(IMAGES)

    def error():
        write_network(model, "", "litert", tmp_path, samples, full_integer=True)
        network = LiteRtRuntime(tmp_path / "model.tflite", model.describe())
        return np.linalg.norm(tagger(model, network).features(IMAGES) - expected)

    evened = error()
    monkeypatch.setattr(calibration, "equalize", lambda *_: None)
    assert evened < 0.6 * error() and evened < 0.04 * np.linalg.norm(expected)


@pytest.mark.parametrize("is_large", [False, True])
def test_where_integer_products_are_too_noisy_only_the_weights_are_rounded(
    data, tmp_path, monkeypatch, is_large
):
    if is_large:
        monkeypatch.setattr("polytag.tagger.export.onnx_int8._MOST_UNPACKED", 0)
    monkeypatch.setattr("polytag.tagger.export.steps._MOST_INT8_ERROR", 0)
    model, samples = model_of("standard"), list(in_records(open_split(data / "val")))
    network = exported(model, "onnx", tmp_path, Int8Images(samples, None, False))[0]
    graph = onnx.load(tmp_path / "model.onnx").graph
    ops = {node.op_type for node in graph.node}
    assert ("DequantizeLinear" in ops) == is_large and "QuantizeLinear" not in ops
    assert onnx.TensorProto.INT8 in {tensor.data_type for tensor in graph.initializer}
    found, expected = tagger(model, network).features(IMAGES), tagger(model).features(IMAGES)
    assert np.linalg.norm(found - expected) / np.linalg.norm(expected) < 0.02


@pytest.mark.engines
def test_weights_that_are_too_large_for_one_file_go_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_file, "_MOST_IN_ONE_FILE", 1000)
    network = exported(model := model_of("standard"), "onnx", tmp_path)[0]
    sizes = [(tmp_path / name).stat().st_size for name in ("model.onnx", "model.onnx.data")]
    assert sizes[0] < sizes[1] / 10
    found = tagger(model, network).scores(IMAGES)
    np.testing.assert_allclose(found, tagger(model).scores(IMAGES), atol=1e-5)
