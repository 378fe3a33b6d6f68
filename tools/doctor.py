"""Prints versions and devices, trains a few steps on all devices, and compares with one CPU device.

Without a GPU it checks two logical CPU devices. The exit status is 1 if the results differ.
"""

import dataclasses
import importlib.metadata
import platform
import sys
from collections.abc import Sequence

import numpy as np
from absl import flags as absl_flags

from polytag import flags
from polytag.settings.checks import checked_config, native_only
from polytag.settings.config import Config, make_config
from polytag.support import cli
from polytag.support.errors import UserError
from polytag.support.process import cores, load_tensorflow

_BORROWED = ("engine", "visiable_gpu", "num_gpus", "precision", "data_format")
_PACKAGES = ("tensorflow", "tensorflow-estimator", "keras", "numpy", "tensorboard", "Pillow")
_STEPS, _CLASSES, _SIZE, _IMAGES_PER_DEVICE = 3, 20, 64, 8
# GPUs multiply float32 with a shorter mantissa (TF32), so they never agree exactly.
_TOLERANCE = {"float32": 0.01, "bfloat16": 0.03, "float16": 0.03}


def _print_versions() -> None:
    print(f"Python {platform.python_version()} on {platform.platform()}, {cores()} cores")
    for name in _PACKAGES:
        try:
            print(f"  {name} {importlib.metadata.version(name)}")
        except importlib.metadata.PackageNotFoundError:
            print(f"  {name}: not installed")


def _compare(asked: Config) -> None:
    import tensorflow as tf

    from polytag.losses.adaptive import NEG_COUNT, POS_COUNT
    from polytag.tagger import defaults
    from polytag.tagger.step_recorder import StepRecorder
    from polytag.tagger.trained_model import untrained_model
    from polytag.training.cluster import Cluster
    from polytag.training.engines import choose_engine, make_engine
    from polytag.training.engines.devices import Devices, gpu_advice, set_up_devices

    devices = set_up_devices(dataclasses.replace(asked, cpu_devices=2).general())
    for number, gpu in enumerate(tf.config.list_physical_devices("GPU")):
        details = tf.config.experimental.get_device_details(gpu)
        print(f"GPU {number}: {details.get('device_name', gpu.name)}")
    if not devices.gpus:
        print(f"No GPU is in use. {gpu_advice()}".strip())
    name, batch = (
        choose_engine(asked.general(), lacking=native_only(asked, 1)),
        _IMAGES_PER_DEVICE * len(devices.names),
    )
    settings = {"resnet_size": 18, "class_num": _CLASSES, "batch_size": batch, "lr": 1e-4}
    plain = make_config(settings | {"sync_batch_norm": True, "max_iter": _STEPS})
    plain = defaults.for_length(plain, batch * _STEPS, 1)
    nchw = devices.gpus and asked.data_format in ("NCHW", "channels_first")
    tested = dataclasses.replace(
        plain, precision=asked.precision, data_format="NCHW" if nchw else "NHWC"
    )
    random = np.random.RandomState(0)
    images = random.randint(0, 256, (_STEPS, batch, _SIZE, _SIZE, 3), np.uint8)
    batches = list(
        zip(images, (random.rand(_STEPS, batch, _CLASSES) < 0.1).astype(np.float32), strict=True)
    )

    trials = []
    for where, config, device in ((devices, tested, None), (Devices(), plain, "/device:CPU:0")):
        engine = make_engine(name, where, Cluster())
        with tf.device(device):
            trials.append(
                StepRecorder(batches).run(engine, untrained_model(config).model_fn, config)
            )
        print(f"{name} engine on {where}: losses", ", ".join(f"{x:.5f}" for x in trials[-1].losses))
    gap = np.abs(np.divide(trials[0].losses, trials[1].losses) - 1).max()
    counters = [np.concatenate([t.variables[POS_COUNT], t.variables[NEG_COUNT]]) for t in trials]
    if not np.array_equal(counters[0], counters[1]):
        raise UserError("the loss's counters differ between the devices and one CPU device")
    if not gap <= _TOLERANCE[asked.precision]:
        raise UserError(
            f"the losses differ by {gap:.2%}; up to {_TOLERANCE[asked.precision]:.0%} is normal"
        )
    print(f"OK: the counters are equal and the losses agree within {gap:.4%}")


def main(argv: Sequence[str]) -> None:
    values = absl_flags.FlagValues()
    flags.define(values, _BORROWED)
    cli.parse(values, argv, __doc__)
    config = checked_config(flags.given(values))
    _print_versions()
    load_tensorflow()
    _compare(config)


if __name__ == "__main__":
    sys.exit(cli.run(main))
