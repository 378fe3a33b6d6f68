import subprocess
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.helpers import free_ports, wait_for

pytestmark = pytest.mark.usefixtures("tiny")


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
