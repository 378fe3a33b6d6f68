"""`polytag export`: its checks, what int8 costs, and what an export says of itself."""

import ast
import re
import shutil
import sys

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import average_precision_score

import polytag
from polytag.tagger.export import calibration, onnx_int8, steps
from polytag.tagger.export.int8_cost import cost_in_words
from polytag.tagger.inference.onnx_runtime import OnnxRuntime
from tests.awkward import scene
from tests.helpers import CLASSES, coloured_images, command, contents, read_json


@pytest.fixture
def here(shipped, tmp_path, monkeypatch):
    for module in (calibration, onnx_int8):
        monkeypatch.setattr(module, "SMALLEST_KERNEL", 200)
    monkeypatch.chdir(shutil.copytree(shipped, tmp_path / "here"))
    return tmp_path / "here"


def exported(*switches, **flags):
    usual = {"model_dir": "model", "output": "new", "format": "onnx"}
    return command("export", *switches, **usual | flags)


def card(folder):
    return (folder / "MODEL_CARD.md").read_text("utf-8")


def test_an_export_that_differs_from_the_model_is_not_kept(here, monkeypatch, capsys):
    def spoiled(model):
        graph = portable_graph(model)
        graph.weights = {name: value * np.float32(1.01) for name, value in graph.weights.items()}
        return graph

    portable_graph, before = steps.portable_graph, contents(here)
    monkeypatch.setattr(steps, "portable_graph", spoiled)
    assert exported("--overwrite", output="onnx") == 1
    assert "does not match the model" in capsys.readouterr().err
    assert contents(here) == before


def test_another_format_replaces_all_of_an_export(here):
    assert exported("--overwrite", output="onnx", format="litert") == 0
    beside = {"polytag.json", "MODEL_CARD.md", "familiarity.npz"}
    assert set(contents(here / "onnx")) == {"model.tflite", *beside}


def test_the_cost_of_int8_is_the_one_that_its_user_finds(here, capsys):
    assert exported("--quantize", "--keep_exemplars", images="photos", labels="test.csv") == 0
    photos, labels = [f"photos/{n}.png" for n in range(50, 70)], coloured_images(70)[1][50:]
    scores = [polytag.load(place).scores(photos) for place in ("model", "new")]
    before, after = (average_precision_score(labels, each) for each in scores)
    cost, printed = read_json(here / "new/polytag.json")["int8"], capsys.readouterr().out
    assert (cost["float_mAP"], cost["int8_mAP"]) == pytest.approx((before, after), abs=1e-6)
    assert cost["score_gap"] == pytest.approx(abs(scores[0] - scores[1]).max(), abs=1e-5)
    assert f"{before:.4f} in float32, {after:.4f} in int8" in printed
    assert "in-sample" not in printed and f"{after:.4f} in int8" in card(here / "new")


def test_by_default_int8_takes_the_models_images_and_says_so(here, capsys):
    assert exported("--quantize") == 0
    printed = capsys.readouterr().out
    assert "calibrated on 50 images" in printed and "That is in-sample" in printed


def test_int8_asks_for_images_once_the_models_are_gone(here, capsys):
    shutil.rmtree("model/small_copies")
    assert exported("--quantize") == 1 and not (here / "new").exists()
    assert "--quantize needs images" in capsys.readouterr().err
    assert exported("--quantize", images="photos") == 0
    assert "cost in mAP is not known" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("after", "words"),
    [(0.48, "costs 0.0200 mAP.* real loss"), (0.501, "gains 0.0010 mAP"), (0.5, "costs 0.0000")],
)
def test_a_cost_in_words(after, words):
    cost = {"calibration_images": 1, "images": 1, "tags": 1, "same_tags": 1, "score_gap": 0}
    cost |= {"float_mAP": 0.5, "int8_mAP": after, "trained_on": False}
    assert re.search(words, " ".join(cost_in_words(cost)))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"quantize": True, "format": "savedmodel"}, "--quantize needs --format"),
        ({"quantize": True, "images": "photos", "data_dir": "data"}, "either"),
        ({"images": "photos"}, "--images is for --quantize"),
    ],
)
def test_flags_that_do_not_go_together(flags, cause, capsys):
    assert exported(**flags) == 2 and cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("extra", "package", "user"),
    [
        ("onnx", "tf2onnx", "export.onnx_file"),
        ("litert", "ai_edge_litert.interpreter", ""),
        ("serve", "uvicorn", "server.listening"),
    ],
)
def test_a_missing_extra_is_named(here, monkeypatch, capsys, extra, package, user):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, f"polytag.tagger.{user}", raising=False)
    monkeypatch.delattr(sys.modules["polytag.tagger.server"], "listening", raising=False)
    status = command("serve", model_dir="onnx") if extra == "serve" else exported(format=extra)
    assert status == 1 and f'pip install ".[{extra}]"' in capsys.readouterr().err
    assert not (here / "new").exists()


