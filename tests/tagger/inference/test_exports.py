"""Whatever uses a model takes an export of any format too."""

import json

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from polytag.data_processing.images.preprocessing import Preprocessing
from polytag.data_processing.pipeline.preprocessing import evaluation_view
from polytag.tagger.inference.saved_model_runtime import SavedModelRuntime
from tests.helpers import command, read_csv, read_json
from tests.servers import open_export, serving_here

KINDS = ["savedmodel", "onnx", "litert"]


def results(place, photos, folder):
    flags = {"model_dir": place, "images": photos}
    assert command("predict", **flags, result=folder / "tags.jsonl", batch_size=5) == 0
    assert command("extract_features", "--ten_crop", **flags, result=folder / "f.npy") == 0
    labels = photos.with_name("test.csv")
    assert command("evaluate", **flags, labels=labels, result=folder / "r.json") == 0
    lines = [json.loads(line) for line in (folder / "tags.jsonl").read_text().splitlines()]
    return lines, np.load(folder / "f.npy"), read_json(folder / "r.json")


@pytest.fixture(scope="module")
def expected(shipped, tmp_path_factory):
    return results(shipped / "model", shipped / "photos", tmp_path_factory.mktemp("expected"))


@pytest.mark.parametrize("kind", KINDS)
def test_the_commands_give_the_models_results(shipped, expected, tmp_path, kind):
    lines, features, metrics = results(shipped / kind, shipped / "photos", tmp_path)
    for line, wanted in zip(lines, expected[0], strict=True):
        assert line["name"] == wanted["name"]
        assert line["tags"] == pytest.approx(wanted["tags"], abs=1e-4)
    np.testing.assert_allclose(features, expected[1], atol=1e-4)
    for key in ("mAP", "CF1@tuned", "trained_on_images"):
        assert metrics[key] == pytest.approx(expected[2][key], abs=1e-4)


def test_a_saved_model_is_served(shipped, expected):
    with serving_here(*open_export(shipped / "savedmodel")) as server:
        found = server.tag((shipped / "photos" / expected[0][0]["name"]).read_bytes()).json()
    assert found["tags"] == pytest.approx(expected[0][0]["tags"], abs=1e-4)


def test_an_export_chooses_photos_that_it_has_not_seen(shipped, tmp_path):
    flags = {"model_dir": shipped / "onnx", "images": shipped / "photos", "uncertain": 30}
    assert command("predict", **flags, result=tmp_path / "sheet.csv") == 0
    names = {row["name"] for row in read_csv(tmp_path / "sheet.csv")}
    assert names == {f"{number}.png" for number in range(50, 70)}


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        *[("image_size", 8), ("resize", "pad"), ("weights", "last"), ("scores", "softmax")],
        *[("prior_adjust", 1), ("resnet_size", 18), ("boxes", "b.csv"), ("visiable_gpu", 0)],
        *[("num_gpus", 2), ("class_num", 9), ("hierarchy", True)],
    ],
)
def test_a_flag_that_it_cannot_serve_is_refused_by_name(shipped, tmp_path, capsys, flag, value):
    flags = {"model_dir": shipped / "onnx", "images": shipped / "photos", flag: value}
    assert command("predict", **flags, result=tmp_path / "p") in (1, 2)
    assert capsys.readouterr().err.startswith(f"error: --{flag}")
    assert not list(tmp_path.iterdir())


def test_evaluation_scores_a_photo_that_conversion_would_encode_again_as_predict_does(
    shipped, tmp_path, cold_cache
):
    for number in range(50, 70):
        exif = Image.Exif()
        exif[0x0112] = 6
        Image.open(shipped / f"photos/{number}.png").save(tmp_path / f"{number}.jpg", exif=exif)
    flags = {"model_dir": shipped / "model", "images": tmp_path}
    assert (
        command("evaluate", **flags, labels=shipped / "test.csv", result=tmp_path / "r.json") == 0
    )
    assert command("predict", **flags, result=tmp_path / "p.json", threshold=0) == 0
    rows = {row.pop("image")[:2]: row for row in read_csv(shipped / "test.csv")}
    losses = [
        -np.log(score if rows[line["name"][:2]][tag] == "1" else 1 - score)
        for line in map(json.loads, (tmp_path / "p.json").read_text().splitlines())
        for tag, score in line["tags"].items()
    ]
    assert read_json(tmp_path / "r.json")["loss"] == pytest.approx(sum(losses) / 20, rel=1e-4)


@pytest.mark.parametrize("resize", ["crop", "center", "squash", "pad"])
def test_a_saved_models_own_preprocessing_gives_back_the_input(monkeypatch, resize):
    class Echo:
        def serve(self, image_bytes):
            view = evaluation_view(image_bytes[0], settings)
            return {"scores": view, "features": view}

        signatures = property(lambda self: {"serving_default": self.serve})

    monkeypatch.setattr(tf.saved_model, "load", lambda _: Echo())
    kinds = ("bilinear", "bicubic", "lanczos3", "nearest")
    for size in (8, 9, 10, 14, 31, 224):
        for channels, interpolation in zip((1, 3, 1, 3), kinds, strict=True):
            settings = Preprocessing(size, channels, resize, interpolation)
            pixels = np.random.RandomState(size).randint(0, 256, (1, size, size, channels), "u1")
            assert np.array_equal(SavedModelRuntime("", settings)(pixels).scores, pixels[0]), (
                settings
            )
