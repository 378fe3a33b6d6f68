"""What commit 2bf2dad wrote opens whole, and its flags remain. See `make_version_2.py`."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import polytag
from polytag.data_processing.records.split import open_split
from polytag.tagger.model import hub
from tests.awkward import DISPLAY_P3
from tests.helpers import ROOT, TRANSFORMERS, command, encoded, flags_of, own_tags, read_json

RELEASED, PHOTOS = ROOT / "tests/release/version_2", ROOT / "tests/release/version_1/photos"
LABELLED = {"images": PHOTOS, "labels": PHOTOS.with_name("labels.csv")}
FLAGS = read_json(RELEASED / "flags.json")
MODELS = ["model", "savedmodel", "onnx", "litert"]


@pytest.fixture(autouse=True)
def _copied(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "copy"))


@pytest.mark.parametrize("name", FLAGS)
def test_a_command_keeps_its_flags_and_their_defaults(name):
    assert FLAGS[name] == {flag: flags_of(name)[flag].default for flag in FLAGS[name]}


@pytest.mark.parametrize("place", MODELS)
def test_the_scores_are_the_same(place):
    found = polytag.load(place).scores([PHOTOS / f"{number}.png" for number in range(32)])
    np.testing.assert_allclose(found, read_json(Path("scores.json")), atol=1e-4)


@pytest.mark.parametrize("place", ["model", "onnx"])
def test_a_colour_profile_still_changes_no_score(place):
    picture = Image.open(PHOTOS / "0.png").convert("RGB")
    files = [encoded(picture, "JPEG", icc_profile=profile) for profile in (b"", DISPLAY_P3)]
    np.testing.assert_allclose(*polytag.load(place).scores(files), atol=1e-6)


def test_an_evaluation_is_the_same_and_knows_the_training_photos():
    expected = read_json(Path("evaluation.json"))
    assert command("evaluate", **LABELLED, model_dir="model", result="evaluation.json") == 0
    found = read_json(Path("evaluation.json"))
    assert found["trained_on_images"] == 32
    assert set(expected["in_sample"]) <= set(found["in_sample"])
    for key in expected.keys() - {"checksum", "in_sample"}:
        is_number = isinstance(expected[key], float)
        assert found[key] == (
            pytest.approx(expected[key], abs=1e-4) if is_number else expected[key]
        )


def test_its_out_of_fold_scores_still_calibrate():
    assert polytag.load("model").calibrate(recall_target=0.8)["images"] == 32


def test_a_refit_gives_the_same_out_of_fold_scores_and_figures(monkeypatch):
    monkeypatch.setattr(hub, "download", lambda _, file: TRANSFORMERS / "dinov2_swiglu" / file)
    assert command("fit", **LABELLED, model_dir="model", head="kernel") == 0
    found, expected = (np.load(each / "model/out_of_sample.npy") for each in (Path(), RELEASED))
    assert np.array_equal(found["image_xxh3"], expected["image_xxh3"])
    np.testing.assert_allclose(found["logits"], expected["logits"], rtol=5e-3, atol=5e-3)
    found, expected = (read_json(each / "model/metrics.json") for each in (Path(), RELEASED))
    assert found["chosen_here"] == expected["chosen_here"]
    for key in ("mAP", "CF1@5", "CF1@crossfit"):
        assert found[key] == pytest.approx(expected[key], abs=1e-4)


def test_its_versions_stay_through_a_refit_from_its_records_and_a_revert(capsys):
    earlier = shutil.copytree("model", "earlier", ignore=lambda *_: ["records"])
    shutil.copytree(earlier, "model/previous-1"), shutil.move(earlier, "model/previous")
    photos, before = [PHOTOS / f"{n}.png" for n in range(32)], own_tags_of_records()
    Path("c.csv").write_text(f"name,class,value\n0.png,{min(before['0.png'])},0\n")
    assert command("fit", model_dir="model", corrections="c.csv") == 0
    assert own_tags("model") == before | {"0.png": before["0.png"] - {min(before["0.png"])}}
    assert not Path("model/records").exists()
    capsys.readouterr()
    assert command("history", model_dir="model") == 0
    assert "version 3 (model/previous)" in capsys.readouterr().out
    assert command("revert", model_dir="model") == 0
    for place in ("model", "model/previous-1", "model/previous-2", "model/previous-3"):
        found = polytag.load(place).scores(photos)
        np.testing.assert_allclose(found, read_json(Path("scores.json")), atol=1e-4)
    assert own_tags_of_records() == before


def own_tags_of_records():
    split = open_split("model/records/train")
    return {r.name: {split.manifest.classes[at] for at in r.positives()} for r in split.read()}
