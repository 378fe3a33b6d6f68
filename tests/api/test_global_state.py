"""Run as a program, this is a host that uses the Python API and prints what has changed."""

import csv
import ctypes
import json
import logging
import multiprocessing
import os
import random
import re
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

pytestmark = [pytest.mark.engines, pytest.mark.slow]


def settings():
    from PIL import Image

    loggers = [logging.getLogger(name) for name in ("", "polytag", "tensorflow", "absl")]
    return {
        "logging": [(each.level, each.propagate, list(each.handlers)) for each in loggers],
        "warnings": list(warnings.filters),
        "limits": (Image.MAX_IMAGE_PIXELS, csv.field_size_limit()),
        "environment": dict(os.environ),
        "signals": [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)],
        "start method": multiprocessing.get_start_method(allow_none=True),
    }


def host(folder):
    import keras
    import numpy as np
    import tensorflow as tf

    def draws():
        initial = keras.initializers.RandomNormal()([1])
        return [random.random(), np.random.rand(), float(tf.random.normal([])), float(initial[0])]

    class Terminate:
        def __init__(self, step):
            self.step = step

        def __getattr__(self, event):
            return lambda run, *_: run.step == self.step and os.kill(os.getpid(), signal.SIGTERM)

    def model_fn(features, labels, mode, params):
        logits = params.part("dense", lambda: keras.layers.Dense(2))(features)
        return polytag.Spec(logits, "bce", train_hooks=[Terminate(3)])

    signal.signal(signal.SIGTERM, lambda *_: sys.exit("the host's handler ran"))
    keras.utils.set_random_seed(7)
    undisturbed = [draws(), draws()]
    keras.utils.set_random_seed(7)
    drawn, before = [draws()], settings()

    import polytag

    data = (np.eye(4), np.eye(4)[:, :2])
    polytag.convert_arrays(np.zeros((2, 4, 4), np.uint8), [0, 1], folder / "data/train")
    polytag.train(model_fn, data, model_dir=folder / "model", batch_size=2, epochs=9)
    polytag.evaluate(model_fn, data, model_dir=folder / "model")
    polytag.predict(model_fn, data[0], model_dir=folder / "model")
    with pytest.raises(polytag.UserError):
        polytag.train(model_fn, "absent", model_dir=folder / "other")
    labels, images = [["a"], ["b"], ["a", "b"]], np.random.default_rng(0).random((3, 8, 8, 3))
    tiny = Path(__file__).parents[1] / "reference/transformers/dinov2_swiglu"
    tagger = polytag.fit(
        labels, images, model_dir=folder / "fit", pretrain_ckpt=tiny, precision="float32"
    )
    tagger.evaluate(labels, images), tagger.calibrate(), tagger.export(folder / "export")
    changed = {name: repr(value) for name, value in settings().items() if value != before[name]}
    print(json.dumps(changed | ({} if [*drawn, draws()] == undisturbed else {"seeds": ""})))


def python(*arguments):
    root = Path(__file__).parents[2]
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("TF_", "MALLOC_"))}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=root, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done


def test_the_host_is_left_as_it_was_and_sigterm_still_saves(tmp_path):
    done = python("-m", "tests.api.test_global_state", tmp_path)
    assert json.loads(done.stdout) == {}
    stopped = int(re.search(r"stopped at step ([34]): received SIGTERM", done.stderr)[1])
    assert (tmp_path / f"model/checkpoints/step-{stopped:09d}").is_dir()


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc 2.33")
@pytest.mark.parametrize(
    ("line", "tuned"),
    [
        ("polytag.train", False),
        ("from polytag.support import process; process.load_tensorflow()", True),
    ],
)
def test_only_commands_tune_the_allocator_and_the_environment(line, tuned):
    script = f"""
import ctypes, os, polytag
{line}
class Info(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]
libc = ctypes.CDLL(None)
libc.mallinfo2.restype = Info
before = libc.mallinfo2().counts[3]  # The number of blocks that are mapped on their own.
block = bytes(1 << 28)
print(libc.mallinfo2().counts[3] == before, os.environ.get("TF_CPP_MIN_LOG_LEVEL") == "3")
"""
    assert python("-c", script).stdout.split() == [str(tuned)] * 2


def test_arrays_above_the_hosts_pixel_limit_still_convert(tmp_path, monkeypatch):
    import numpy as np
    from PIL import Image

    import polytag

    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    polytag.convert_arrays(np.zeros((2, 9, 9), np.uint8), [0, 1], tmp_path / "train")
    assert json.loads((tmp_path / "train/manifest.json").read_text())["images"] == 2
    assert Image.MAX_IMAGE_PIXELS == 10


if __name__ == "__main__":
    host(Path(sys.argv[1]))