def test_the_card_of_a_fitted_model(shipped):
    text, metrics = card(shipped / "onnx"), read_json(shipped / "model/metrics.json")
    assert "It learned from 50 images" in text and "`<script>`" in text
    assert "**It holds descriptors of 50 training images**" in text
    assert "Licence: `cc-by-4.0`" in text and f"mAP {metrics['mAP']:.3f}" in text
    assert str(shipped).encode() not in b"".join(contents(shipped / "onnx").values())


@pytest.mark.parametrize("kind", ["savedmodel", "onnx", "litert"])
def test_a_cards_examples_run(trained, kind, tmp_path, monkeypatch, capsys):
    assert exported(model_dir=trained, output=tmp_path / kind, format=kind) == 0
    text = card(tmp_path / kind)
    assert "44 images" in text and "holds no descriptors" in text and "from scratch" in text
    monkeypatch.chdir(tmp_path / kind)
    Image.new("RGB", (40, 30), (200, 50, 50)).save("photo.jpg")
    expected = polytag.load(trained).tag("photo.jpg", threshold=0)
    assert (examples := re.findall(r"```python\n(.*?)```", text, re.DOTALL))
    for code in examples:
        capsys.readouterr()
        exec(code, {})
        printed = capsys.readouterr().out
        lines = (line.split() for line in printed.splitlines())
        found = (
            {n: float(s) for n, s in lines} if kind == "savedmodel" else ast.literal_eval(printed)
        )
        assert len(code.splitlines()) <= 10 and found
        assert found == pytest.approx({name: expected[name] for name in found}, abs=1e-3)


def test_the_description_is_enough_to_tag_without_polytag(shipped):
    """Its steps, followed with other code than polytag's."""
    about = read_json(shipped / "onnx/polytag.json")
    recipe, size = " ".join(about["preprocessing"]["steps"]), about["preprocessing"]["size"]
    assert "each block of r by r pixels with its mean" in recipe and "Keys' cubic" in recipe
    pixels = np.asarray(scene(size * 5 + 3, size * 4 + 1))
    blocks = pixels[: size * 4, : size * 5].reshape(size, 4, -1, 4, 3).mean((1, 3))
    step = blocks.shape[1] / size
    x = abs(np.arange(blocks.shape[1]) + 0.5 - (np.arange(size)[:, None] + 0.5) * step) / step
    near, far = 1.5 * x**3 - 2.5 * x**2 + 1, -0.5 * x**3 + 2.5 * x**2 - 4 * x + 2
    weights = np.select([x < 1, x < 2], [near, far])
    square = weights / weights.sum(1, keepdims=True) @ np.floor(blocks + 0.5)
    session = OnnxRuntime(shipped / "onnx/model.onnx")
    (scores,) = session(np.uint8(square.clip(0, 255) + 0.5)[None]).scores
    rows = zip(about["classes"], scores, about["thresholds"], strict=True)
    tags = {name: score for name, score, threshold in rows if score >= threshold}
    assert tags and about["classes"] == CLASSES
    assert tags == pytest.approx(polytag.load(shipped / "model").tag(pixels), abs=1e-3)
