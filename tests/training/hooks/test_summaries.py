import io
import resource
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from tests.helpers import free_ports, history, start_training, train, wait_for

pytestmark = pytest.mark.usefixtures("tiny")


def events(folder):
    return EventAccumulator(str(folder), tensor_size_guidance={"scalars": 0}).Reload()


def logged(found, tag):
    return [(event.step, tf.make_ndarray(event.tensor_proto)) for event in found.Tensors(tag)]


@pytest.mark.engines
def test_summaries(trained):
    found = events(trained / "logs/train")
    scalars, histograms, images = map(found.PluginTagToContent, ("scalars", "histograms", "images"))
    assert {"loss", "cross_entropy", "learning_rate", "train_accuracy", "images_per_second"} <= set(
        scalars
    )
    assert set(histograms) == {
        "pos_count",
        "neg_count",
        "drawn",
        "pos_coef",
        "neg_coef",
        "loss_coef",
        "cell_loss",
    }
    assert logged(found, "cell_loss")[-1][1][:, 2].sum() == 8 * 5
    assert set(images) == {f"images/{number}" for number in range(6)}
    assert Image.open(io.BytesIO(logged(found, "images/0")[-1][1][2])).size == (16, 16)
    for name in ("mAP", "CF1@5"):
        expected = [(line["step"], line["validation"]["val"][name]) for line in history(trained)]
        np.testing.assert_allclose(logged(events(trained / "logs/val"), name), expected, rtol=1e-6)


@pytest.mark.engines
def test_steps_that_a_resume_repeats_are_shown_once(trained, data):
    shutil.rmtree(trained / "checkpoints/step-000000072")
    (written,) = (trained / "logs/train").iterdir()
    written.rename(written.with_name("events.out.tfevents.0"))  # Files are read in name order.
    train(data_dir=data, model_dir=trained)
    steps = [step for step, _ in logged(events(trained / "logs/train"), "loss")]
    assert steps == list(range(1, 73))


def test_tensorboard_serves_scalars_histograms_and_images(trained):
    import urllib3

    (port,) = free_ports(1)
    arguments = [
        "--logdir",
        trained,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--load_fast",
        "false",
    ]
    board = subprocess.Popen(
        [sys.executable, "-m", "tensorboard.main", *arguments], stderr=subprocess.DEVNULL
    )

    def has(plugin, tag):
        try:
            return (
                tag
                in urllib3.request(
                    "GET", f"http://127.0.0.1:{port}/data/plugin/{plugin}/tags", retries=False
                ).data
            )
        except urllib3.exceptions.HTTPError:
            return False

    try:
        wait_for(
            lambda: (
                has("scalars", b"mAP")
                and has("histograms", b"pos_count")
                and has("images", b"images/5")
            ),
            board,
            seconds=90,
        )
    finally:
        board.kill()


def test_a_failed_write_names_the_log_folder(data, tmp_path):
    def small_files_only():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    process = start_training(
        popen={"preexec_fn": small_files_only}, data_dir=data, model_dir=tmp_path, max_iter=9
    )
    last_line = process.communicate(timeout=180)[1].splitlines()[-1]
    assert last_line.startswith(f"error: cannot write to {tmp_path}/logs/train"), last_line
    assert "too large" in last_line
