"""A contributor's backbone, head or loss works everywhere, given only its registry line."""

import json

import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf
from sklearn.linear_model import Ridge

from polytag.data_processing.images.preprocessing import Preprocessing
from polytag.data_processing.pipeline.preprocessing import evaluation_view
from polytag.data_processing.records.examples import png_bytes
from polytag.data_processing.records.split import open_split
from polytag.losses import LOSSES
from polytag.models.backbones import BACKBONES
from polytag.models.context import Context
from polytag.models.heads import HEADS
from polytag.models.heads.base import KERNEL
from polytag.tagger.model.loading import load_model
from polytag.train import train
from tests.helpers import (
    CLASSES,
    TRANSFORMERS,
    StopAt,
    as_flags,
    assert_same_state,
    command,
    history,
    parse_flags,
)


@pytest.fixture(autouse=True)
def _registered(monkeypatch, documented_parts):
    monkeypatch.setitem(BACKBONES, "mixer", "tests.models.toys:PatchMixer")
    monkeypatch.setitem(HEADS, "solved", "documented_parts:Ridge")
    monkeypatch.setitem(LOSSES, "brier", "tests.models.toys:Brier")


def predicted(model, images):
    assert command("predict", model_dir=model, images=images, result=model / "p", threshold=0) == 0
    lines = map(json.loads, (model / "p").read_text().splitlines())
    return np.array([[line["tags"][name] for name in CLASSES] for line in lines])


@pytest.mark.engines
@pytest.mark.slow
def test_a_new_backbone_trains_resumes_predicts_and_exports(data, tmp_path, engine):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    flags = {"data_dir": data, "engine": engine, "architecture": "mixer", "loss": "brier"}
    flags |= {"optimizer": "adam", "lr": 0.03, "batch_size": 8, "epochs": 8, "cpu_devices": 2}
    flags |= {"augment": "light", "test_interval": 24}
    assert command("train", "--exemplars", **flags, model_dir=whole) == 0
    assert history(whole)[-1]["validation"]["val"]["mAP"] > 0.8

    config = parse_flags(["--exemplars", *as_flags(**flags, model_dir=parts)])
    assert train(config, [StopAt(13)]).step == 13
    assert command("train", data_dir=data, model_dir=parts, cpu_devices=2) == 0
    assert_same_state(whole, parts)

    assert command("export", model_dir=parts, output=tmp_path / "export") == 0
    serve = tf.saved_model.load(str(tmp_path / "export")).signatures["serving_default"]
    images = tf.constant([record.image for record in open_split(data / "val").read()])
    served = serve(image_bytes=images)["scores"]
    np.testing.assert_allclose(served, predicted(parts, data / "val"), atol=1e-4)
    described = json.loads((tmp_path / "export/polytag.json").read_text())["preprocessing"]
    own = {"size": 12, "channels": 3, "resize": "squash", "interpolation": "bicubic"}
    assert own.items() < described.items()
    assert not (tmp_path / "export/model.keras").exists()


@pytest.mark.slow
def test_a_new_backbone_takes_its_hub_weights_and_freezes_by_stage(data, tmp_path, engine):
    random = np.random.RandomState(0)
    tensors = {f"blocks.{n}": np.float32(random.randn(7 if n else 48, 7) / 4) for n in range(4)}
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"model_type": "mixer", "hidden_size": 7}')
    flags = {"data_dir": data, "engine": engine, "freeze_stages": 3, "max_iter": 2}
    assert command("train", **flags, pretrain_ckpt=tmp_path, model_dir=tmp_path / "m") == 0
    model = load_model(tmp_path / "m")
    assert (model.backbone.width, model.backbone.std) == (7, (0.3,))
    kept = [np.array_equal(model.weights[f"mixer/{n}"], tensors[f"blocks.{n}"]) for n in range(4)]
    assert kept == [True, True, True, False]


@pytest.mark.usefixtures("known_machine")
def test_a_fitted_head_is_solved_in_closed_form(data, tmp_path, engine):
    flags = {"pretrain_ckpt": TRANSFORMERS / "dinov2_swiglu", "head": "solved"}
    assert command("train", **flags, data_dir=data, engine=engine, model_dir=tmp_path) == 0
    features = tmp_path / "f.npy"
    assert (
        command("extract_features", model_dir=tmp_path, images=data / "train", result=features) == 0
    )
    inputs = np.c_[np.load(features), np.ones(44)]
    labels = np.array([record.dense(5) for record in open_split(data / "train").read()])
    logits = Ridge(fit_intercept=False).fit(inputs, 2 * labels - 1).predict(inputs)
    assert load_model(tmp_path).weights[KERNEL].any()
    np.testing.assert_allclose(
        predicted(tmp_path, data / "train"), 1 / (1 + np.exp(-logits)), atol=1e-3
    )


def test_help_lists_new_entries(capsys):
    with pytest.raises(SystemExit):
        command("train", "--help")
    shown = " ".join(capsys.readouterr().out.split())
    assert [name for name in ("mixer", "solved", "brier") if f", {name}." not in shown] == []


@pytest.mark.slow
def test_a_model_of_an_unknown_backbone_is_refused_by_name(data, tmp_path, monkeypatch, capsys):
    assert (
        command("train", architecture="mixer", data_dir=data, model_dir=tmp_path, max_iter=1) == 0
    )
    monkeypatch.delitem(BACKBONES, "mixer")
    assert command("train", mode="eval", data_dir=data, model_dir=tmp_path) == 1
    assert "'mixer' is none of mlimages, standard" in capsys.readouterr().err


def test_random_keys_differ_by_name_seed_step_and_replica():
    cases = [("a", 0, 0, 0), ("b", 0, 0, 0), ("a", 1, 0, 0), ("a", 0, 1, 0), ("a", 0, 0, 1)]
    keys = {
        tuple(
            Context(None, True, np.int64(step), seed, replica=at, replicas=2)
            .random_key(name)
            .numpy()
        )
        for name, seed, step, at in cases
    }
    assert len(keys) == len(cases)


def test_bicubic_overshoot_does_not_wrap_around():
    edge = np.repeat(np.uint8([0, 0, 255, 255]), 12).reshape(4, 4, 3)
    view = evaluation_view(tf.constant(png_bytes(edge)), Preprocessing(16, 3, "squash", "bicubic"))
    assert (np.diff(np.int32(view[:, 0, 0])) >= 0).all()
