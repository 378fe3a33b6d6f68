"""The two engines that run a model function, and the choice between them."""

import logging
from collections.abc import Sequence

import tensorflow as tf

from polytag.settings.config import TrainingConfig
from polytag.support.console import log
from polytag.support.errors import UserError
from polytag.training.cluster import Cluster
from polytag.training.engines.base import Engine
from polytag.training.engines.devices import Devices, set_up_devices
from polytag.training.engines.estimator import EstimatorEngine
from polytag.training.engines.native import NativeEngine


def has_estimator() -> bool:
    return hasattr(tf, "estimator")


def choose_engine(config: TrainingConfig, previous: str = "", lacking: Sequence[str] = ()) -> str:
    """`previous` is the model folder's engine; `lacking` names what only the native one can do."""
    if config.engine == "estimator":
        if lacking:
            raise UserError(f"{', '.join(lacking)} needs --engine=native")
        if not has_estimator():
            raise UserError(
                f"TensorFlow {tf.__version__} has no tf.estimator. Use --engine=native, or install "
                'TensorFlow 2.15 under Python 3.10 or 3.11 with: pip install ".[estimator]"'
            )
    if config.engine != "auto":
        return config.engine
    return "estimator" if has_estimator() and not lacking and previous != "native" else "native"


def make_engine(name: str, devices: Devices, cluster: Cluster) -> Engine:
    return (EstimatorEngine if name == "estimator" else NativeEngine)(devices, cluster)


def start_engine(
    config: TrainingConfig, cluster: Cluster, previous: str = "", lacking: Sequence[str] = ()
) -> Engine:
    """Sets up the devices, and on them the engine that `choose_engine` names."""
    if not cluster.is_chief:
        log.setLevel(logging.WARNING)
    devices = set_up_devices(config)
    if cluster.workers > 1 and devices.cpus > 1:
        raise UserError("--cpu_devices is for one machine; each worker uses one CPU device")
    name = choose_engine(config, previous, lacking)
    machines = f" of each of {cluster.workers} machines" if cluster.workers > 1 else ""
    log.info("engine: %s, on %s%s", name, devices, machines)
    return make_engine(name, devices, cluster)
