"""Checks this machine, and says how to train fastest on it.

It trains a few steps on all devices, or on two logical CPU devices, and compares with one CPU
device; the exit status is 1 if the results differ. Then it times the step, the input and the
all-reduce apart. With TF_CONFIG, start it on every machine: the all-reduce then spans them.
"""

import dataclasses
import importlib.metadata
import platform
import sys
from collections.abc import Sequence

from absl import flags as absl_flags

from polytag import flags
from polytag.settings.checks import checked_config
from polytag.settings.config import Config
from polytag.support import cli
from polytag.support.files import existing_location
from polytag.support.process import cores, load_tensorflow
from polytag.training.cluster import Cluster

_BORROWED = {
    **dict.fromkeys(("engine", "visiable_gpu", "num_gpus", "precision", "data_format"), ""),
    **dict.fromkeys(("architecture", "augment", "augment_on"), ""),
    "data_dir": "The records whose input is timed. Unset: made-up photos.",
    "resnet_size": "The depth that is timed. Unset: 50 on GPUs, else 18.",
    "image_size": "The side that is timed. Unset: 224 on GPUs, else 64.",
    "class_num": "The classes that are timed. Unset: those of --data_dir, else 1000.",
}
_PACKAGES = ("tensorflow", "tensorflow-estimator", "keras", "numpy", "tensorboard", "Pillow")


def _print_versions() -> None:
    print(f"Python {platform.python_version()} on {platform.platform()}, {cores()} cores")
    for name in _PACKAGES:
        try:
            print(f"  {name} {importlib.metadata.version(name)}")
        except importlib.metadata.PackageNotFoundError:
            print(f"  {name}: not installed")


def _examine(asked: Config) -> None:
    import tensorflow as tf

    from polytag.tagger.doctor import diagnosis
    from polytag.training.engines.devices import gpu_advice, set_up_devices

    cluster = Cluster.from_environment()
    logical = 2 if cluster.workers == 1 else 1
    devices = set_up_devices(dataclasses.replace(asked, cpu_devices=logical).general())
    for number, gpu in enumerate(tf.config.list_physical_devices("GPU")):
        details = tf.config.experimental.get_device_details(gpu)
        print(f"GPU {number}: {details.get('device_name', gpu.name)}")
    if not devices.gpus:
        print(f"No GPU is in use. {gpu_advice()}".strip())
    all_reduce = diagnosis.time_all_reduce(asked, devices, cluster)
    diagnosis.compare_with_one_cpu(asked, devices)
    diagnosis.report_speeds(asked, devices, cluster.workers, all_reduce)


def main(argv: Sequence[str]) -> None:
    values = absl_flags.FlagValues()
    flags.define(values, _BORROWED)
    for name, about in _BORROWED.items():
        values[name].help = about or values[name].help
    cli.parse(values, argv, __doc__)
    config = checked_config(flags.given(values))
    if values.data_dir:
        existing_location(config.data_dir, "--data_dir")
    _print_versions()
    load_tensorflow()
    _examine(config)


if __name__ == "__main__":
    sys.exit(cli.run(main))
