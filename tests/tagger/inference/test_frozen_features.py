import dataclasses
import sqlite3

import numpy as np
import pytest
import tensorflow as tf

from polytag.data_processing.records.split import open_split
from polytag.support.errors import UserError
from polytag.support.vector_cache import VectorCache
from polytag.tagger.inference.frozen_features import Describer, FrozenFeatures
from polytag.tagger.model.loading import load_pretrained
from polytag.tagger.train.preparation import Plan
from polytag.training.engines.devices import Devices
from polytag.training.engines.predictor import Predictor
from tests.helpers import TRANSFORMERS, StopAt, assert_same_state, checkpoint, flip, train

pytestmark = pytest.mark.usefixtures("cold_cache")
KEYS = np.array([1, 2**63 + 5, 7], np.uint64)


def test_a_cache_returns_what_it_was_given_and_nothing_else():
    VectorCache("a", 2).add(KEYS[:2], np.array([[1, 2], [3, 4]]))
    vectors, found = VectorCache("a", 2).read(KEYS[::-1])
    assert (vectors.tolist(), found.tolist()) == ([[0, 0], [3, 4], [1, 2]], [False, True, True])
    assert not VectorCache("b", 2).read(KEYS)[1].any()


def test_a_damaged_row_counts_as_absent():
    (cache := VectorCache("a", 1)).add(KEYS, np.array([[1.5], [1234.567], [3.5]]))
    flip(cache.path, np.float32(1234.567).tobytes())
    assert cache.read(KEYS)[1].tolist() == [True, False, True]


def test_a_wrecked_cache_is_named():
    (cache := VectorCache("a", 1)).add(KEYS, np.ones((3, 1)))
    cache.path.write_text("no database" * 100)
    with pytest.raises(UserError, match=f"{cache.path.name}.*may be deleted"):
        cache.read(KEYS)


def test_a_pass_that_was_cut_off_continues(data, monkeypatch):
    frozen = FrozenFeatures(load_pretrained(str(TRANSFORMERS / "dinov2_swiglu")), Devices())
    split, missing = open_split(data / "train"), []
    first, done = frozen.of(split, is_enough=bool)
    whole, all_done = frozen.of(split, announce=missing.append)
    assert (done.sum(), missing, all_done.all()) == (16, [28], True)
    assert np.array_equal(whole[done], first[done])
    monkeypatch.setattr(FrozenFeatures, "_compute", None)
    assert np.array_equal(frozen.of(split.subset(np.array([30, 2])))[0], whole[[30, 2]])


def test_batches_that_run_in_pairs_keep_their_order_and_values():
    model = load_pretrained(str(TRANSFORMERS / "dinov2_swiglu"))
    pixels = np.random.default_rng(0).integers(0, 256, (17, 8, 8, 3), np.uint8)
    batches = tf.data.Dataset.from_tensor_slices(({"image": pixels},)).batch(3)

    def features(paired):
        predictor = Predictor(Describer(model.backbone, "float32"), Devices(), paired=paired)
        return np.concatenate([b["predictions"] for b in predictor.run(model.weights, batches)])

    assert len(np.unique(features(False), axis=0)) == 17
    assert np.array_equal(features(True), features(False))


def test_other_weights_or_preprocessing_do_not_share_features():
    model = load_pretrained(str(TRANSFORMERS / "dinov2_swiglu"))
    others = [
        dataclasses.replace(model, weights=model.weights | {"norm/beta": np.ones(16, "f")}),
        dataclasses.replace(model, config=dataclasses.replace(model.config, image_size=8)),
        dataclasses.replace(model, config=dataclasses.replace(model.config, resize="pad")),
        dataclasses.replace(model, backbone=dataclasses.replace(model.backbone, mean=(0.1,))),
    ]
    passes = [FrozenFeatures(each, Devices()) for each in (model, *others)]
    passes.append(FrozenFeatures(model, Devices(), "bfloat16"))
    assert len({each.cache.path for each in passes}) == 6


@pytest.mark.engines
def test_a_head_learns_the_same_from_cached_features(
    trained, data, tmp_path, engine, monkeypatch, cold_cache
):
    flags = {"data_dir": data, "pretrain_ckpt": trained, "engine": engine, "epochs": 2}
    flags |= {"freeze_stages": 4, "augment": "none", "ohem": "epoch", "cpu_devices": 2}
    train(**flags, model_dir=tmp_path / "cached")
    (path,) = cold_cache.rglob("*.sqlite")
    assert sqlite3.connect(path).execute("SELECT COUNT(*) FROM rows").fetchone() == (44 + 21,)

    monkeypatch.setattr(FrozenFeatures, "_compute", None)
    train([StopAt(4)], **flags, model_dir=tmp_path / "parts")
    train(**flags, model_dir=tmp_path / "parts")
    assert_same_state(tmp_path / "cached", tmp_path / "parts")

    monkeypatch.setattr(Plan, "cache_features", lambda plan: None)
    train(**flags, model_dir=tmp_path / "plain")
    cached, plain = (checkpoint(tmp_path / name).values for name in ("cached", "plain"))
    assert cached.keys() == plain.keys()
    for name, value in plain.items():
        np.testing.assert_allclose(np.float64(cached[name]), value, atol=1e-4, err_msg=name)
