"""The start of any training run: devices, engine, the folder's lock and its description."""

import contextlib
import dataclasses
import logging
import shlex
from dataclasses import dataclass
from typing import Any

from polytag.flags import OPTIONS
from polytag.settings.checks import check_resolved, native_only
from polytag.settings.config import Config
from polytag.settings.inheritance import inherit
from polytag.support.console import log
from polytag.support.errors import UserError
from polytag.training.cluster import Cluster
from polytag.training.controller import Run, Task
from polytag.training.engines import choose_engine, make_engine
from polytag.training.engines.base import Engine
from polytag.training.engines.devices import set_up_devices
from polytag.training.model_folder import ModelFolder
from polytag.training.resume import previous_run

_ALWAYS_SHOWN = ("batch_size", "max_iter", "lr", "warmup", "weight_decay")


def _print_derived(config: Config) -> None:
    values = config.values()
    unused: tuple[str, ...] = ("lr_warmup", "lr_decay_step")
    if config.lr_schedule == "piecewise":
        unused = ("lr_min",)
    unused += ("head_lr",) if config.head_lr == config.lr else ()
    unused += () if config.vpl else ("vpl",)
    derived = [
        f"--{name}={value:.4g}" if isinstance(value, float) else f"--{name}={value}"
        for name, value in values.items()
        if name not in config.given
        and not name.startswith(unused)
        and (name in _ALWAYS_SHOWN or value != OPTIONS[name].default)
    ]
    log.info("values for unset flags: %s", " ".join(derived))


@dataclass
class Launch:
    """Nothing is written before `run`, so every refusal leaves the folder as it was."""

    config: Config
    folder: ModelFolder
    previous: dict[str, Any] | None
    engine: Engine

    @classmethod
    def prepare(cls, config: Config, needs_native: str = "") -> "Launch":
        cluster, folder = Cluster.from_environment(), ModelFolder(config.model_dir)
        if not cluster.is_chief:
            log.setLevel(logging.WARNING)
        if previous := previous_run(folder):
            config = inherit(config, previous)
        devices = set_up_devices(config)
        if cluster.workers > 1 and devices.cpus > 1:
            raise UserError("--cpu_devices is for one machine; each worker uses one CPU device")
        wants_nchw = config.data_format in ("NCHW", "channels_first")
        if wants_nchw and not devices.gpus:
            log.info("--data_format=%s has no effect on a CPU, which uses NHWC", config.data_format)
        config = dataclasses.replace(
            config, data_format="NCHW" if wants_nchw and devices.gpus else "NHWC"
        )
        name = choose_engine(
            config,
            (previous or {}).get("engine", ""),
            [*native_only(config, cluster.workers), *filter(None, [needs_native])],
        )
        machines = f" of each of {cluster.workers} machines" if cluster.workers > 1 else ""
        log.info("engine: %s, on %s%s", name, devices, machines)
        return cls(config, folder, previous, make_engine(name, devices, cluster))

    def run(self, task: Task, config: Config, data: str, description: dict[str, Any]) -> Run:
        """Trains with the resolved `config`. `data` is a digest of the training set."""
        check_resolved(config, self.engine.replicas)
        if (config.keep_best or config.early_stop_patience) and not task.validate:
            raise UserError("--keep_best and --early_stop_patience need a validation set")
        if self.previous and self.previous.get("data") != data:
            raise UserError(
                f"the training data is not what {self.folder.path} was trained on. Use a new "
                f"--model_dir, with --pretrain_ckpt={self.folder.path} to keep the weights"
            )
        _print_derived(config)
        run = Run(task, config.general(), self.engine, self.folder)
        with self.folder.locked() if run.is_chief else contextlib.nullcontext():
            run.restore()
            if run.is_chief:
                settings = {"flags": config.values(), "given": config.explicit()}
                head = {"engine": self.engine.name, "data": data}
                self.folder.write_description(head | settings | description)
                board = shlex.quote(config.log_dir or str(self.folder.path))
                log.info("watch with: tensorboard --logdir %s", board)
            run.train()
        return run
