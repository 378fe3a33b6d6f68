import json
import shutil

import numpy as np
import pytest
import tensorflow as tf
from sklearn.kernel_ridge import KernelRidge

from polytag.models.backbones.base import Features
from polytag.models.context import Context
from polytag.models.heads import exemplars
from polytag.support.errors import UserError
from polytag.tagger.model.loading import load_model
from polytag.tagger.train import recipes
from tests.helpers import command, train

pytestmark = pytest.mark.usefixtures("tiny")


def test_the_blend_against_scikit_learn():
    random = np.random.RandomState(0)
    known, new = (np.float32(random.rand(n, 7) * np.arange(7)) for n in (60, 9))
    labels, logits = np.float32(known[:, 1:4] > 0.8), np.float32(random.randn(9, 3))
    head = exemplars.Exemplars(3, 60)
    weights, features = head.fit(known, labels), Features.of([tf.constant(new[:, None, None])])
    found = head.blend(features, Context(lambda name, *_, **__: weights[name]), tf.constant(logits))

    def unit(rows):
        rows = (rows - known.mean(0)) / (known.std(0) + 1e-3)
        return rows / np.linalg.norm(rows, axis=1, keepdims=True)

    oracle = KernelRidge(alpha=0.3, kernel="rbf", gamma=1).fit(unit(known), labels - labels.mean(0))
    estimate = np.float64(oracle.predict(unit(new)) + labels.mean(0))
    odds = np.logaddexp(0, 60 * estimate) / np.logaddexp(0, 60 * (1 - estimate))
    np.testing.assert_allclose(found, 0.8 * np.log(odds) + 0.2 * logits, atol=2e-3)


def test_they_are_kept_where_they_help_and_only_for_their_weights(data, tmp_path, capsys):
    def scored():
        stored = json.loads((model / "metrics.json").read_text())["mAP"]
        assert command("train", mode="eval", data_dir=data, model_dir=model) == 0
        assert json.loads((model / "metrics.json").read_text())["mAP"] == pytest.approx(stored)
        return stored, exemplars.count(load_model(model).weights)

    model = tmp_path / "model"
    places = {"data_dir": data, "model_dir": model}
    train(**places, max_iter=1, exemplars=True)
    blended, count = scored()
    assert count == 44 and "with them: kept" in capsys.readouterr().err
    stale = shutil.copy(model / "exemplars.safetensors", tmp_path)
    train(data_dir=data, model_dir=tmp_path / "next", max_iter=1, pretrain_ckpt=model)
    assert not exemplars.count(load_model(tmp_path / "next").weights)

    train(**places, exemplars=False)
    alone, count = scored()
    assert count == 0 and alone < blended
    train(**places, max_iter=2)
    shutil.copy(stale, model)
    assert not exemplars.count(load_model(model).weights)


def test_they_are_left_out_where_they_hurt(trained, data, monkeypatch, capsys):
    fit = exemplars.Exemplars.fit
    monkeypatch.setattr(
        exemplars.Exemplars, "fit", lambda head, points, labels: fit(head, points, 1 - labels)
    )
    before = json.loads((trained / "metrics.json").read_text())["mAP"]
    train(data_dir=data, model_dir=trained, exemplars=True)
    assert "left out" in capsys.readouterr().err
    assert not (trained / "exemplars.safetensors").exists()
    assert json.loads((trained / "metrics.json").read_text())["mAP"] == pytest.approx(before)


def test_too_many_images_are_refused_before_training(data, tmp_path, monkeypatch):
    monkeypatch.setattr(recipes, "MAX_EXACT_IMAGES", 43)
    with pytest.raises(UserError, match="at most 43 images"):
        train(data_dir=data, model_dir=tmp_path / "model", exemplars=True)
    assert not (tmp_path / "model").exists()
