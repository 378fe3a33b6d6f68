import json

import numpy as np
import pytest

from polytag.data_processing.records.split import open_split
from polytag.models.heads.base import KERNEL
from polytag.tagger.train import mining
from polytag.training.hooks.base import Hook
from tests.helpers import (
    StopAt,
    checkpoint,
    command,
    feature_batches,
    history,
    train,
    trial,
    without_backbone,
)

pytestmark = pytest.mark.usefixtures("tiny")


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.engines)])
def test_epoch_mining_picks_the_hardest_and_survives_resume(data, tmp_path, engine, devices):
    class Watch(Hook):
        seen = []

        def after_step(self, run, result):
            if result.step > 6:
                self.seen += [at for at in result.reported["position"].tolist() if at >= 0]

    settings = {"data_dir": data / "train", "engine": engine, "cpu_devices": devices, "epochs": 2}
    settings |= {"ohem": "epoch", "ohem_ratio": 0.5, "ohem_reuse": True}
    assert train([Watch(), StopAt(7)], model_dir=tmp_path, **settings).step == 7
    scores = checkpoint(tmp_path).values[mining.SCORES]
    assert train([Watch()], model_dir=tmp_path, **settings).step == 9
    assert sorted(Watch.seen) == sorted(np.argsort(-scores)[:22]) and scores.min() > 0


def test_epoch_mining_scores_with_the_current_model(data, tmp_path):
    settings = {"data_dir": data / "train", "epochs": 2, "augment": "light"}
    mined = tmp_path / "mined"
    train([StopAt(6)], model_dir=mined, ohem="epoch", ohem_ratio=1, **settings)
    assert (
        command(
            "predict",
            model_dir=mined,
            images=data / "train",
            result=tmp_path / "p.jsonl",
            threshold=0,
        )
        == 0
    )
    train(model_dir=mined, **settings)
    train(model_dir=tmp_path / "plain", **settings)
    assert history(mined) == history(tmp_path / "plain")
    assert command("hardest", model_dir=mined, data_dir=data, result=tmp_path / "hard.csv") == 0
    listed = {
        row[0]: row[1]
        for row in np.loadtxt(
            tmp_path / "hard.csv", delimiter=",", skiprows=1, encoding="utf-8-sig"
        )
    }
    split = open_split(data / "train")
    for record, line in zip(
        split.read(), (tmp_path / "p.jsonl").read_text().splitlines(), strict=True
    ):
        scores = [json.loads(line)["tags"][name] for name in split.manifest.classes]
        assert listed[int(record.name)] == pytest.approx(
            np.abs(scores - record.dense(5)).mean(), abs=1e-4
        )


@pytest.mark.engines
@pytest.mark.parametrize("devices", [1, 2])
def test_batch_mining_trains_on_exactly_the_hardest(engine, devices):
    ((features, labels),) = batches = feature_batches(1, size=8)
    kernel = np.random.RandomState(1).randn(6, 3).astype(np.float32)
    common = {"values": {KERNEL: kernel}, "change": without_backbone, "lr": 0.1, "loss": "bce"}
    errors = np.abs(1 / (1 + np.exp(-features[:, 0, 0] @ kernel)) - labels).mean(1)
    hardest = np.argsort(-errors)[:3]
    mined = trial(engine, batches, devices, ohem="batch", ohem_ratio=3 / 8, **common)
    chosen = trial(engine, [(features[hardest], labels[hardest])], **common)
    np.testing.assert_allclose(mined.variables[KERNEL], chosen.variables[KERNEL], atol=1e-6)
    common["loss"] = "adaptive"
    everything, plain = (
        trial(engine, batches, devices, ohem=mode, ohem_ratio=1, **common)
        for mode in ("batch", "none")
    )
    assert np.array_equal(everything.variables[KERNEL], plain.variables[KERNEL])
