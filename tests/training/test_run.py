import json
import os
import pty
import resource
import shutil
import signal

import numpy as np
import pytest
import tensorflow as tf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from polytag.data_processing.records.split import open_split
from polytag.settings.config import make_config
from polytag.support.errors import DivergedError, UserError
from polytag.tagger import mining
from polytag.training.engines.devices import choose_gpus
from polytag.training.hooks.base import Hook
from polytag.training.model_folder import ModelFolder, read_weights
from tests.helpers import (
    ROOT,
    checkpoint,
    command,
    contents,
    history,
    start_training,
    train,
    wait_for,
)

pytestmark = pytest.mark.usefixtures("tiny")


class StopAt(Hook):
    def __init__(self, step):
        self.step = step

    def after_step(self, run, result):
        if result.step == self.step:
            run.stop(interrupted=True)


def assert_same_state(first, second):
    one, two = checkpoint(first), checkpoint(second)
    assert one.step == two.step and one.values.keys() == two.values.keys()
    for name, value in one.values.items():
        assert np.array_equal(value, two.values[name]), name
    assert history(first) == history(second)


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
def test_summaries(trained):
    tags = EventAccumulator(str(trained / "logs" / "train")).Reload().Tags()
    assert {"loss", "cross_entropy", "learning_rate", "train_accuracy", "images_per_second"} <= set(
        tags["scalars"]
    )
    assert set(tags["histograms"]) == {
        "pos_count",
        "neg_count",
        "drawn",
        "pos_coef",
        "neg_coef",
        "loss_coef",
        "cell_loss",
    }
    assert len(tags["images"]) == 6
    assert len(EventAccumulator(str(trained / "logs" / "val")).Reload().Scalars("mAP")) == 12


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


def test_bad_starts_write_nothing(data, tmp_path):
    (tmp_path / "empty" / "train").mkdir(parents=True)
    (tmp_path / "hollow").mkdir()
    (tmp_path / "hollow" / "0.tfrecords").touch()
    for settings, cause in (
        ({"data_dir": tmp_path / "empty"}, "holds no"),
        ({"data_dir": tmp_path / "hollow"}, "is empty"),
        ({"class_num": 6}, "have 5 classes, but --class_num has 6"),
        ({"loss": "softmax"}, "one label per image"),
        ({"cpu_devices": 2, "batch_size": 3}, "multiple of 2"),
        ({"cpu_devices": 2, "xla": True, "sync_batch_norm": True}, "rules out"),
        ({"pretrain_ckpt": tmp_path / "absent"}, "does not exist"),
        ({"data_dir": data / "train", "keep_best": "mAP"}, "need a validation set"),
    ):
        with pytest.raises(UserError, match=cause):
            train(**{"data_dir": data, "model_dir": tmp_path / "model"} | settings)
    assert not (tmp_path / "model").exists()


def test_choice_of_gpus(capsys):
    assert choose_gpus(make_config({}), 3) == (0, 1, 2)
    assert choose_gpus(make_config({"num_gpus": 2}), 3) == (0, 1)
    assert choose_gpus(make_config({"num_gpus": 0}), 3) == ()
    assert choose_gpus(make_config({"visiable_gpu": "2,0"}), 3) == (2, 0)
    with pytest.raises(UserError, match="GPU 3 does not exist"):
        choose_gpus(make_config({"visiable_gpu": "3"}), 3)
    assert choose_gpus(make_config({"visiable_gpu": "0,1"}), 0) == ()
    assert "no GPU is present" in capsys.readouterr().err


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


def test_best_model_early_stop_and_several_validation_sets(data, tmp_path):
    settings = {
        "data_dir": data,
        "model_dir": tmp_path,
        "lr": 0,
        "batch_norm_decay": 1,
        "eval_split": "val,train",
    }
    assert train(**settings, keep_best="train/mAP", early_stop_patience=2).step == 18
    assert set(history(tmp_path)[-1]["validation"]) == {"val", "train"}
    assert json.loads((tmp_path / "metrics.json").read_text())["step"] == 6
    assert train(**settings).step == 18


def test_stop_file(trained, data):
    (trained / "STOP").touch()
    assert train(data_dir=data, model_dir=trained, epochs=99).interrupted
    assert checkpoint(trained).step == 73 and not (trained / "STOP").exists()


@pytest.mark.engines
def test_sigterm_saves_and_the_prompt_needs_a_terminal(data, tmp_path, engine):
    process = start_training(
        data_dir=data / "train",
        model_dir=tmp_path,
        engine=engine,
        epochs=1e5,
        snapshot=10**6,
        ask_continue=1000,
    )
    wait_for(lambda: (tmp_path / "history.json").exists() and len(history(tmp_path)) > 1, process)
    process.send_signal(signal.SIGTERM)
    messages = process.communicate(timeout=60)[1]
    assert process.returncode == 0
    assert f"stopped at step {checkpoint(tmp_path).step}: received SIGTERM" in messages


def test_the_prompt_times_out_to_yes_and_takes_no(data, tmp_path):
    ours, theirs = pty.openpty()
    terminal = {
        "stdin": theirs,
        "start_new_session": True,
        "preexec_fn": lambda: os.close(os.open(os.ttyname(0), os.O_RDWR)),
    }
    process = start_training(
        popen=terminal, data_dir=data / "train", model_dir=tmp_path, epochs=99, ask_continue=0.5
    )
    wait_for(lambda: (tmp_path / "history.json").exists() and len(history(tmp_path)) > 1, process)
    os.write(ours, b"n\n")
    messages = process.communicate(timeout=60)[1]
    os.close(ours), os.close(theirs)
    assert "Continue? [Y/n]" in messages and "the answer was no" in messages


def test_a_failed_write_keeps_the_last_checkpoint(trained, data):
    def small_files_only():
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))

    process = start_training(
        popen={"preexec_fn": small_files_only}, data_dir=data, model_dir=trained, max_iter=73
    )
    messages = process.communicate(timeout=180)[1]
    assert process.returncode == 1 and "cannot write" in messages and "Traceback" not in messages
    assert checkpoint(trained).step == 72 and len(list((trained / "checkpoints").iterdir())) == 3


@pytest.mark.engines
@pytest.mark.parametrize("devices", [1, 2])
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
def test_mlimages_pretraining_command(real_data, tmp_path, engine):
    line = (ROOT / "tests/reference/mlimages_flags.txt").read_text().splitlines()[-1]
    ours = {
        "data_dir": real_data / "mlimages/records",
        "model_dir": tmp_path,
        "max_iter": 2,
        "engine": engine,
    }
    assert command("train", *line[2:].split(), **ours) == 0
    values = checkpoint(tmp_path).values
    assert values["global_step"] == 2 and values["loss/pos_count"].shape == (11166,)
    assert "stages_2_block_22/conv3_b2/conv2d/kernel" in values


def test_doctor(capsys):
    assert command("doctor") == 0
    assert "2 logical CPU devices" in (printed := capsys.readouterr().out) and "OK" in printed


@pytest.mark.parametrize(
    ("settings", "warned"), [({}, True), ({"batch_size": 2}, False), ({"loss": "bce"}, False)]
)
def test_the_adaptive_loss_warns_of_classes_in_every_batch(
    data, tmp_path, capsys, settings, warned
):
    train(data_dir=data, model_dir=tmp_path, max_iter=1, **settings)
    assert ("in nearly every batch" in capsys.readouterr().err) == warned
