import json
import resource
import shutil

import numpy as np
import pytest
import tensorflow as tf

from polytag.support.errors import DivergedError, UserError
from polytag.training.model_folder import ModelFolder
from polytag.training.weights_file import read_weights
from tests.helpers import (
    StopAt,
    assert_same_state,
    checkpoint,
    command,
    contents,
    history,
    start_training,
    train,
)

pytestmark = pytest.mark.usefixtures("tiny")


@pytest.mark.engines
def test_a_run_learns_and_describes_itself(trained, data, engine):
    epochs = history(trained)
    assert [line["epoch"] for line in epochs] == list(range(12))
    assert all(
        line["images"] == 44 and line["validation"]["val"]["images"] == 21 for line in epochs
    )
    assert (
        epochs[-1]["data_loss"] < epochs[0]["data_loss"] and epochs[-1]["regularization_loss"] > 0
    )
    assert epochs[-1]["validation"]["val"]["mAP"] > 0.7
    assert json.loads((trained / "model.json").read_text())["engine"] == engine
    assert tf.train.load_variable(tf.train.latest_checkpoint(trained), "global_step") == 72
    for name in {engine, "native"}:
        assert (
            command(
                "train", mode="eval", data_dir=data, model_dir=trained, engine=name, batch_size=5
            )
            == 0
        )
        found = json.loads((trained / "metrics.json").read_text())
        for key, value in epochs[-1]["validation"]["val"].items():
            assert found[key] == pytest.approx(value, abs=1e-4), key


@pytest.mark.engines
def test_resume_is_exact_across_an_epoch_boundary(data, tmp_path, engine):
    settings = {
        "data_dir": data,
        "engine": engine,
        "max_iter": 30,
        "shuffle_buffer": 32,
        "optimizer": "adamw",
        "ema_decay": 0.9,
    }
    train(model_dir=tmp_path / "whole", **settings)
    assert train([StopAt(13)], model_dir=tmp_path / "parts", **settings).step == 13
    train(model_dir=tmp_path / "parts", data_dir=data)
    assert_same_state(tmp_path / "whole", tmp_path / "parts")


def test_a_rerun_is_harmless_and_a_longer_run_continues(trained, data):
    before = contents(trained)
    assert command("train", data_dir=data, model_dir=trained) == 0
    after = contents(trained)
    assert all(after[name] == content for name, content in before.items() if name != "model.json")
    (trained / "weights.safetensors").unlink()
    assert (
        command(
            "train", data_dir=data, model_dir=trained, max_iter=75, max_to_keep=2, profile_steps=1
        )
        == 0
    )
    assert [line["step"] for line in history(trained)][-2:] == [72, 75]
    assert sorted(p.name for p in (trained / "checkpoints").iterdir()) == [
        "step-000000072",
        "step-000000075",
    ]
    assert list(trained.glob("logs/plugins/profile/*/*.xplane.pb"))


@pytest.mark.engines
def test_a_damaged_checkpoint_falls_back_to_the_one_before(trained, data, tmp_path, capsys):
    shutil.copytree(trained, tmp_path / "sound")
    (path,) = trained.glob("checkpoints/step-000000072/*.data-*")
    path.write_bytes(path.read_bytes()[:5000] + b"oops" + path.read_bytes()[5004:])
    train(data_dir=data, model_dir=trained)
    messages = capsys.readouterr().err
    assert "step-000000072 is damaged" in messages and "resuming from step 60" in messages
    assert_same_state(trained, tmp_path / "sound")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"resnet_size": 34}, "--resnet_size=34 (the run has 18)"),
        ({"architecture": "standard"}, "--architecture=standard"),
        ({"batch_size": 4, "random_seed": 1}, "--batch_size=4"),
        ({"class_num": 9}, "--class_num=9"),
        ({"mode": "eval", "resnet_size": 50}, "has 18"),
        ({"mode": "eval", "eval_split": "test"}, "test does not exist"),
        ({"data_dir": "nowhere"}, "nowhere does not exist"),
    ],
)
def test_refusals_leave_the_folder_alone(trained, data, capsys, change, cause):
    before = contents(trained)
    assert command("train", **{"data_dir": data, "model_dir": trained} | change) == 1
    assert cause in capsys.readouterr().err and contents(trained) == before


def test_other_data_and_a_second_run_are_refused(trained, data):
    with pytest.raises(UserError, match="training data is not"):
        train(data_dir=data / "val", model_dir=trained)
    with ModelFolder(trained).locked(), pytest.raises(UserError, match="another run"):
        train(data_dir=data, model_dir=trained)


@pytest.mark.engines
def test_divergence_is_never_saved(data, tmp_path, engine):
    rising = {
        "warmup": 50,
        "lr_warmup": 1e-3,
        "lr_warmup_decay_step": 1,
        "lr_warmup_decay_factor": 1000,
    }
    with pytest.raises(DivergedError):
        train(data_dir=data / "train", model_dir=tmp_path, engine=engine, snapshot=1, **rising)
    saved = checkpoint(tmp_path).values | read_weights(tmp_path / "weights.safetensors")
    assert all(np.isfinite(value).all() for value in saved.values())


def test_a_failed_write_keeps_the_last_checkpoint(trained, data):
    def small_files_only():
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))

    process = start_training(
        popen={"preexec_fn": small_files_only}, data_dir=data, model_dir=trained, max_iter=73
    )
    messages = process.communicate(timeout=180)[1]
    assert process.returncode == 1 and "cannot write" in messages and "Traceback" not in messages
    assert checkpoint(trained).step == 72 and len(list((trained / "checkpoints").iterdir())) == 3
