"""What a resumed run checks, and what a failed validation leaves."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

import polytag
from polytag.support.errors import UserError
from polytag.tagger.model.loading import load_model
from polytag.tagger.train.validation import Validator
from tests.helpers import (
    ROOT,
    TINY,
    as_flags,
    assert_same_state,
    checkpoint,
    coloured_images,
    convert_arrays,
    flip,
    read_json,
    train,
)

pytestmark = pytest.mark.usefixtures("tiny")
DIES_IN_VALIDATION = """
import os, sys, pytest, tests.helpers
from polytag.tagger.train.validation import Validator
from polytag.train import main
tests.helpers.shrink_network(pytest.MonkeyPatch())
Validator.validate = lambda *_: os._exit(9)
main(sys.argv[1:])
"""


def test_labels_swapped_between_images_are_refused(tmp_path):
    images, labels = coloured_images(16)
    labels[:2] = np.eye(5)[:2]
    places = {"data_dir": tmp_path / "train", "model_dir": tmp_path / "model"}
    convert_arrays(tmp_path / "train", images, labels)
    train(**places, max_iter=1)
    convert_arrays(tmp_path / "train", images, labels)
    assert train(**places, max_iter=2).step == 2
    convert_arrays(tmp_path / "train", images, labels[[1, 0, *range(2, 16)]])
    with pytest.raises(UserError, match="training data is not"):
        train(**places, max_iter=3)


def test_a_changed_validation_set_resets_the_best_score(data, tmp_path, capsys):
    shutil.copytree(data, tmp_path / "data")
    places = {"data_dir": tmp_path / "data", "model_dir": tmp_path / "model"}
    train(**places, epochs=6, optimizer="adam", keep_best="mAP")
    train(**places, epochs=7)
    assert "starts anew" not in capsys.readouterr().err
    images, labels = coloured_images(21, seed=21)
    convert_arrays(tmp_path / "data/val", images, 1 - labels)
    train(**places, epochs=8)
    assert load_model(tmp_path / "model").step == 48


def test_a_changed_state_falls_back_to_the_checkpoint_before(trained):
    flip(trained / "checkpoints/step-000000072/state.json", b'"images": 44')
    assert checkpoint(trained).step == 60


def test_a_replay_keeps_the_best_weights_of_a_launch_that_ended_within_an_epoch(
    data, tmp_path, monkeypatch
):
    scores = {6: 0.3, 9: 0.9, 12: 0.5}
    monkeypatch.setattr(Validator, "validate", lambda _, run: {"val": {"mAP": scores[run.step]}})
    monkeypatch.setattr(Validator, "finish", lambda *_: None)
    settings = {"data_dir": data, "model_dir": tmp_path, "keep_best": "mAP", "snapshot": 6}
    train(**settings, max_iter=9)
    flip(tmp_path / "checkpoints/step-000000009/state.json", b'"images": 44')
    train(**settings, max_iter=12)
    assert (load_model(tmp_path).step, checkpoint(tmp_path).state["best"]) == (9, 0.9)


@pytest.mark.parametrize("failing", [pytest.param(12, marks=pytest.mark.engines), 14])
def test_a_failed_validation_costs_no_training(data, tmp_path, engine, monkeypatch, failing):
    settings = {"data_dir": data, "engine": engine, "max_iter": 14, "keep_best": "loss"}
    settings["augment"] = "light"
    train(model_dir=tmp_path / "whole", **settings)
    validate = Validator.validate
    with monkeypatch.context() as patch, pytest.raises(UserError, match="out of memory"):

        def failing_once(validator, run):
            if run.step == failing:
                raise MemoryError
            return validate(validator, run)

        patch.setattr(Validator, "validate", failing_once)
        train(model_dir=tmp_path / "parts", **settings)
    assert checkpoint(tmp_path / "parts").step == failing
    train(model_dir=tmp_path / "parts", **settings)
    assert_same_state(tmp_path / "whole", tmp_path / "parts")
    whole, parts = (read_json(tmp_path / name / "metrics.json") for name in ("whole", "parts"))
    assert whole == parts


def test_a_process_that_dies_in_validation_has_saved(data, tmp_path):
    flags = as_flags(**TINY, data_dir=data, model_dir=tmp_path, max_iter=14)
    assert (
        subprocess.run([sys.executable, "-c", DIES_IN_VALIDATION, *flags], cwd=ROOT).returncode == 9
    )
    assert checkpoint(tmp_path).step == 6


def test_a_validation_that_passes_leaves_no_checkpoint_of_its_own(data, tmp_path):
    train(data_dir=data, model_dir=tmp_path, max_iter=14, max_to_keep=0)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-000000014"]


def test_validation_leaves_out_the_images_that_it_trains_on(data, tmp_path, capsys):
    train(data_dir=data, model_dir=tmp_path / "apart", max_iter=1, eval_split="val,train")
    assert "overlap" not in capsys.readouterr().err
    assert "mAP" in read_json(tmp_path / "apart/metrics.json")["other_splits"]["train"]["in_sample"]
    images, labels = coloured_images(12)
    convert_arrays(tmp_path / "data/train", images[:9], labels[:9])
    convert_arrays(tmp_path / "data/val", images[7:], labels[7:])
    train(data_dir=tmp_path / "data", model_dir=tmp_path / "model", max_iter=1)
    assert "2 of the 5 images in val overlap with the training set" in capsys.readouterr().err
    assert read_json(tmp_path / "model/metrics.json")["images"] == 3
    assert polytag.load(tmp_path / "model").calibrate()["images"] == 3
