"""predict, extract_features, calibrate, export and report, on one trained model."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from polytag.data_processing.records.split import open_split
from polytag.settings.config import make_config
from polytag.tagger.evaluate.measurement import Labelled
from polytag.tagger.evaluate.tensorflow_scoring import from_records
from polytag.tagger.model.loading import load_model
from tests.helpers import CLASSES, coloured_images, command, read_csv

WITHOUT_POLYTAG = """
import importlib.util, json, sys
import keras, numpy as np, tensorflow as tf
assert importlib.util.find_spec("polytag") is None
found = tf.saved_model.load(sys.argv[1]).signatures["serving_default"](
    image_bytes=tf.constant([open(path, "rb").read() for path in sys.argv[2:]]))
pixels = np.load("pixels.npy")
twin = keras.models.load_model(sys.argv[1] + "/model.keras")(pixels)
assert found["class_names"][0, 0] == "red"
results = found["scores"], twin["scores"], found["features"]
print(json.dumps([x.numpy().tolist() for x in results]))
"""


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos").mkdir()
    for name, pixels in zip(
        ["0.jpg", "1.png", "2.bmp", "=3.jpg"], coloured_images(4, 5)[0], strict=True
    ):
        Image.fromarray(pixels).save(tmp_path / "photos" / name)
    return tmp_path / "photos"


def predicted(model, result, **flags):
    assert command("predict", model_dir=model, result=result, **flags) == 0
    return [json.loads(line) for line in result.read_text().splitlines()]


@pytest.mark.parametrize("with_exemplars", [False, pytest.param(True, marks=pytest.mark.engines)])
def test_evaluation_prediction_and_export_agree(
    trained, data, photos, tmp_path, engine, with_exemplars
):
    from polytag.data_processing.pipeline.input_fn import RecordInput

    if with_exemplars:
        shutil.copytree(data / "train", tmp_path / "alone/train")
        assert command("train", "--exemplars", data_dir=tmp_path / "alone", model_dir=trained) == 0
    assert (trained / "exemplars.safetensors").exists() == with_exemplars
    files = sorted(photos.iterdir())
    (tmp_path / "list.txt").write_text("".join(f"{path.name}\t4\n" for path in files))
    assert (
        command(
            "convert", images=photos, labels=tmp_path / "list.txt", output=tmp_path / "records/val"
        )
        == 0
    )
    split, model = open_split(tmp_path / "records/val"), load_model(trained)
    order = np.argsort([record.name for record in split.read()])
    (batch,) = from_records(model, make_config({"engine": engine}), Labelled("val", split))
    evaluated = batch.scores[order]
    lines = predicted(trained, tmp_path / "p.jsonl", images=photos, threshold=0, batch_size=3)
    np.testing.assert_allclose(
        [[line["tags"][name] for name in CLASSES] for line in lines], evaluated, atol=1e-4
    )

    place = {"model_dir": trained, "output": tmp_path / "serving"}
    assert command("export", "--keep_exemplars", **place) == 0
    assert command("export", **place) == 1
    assert command("export", model_dir=trained, output=trained, overwrite=True) == 1
    ((features, _),) = RecordInput(split, model.preprocessing).evaluation(4)
    np.save(tmp_path / "pixels.npy", np.float32(features["image"])[order])
    done = subprocess.run(
        [sys.executable, "-I", "-c", WITHOUT_POLYTAG, "serving", *files],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    served, twin, pooled = json.loads(done.stdout)
    np.testing.assert_allclose([served, twin], [evaluated] * 2, atol=1e-4)
    assert (
        command(
            "extract_features",
            model_dir=trained,
            images=photos,
            result=tmp_path / "f.npy",
            batch_size=3,
        )
        == 0
    )
    np.testing.assert_allclose(np.load(tmp_path / "f.npy"), pooled, atol=1e-4)
    assert (tmp_path / "f.names.txt").read_text().split() == [path.name for path in files]


def test_selection_csv_and_unreadable_images(trained, photos, tmp_path):
    (photos / "bad.jpg").write_text("<html>")
    result, thresholds = (
        tmp_path / "p.jsonl",
        dict(zip(CLASSES, load_model(trained).thresholds, strict=True)),
    )
    everything = [line["tags"] for line in predicted(trained, result, images=photos, threshold=0)]
    assert "bad.jpg\tnot an image" in (tmp_path / "p.jsonl.unreadable.tsv").read_text()
    default = [line["tags"] for line in predicted(trained, result, images=photos)]
    assert default == [
        {tag: score for tag, score in tags.items() if score >= thresholds[tag]}
        for tags in everything
    ]
    best = [
        list(line["tags"].values())
        for line in predicted(trained, result, images=photos, top_k_pred=2)
    ]
    assert best == [sorted(tags.values(), reverse=True)[:2] for tags in everything]
    assert (
        command("predict", model_dir=trained, images=photos, result=tmp_path / "p.csv", threshold=0)
        == 0
    )
    rows = read_csv(tmp_path / "p.csv")
    assert (
        len(rows) == 20
        and {"'=1+1", "<script>"} < {row["tag"] for row in rows}
        and rows[-1]["name"] == "'=3.jpg"
    )
    (tmp_path / "tree.txt").write_text(
        "".join(f"{i}\tn{i}\t{i - 1}\t{name}\n" for i, name in enumerate(CLASSES))
    )
    lifted = predicted(
        trained,
        result,
        images=photos,
        threshold=0,
        hierarchy=True,
        dictionary=tmp_path / "tree.txt",
    )
    for line, tags in zip(lifted, everything, strict=True):
        assert [line["tags"][name] for name in CLASSES] == [
            max(tags[n] for n in CLASSES[i:]) for i in range(5)
        ]


def test_boxes_lists_and_ten_crops(trained, photos, tmp_path):
    (tmp_path / "boxes.csv").write_text(
        "name;x0;y0;x1;y1\n1.png;0;0;24;20\n1.png;2,5;2;9;9\n0.jpg;99;0;100;5\nx.jpg;0;0;1;1"
    )
    lines = predicted(trained, tmp_path / "p.jsonl", images=photos, boxes=tmp_path / "boxes.csv")
    assert [(line["name"], line["box"][0], len(line["tags"])) for line in lines] == [
        ("1.png", 0, 5),
        ("1.png", 2.5, 5),
    ]
    assert len((tmp_path / "p.jsonl.unreadable.tsv").read_text().splitlines()) == 3
    (tmp_path / "list.txt").write_text("photos/0.jpg 7\nphotos/1.png\n")
    assert (
        command(
            "extract_features",
            model_dir=trained,
            images=tmp_path / "list.txt",
            result=tmp_path / "f.txt",
            ten_crop=True,
        )
        == 0
    )
    first, second = (line.split("\t") for line in (tmp_path / "f.txt").read_text().splitlines())
    assert (first[:2], len(first[2].split()), len(second)) == (["photos/0.jpg", "7"], 128, 2)


def test_calibration_is_stored_and_stale_thresholds_are_ignored(trained, data):
    assert (
        command("calibrate", model_dir=trained, data_dir=data, eval_split="train", prior_adjust=0.3)
        == 0
    )
    assert load_model(trained).config.prior_adjust == 0.3
    assert command("calibrate", model_dir=trained, data_dir=data, tune_prior=True) == 0
    assert load_model(trained).config.prior_adjust == 0  # Five classes: any top 5 is the same.
    assert command("train", data_dir=data / "train", model_dir=trained, max_iter=73) == 0
    assert load_model(trained).thresholds is None
