"""What commit 7cb4d8f wrote opens whole. `make_version_1.py` says how `version_1/` was made."""

import json
import shutil

import keras
import numpy as np
import pytest

import polytag
from polytag.data_processing.records.split import open_split
from polytag.models.backbones import resnet
from tests.helpers import ROOT, command, contents, history

pytestmark = pytest.mark.engines
VERSION_1 = ROOT / "tests/release/version_1"
WRITERS = ["native", "estimator"]


@pytest.fixture(autouse=True)
def _released_files(tmp_path, monkeypatch, tiny):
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
def test_a_model_gives_the_same_tags_in_the_same_order(here, writer, flags):
    assert command("predict", *flags.split(), model_dir=writer, images="data/val", result="p") == 0
    lines = map(json.loads, (here / "p").read_text("utf-8").splitlines())
    for line, (name, tags) in zip(lines, read(here / f"{writer}.json")[flags].items(), strict=True):
        assert (line["name"], list(line["tags"])) == (name, list(tags))
        assert line["tags"] == pytest.approx(tags, abs=1e-3)


@pytest.mark.parametrize("writer", WRITERS)
def test_a_run_resumes_under_either_engine(here, writer, engine):
    assert command("train", data_dir="data", model_dir=writer, max_iter=9, engine=engine) == 0
    *earlier, last = history(here / writer)
    expected = read(here / f"{writer}.json")["resumed"]
    assert earlier == history(VERSION_1 / writer)
    assert last.pop("validation")["val"]["loss"] == pytest.approx(
        expected.pop("validation")["val"]["loss"], rel=1e-3
    )
    assert last == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("writer", WRITERS)
def test_a_rerun_keeps_the_network_and_all_derived_files(here, writer):
    assert command("train", data_dir="data", model_dir=writer) == 0
    before, after = (contents(folder / writer) for folder in (VERSION_1, here))
    described = [json.loads(files.pop("model.json")) for files in (before, after)]
    assert before.items() <= after.items()
    for key in ("network", "preprocessing", "classes", "data"):
        assert described[0][key] == described[1][key]


@pytest.mark.parametrize("writer", WRITERS)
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
