import json
import os
import pty
import signal

import pytest

from tests.helpers import (
    checkpoint,
    history,
    start_training,
    train,
    wait_for,
)

pytestmark = pytest.mark.usefixtures("tiny")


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
