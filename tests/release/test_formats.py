"""What commit 7cb4d8f wrote opens whole. `make_version_1.py` says how `version_1/` was made."""

import json
import shutil

import keras
import numpy as np
import pytest

import polytag
from polytag.data_processing.records.split import open_split
from polytag.models.backbones import resnet
from polytag.tagger.model.loading import load_model
from polytag.training.weights_file import read_weights, write_weights
from tests.helpers import ROOT, command, contents, history

VERSION_1 = ROOT / "tests/release/version_1"
WRITERS = ["native", "estimator"]


@pytest.fixture(autouse=True)
def _released_files(tmp_path, monkeypatch, four_stages):
    monkeypatch.setattr(
        resnet.ResNet, "convolutions", lambda self, stage, stride: [(16, 3, stride), (16, 3, 1)]
    )
    monkeypatch.chdir(shutil.copytree(VERSION_1, tmp_path / "copy"))


@pytest.fixture
def here(tmp_path):
    return tmp_path / "copy"


def read(path):
    return json.loads(path.read_text(encoding="utf-8"))


def test_records_hold_their_pictures_and_labels(here):
    header, *rows = (
        row.split(",") for row in (here / "labels.csv").read_text("utf-8").splitlines()
    )
    splits = [open_split(f"data/{name}") for name in ("train", "val")]
    records = {record.name: record for split in splits for record in split.read()}
    assert [split.manifest.classes for split in splits] == [header[1:]] * 2
    assert len(records) == len(rows)
    for name, *values in rows:
        assert records[name].image == (here / "photos" / name).read_bytes()
        assert np.array_equal(records[name].dense(6), np.float32(values))


def test_a_finished_conversion_stays_complete(here):
    flags = {"images": "photos", "labels": "labels.csv", "val_fraction": 0.25}
    assert command("convert", **flags, output="data/train") == 0
    assert contents(here / "data") == contents(VERSION_1 / "data")


@pytest.mark.parametrize("flags", ["", "--threshold=0", "--threshold=0 --weights=last"])
@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.engines
def test_a_model_gives_the_same_tags_in_the_same_order(here, writer, flags):
    assert command("predict", *flags.split(), model_dir=writer, images="data/val", result="p") == 0
    lines = map(json.loads, (here / "p").read_text("utf-8").splitlines())
    for line, (name, tags) in zip(lines, read(here / f"{writer}.json")[flags].items(), strict=True):
        assert (line["name"], list(line["tags"])) == (name, list(tags))
        assert line["tags"] == pytest.approx(tags, abs=1e-3)


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.engines
def test_a_model_keeps_its_scores_in_load_and_in_onnx(here, writer):
    expected = read(here / f"{writer}.json")["--threshold=0"]
    assert (
        command("export", "--keep_exemplars", model_dir=writer, output="onnx", format="onnx") == 0
    )
    assert read(here / "onnx/polytag.json")["preprocessing"]["shrink"] == "jpeg"
    assert read(here / "onnx/polytag.json")["preprocessing"]["colour_profiles"] is False
    for place in (writer, "onnx"):
        found = polytag.load(place).tag([f"photos/{name}" for name in expected], threshold=0)
        assert found == [pytest.approx(tags, abs=1e-3) for tags in expected.values()]


@pytest.mark.engines
def test_its_export_gives_the_same_tags(here):
    expected = read(here / "native.json")["--threshold=0"]
    found = polytag.load("native_export").tag([f"photos/{name}" for name in expected], threshold=0)
    assert found == [pytest.approx(tags, abs=1e-4) for tags in expected.values()]


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.engines
def test_a_run_resumes_under_either_engine(here, writer, engine):
    assert command("train", data_dir="data", model_dir=writer, max_iter=9, engine=engine) == 0
    *earlier, last = history(here / writer)
    expected = read(here / f"{writer}.json")["resumed"]
    assert earlier == history(VERSION_1 / writer)
    assert last.pop("validation")["val"]["loss"] == pytest.approx(
        expected.pop("validation")["val"]["loss"], rel=1e-3
    )
    if writer == "native":  # Mining leaves 19 images, whose loss version 1 spread over 24 places.
        expected |= {name: expected[name] * 24 / 19 for name in ("loss", "data_loss")}
    assert last == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.engines
def test_a_rerun_keeps_the_network_and_all_derived_files(here, writer):
    assert command("train", data_dir="data", model_dir=writer) == 0
    before, after = (contents(folder / writer) for folder in (VERSION_1, here))
    described = [json.loads(files.pop("model.json")) for files in (before, after)]
    assert before.items() <= after.items()
    for key in ("network", "preprocessing", "classes", "data"):
        assert described[0][key] == described[1][key]


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.engines
def test_a_model_fn_predicts_the_same_and_resumes(here, writer, engine):
    def model_fn(features, labels, mode, params):
        hidden = params.part("dense", lambda: keras.layers.Dense(4))(features)
        return polytag.Spec(hidden @ params.variable("w", [4, 2], 0.1), "bce")

    features = np.random.RandomState(0).randn(16, 3)
    where = {"model_dir": f"{writer}_model_fn", "engine": engine}
    expected = read(here / f"{writer}_model_fn.json")
    found = polytag.predict(model_fn, features, **where)
    np.testing.assert_allclose(found, expected["predictions"], atol=1e-5)
    last = polytag.train(model_fn, (features, features[:, :2] > 0), **where, epochs=3)[-1]
    assert last["loss"] == pytest.approx(expected["resumed"]["loss"], rel=1e-4)


def test_overwrite_replaces_its_records_and_its_model_still_resumes(here):
    before = open_split("data/train")
    content, images = before.content(), before.fingerprints()
    rows = {row.split(",")[0]: row for row in (here / "labels.csv").read_text("utf-8").splitlines()}
    kept = [rows["image"], *(rows[record.name] for record in before.read())]
    (here / "train.csv").write_text("\n".join(kept), "utf-8")
    assert (
        command("convert", "--overwrite", images="photos", labels="train.csv", output="data/train")
        == 0
    )
    after = open_split("data/train")
    assert read(here / "data/train/manifest.json")["format_version"] == 2
    assert after.content() == content and np.array_equal(after.fingerprints(), images)
    assert command("train", data_dir="data", model_dir="native", max_iter=7) == 0


def test_best_weights_that_a_run_has_left_behind_are_passed_over(here):
    assert load_model("native").step == 3
    described = read(here / "native/model.json")
    described["flags"]["keep_best"] = ""  # As after --early_stop_patience=0.
    (here / "native/model.json").write_text(json.dumps(described))
    assert load_model("native").step == 6


def test_thresholds_that_know_only_their_step_do_not_go_with_new_weights(here):
    path = here / "native/best.safetensors"
    write_weights(path, {name: 2 * value for name, value in read_weights(path).items()}, 3)
    assert load_model("native").thresholds is None


def test_its_validation_split_is_marked_by_name(here):
    assert command("train", mode="eval", data_dir="data", model_dir="native") == 0
    assert read(here / "native/metrics.json")["chosen_here"] == ["best epoch", "thresholds"]


@pytest.mark.parametrize("line", read(VERSION_1 / "results/commands.json"))
def test_a_rerun_onto_its_results_works(here, line):
    assert command(*line.split()) == 0
