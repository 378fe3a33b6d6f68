"""Two processes on loopback ports."""

import json
import signal

import numpy as np
import pytest

from polytag.losses.adaptive import NEG_COUNT, POS_COUNT
from polytag.support.errors import UserError
from polytag.tagger.train.validation import Validator
from polytag.training.cluster import Cluster
from tests.helpers import (
    TRANSFORMERS,
    assert_same_state,
    checkpoint,
    command,
    free_ports,
    history,
    read_json,
    start_training,
    train,
    wait_for,
)

pytestmark = [pytest.mark.engines, pytest.mark.usefixtures("optimised", "tiny")]


@pytest.fixture
def start_workers(engine):
    started = []

    def start(**settings):
        cluster = {"worker": [f"127.0.0.1:{port}" for port in free_ports(2)]}
        for index in range(2):
            layout = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            started.append(start_training({"TF_CONFIG": layout}, engine=engine, **settings))
        return started[-2:]

    yield start
    for process in started:
        process.kill()


def finish(workers, status=0):
    messages = [process.communicate(timeout=180)[1] for process in workers]
    assert [process.returncode for process in workers] == [status, status], messages
    return messages


def test_two_workers_match_one_process(start_workers, data, tmp_path, engine):
    settings = {
        "data_dir": data,
        "epochs": 2,
        "sync_batch_norm": True,
        "lr": 1e-4,
        "image_size": 48,
    }
    if engine == "native":
        settings |= {"ohem": "epoch", "ohem_ratio": 0.5}
    workers = start_workers(model_dir=tmp_path / "two", **settings)
    train(model_dir=tmp_path / "one", engine=engine, **settings)
    assert "has not sent" not in finish(workers)[0]
    epochs = [history(tmp_path / run) for run in ("one", "two")]
    # The sums are taken in another order, and training amplifies that rounding.
    for one, two, tolerance in zip(*epochs, (1e-4, 1e-3), strict=True):
        assert two["loss"] == pytest.approx(one["loss"], rel=tolerance)
        assert (two["images"], two["validation"]["val"]["images"]) == (one["images"], 21)
    for name in (POS_COUNT, NEG_COUNT):
        assert np.array_equal(*(checkpoint(tmp_path / run).values[name] for run in ("one", "two")))
    assert len(list((tmp_path / "two/logs/train").iterdir())) == 1
    assert command("train", mode="eval", data_dir=data, model_dir=tmp_path / "two") == 0
    alone, shared = read_json(tmp_path / "two/metrics.json"), two["validation"]["val"]
    assert shared == pytest.approx({name: alone[name] for name in shared}, abs=1e-4)


def test_workers_on_a_bucket_outlast_a_kill_and_a_preemption(start_workers, bucket, data, tmp_path):
    assert command("convert", images=data / "train.npz", output=bucket, shard_size=19) == 0
    model = tmp_path / "parts"
    # The rates do not depend on the length, which is only set once the interruptions are over.
    settings = {"data_dir": bucket, "shuffle_buffer": 16, "warmup": 0, "lr_decay_step": 10**6}
    settings |= {"snapshot": 4, "test_interval": 10**6, "signal_exit_status": 143}
    chief, other = start_workers(model_dir=model, max_iter=10**6, **settings)
    wait_for((model / "weights.safetensors").exists, chief, other)
    other.kill()
    chief.communicate(timeout=120)
    assert chief.returncode not in (0, 143)
    saved, epochs = checkpoint(model).step, len(history(model))

    workers = start_workers(model_dir=model, max_iter=10**6, **settings)
    wait_for(lambda: len(history(model)) > epochs + 1, *workers)
    workers[1].send_signal(signal.SIGTERM)
    messages = finish(workers, 143)[0]
    assert f"resuming from step {saved}" in messages
    assert f"stopped at step {checkpoint(model).step}: another worker" in messages

    settings["max_iter"] = checkpoint(model).step + 5
    for workers in [start_workers(model_dir=f, **settings) for f in (model, tmp_path / "whole")]:
        finish(workers)
    assert_same_state(model, tmp_path / "whole")


def test_workers_resume_a_transformer_whose_validation_failed(
    start_workers, data, tmp_path, monkeypatch
):
    monkeypatch.setattr(Validator, "validate", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(data_dir=data, model_dir=tmp_path, epochs=2, pretrain_ckpt=TRANSFORMERS / "dinov2")
    assert "with its validation" in finish(start_workers(data_dir=data, model_dir=tmp_path))[0]
    assert [line["validation"]["val"]["images"] for line in history(tmp_path)] == [21, 21]


@pytest.mark.parametrize(
    "text", ["{", '{"cluster": {"worker": ["a:1"]}}', '{"cluster": {"ps": ["a:1"]}, "task": {}}']
)
def test_bad_tf_config(monkeypatch, text):
    monkeypatch.setenv("TF_CONFIG", text)
    with pytest.raises(UserError, match="TF_CONFIG"):
        Cluster.from_environment()
