"""A short run of the trainer within a larger job. It resumes, and shows only a progress bar."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from polytag.data_processing.records.identity import Identified
from polytag.settings.config import Config, make_config
from polytag.settings.defaults import for_any_model
from polytag.support.arrays import Arrays
from polytag.support.console import progress, quietly
from polytag.training.cluster import Cluster
from polytag.training.controller import Controller
from polytag.training.engines import make_engine
from polytag.training.engines.base import Engine
from polytag.training.engines.devices import Devices
from polytag.training.engines.runner import InputFn
from polytag.training.hooks.base import Hook, StepResult
from polytag.training.run import Run
from polytag.training.step.model_fn import ModelFn
from polytag.training.variable_names import model_weights


@dataclass
class _Bar(Hook):
    title: str

    def begin(self, run: Run) -> None:
        total = run.config.max_iter
        self._bar = progress(total=total, initial=run.step, desc=self.title, unit="step")

    def after_step(self, run: Run, result: StepResult) -> None:
        self._bar.update()

    def end(self, run: Run) -> None:
        self._bar.close()


def lone_engine(name: str, devices: Devices, workers: int) -> Engine:
    """In a cluster it takes one GPU, since sums among several would clash with the cluster's."""
    return make_engine(name, Devices(devices.gpus[:1]) if workers > 1 else devices, Cluster())


def side_config(folder: Path, rows: int, replicas: int, batch: int, **numbers: float) -> Config:
    """Returns that of AdamW on a cosine. `numbers` are flags, and need `lr` and `max_iter`."""
    settings = {"model_dir": str(folder), "optimizer": "adamw", "lr_schedule": "cosine"}
    numbers |= {"batch_size": replicas * math.ceil(batch / replicas), "max_to_keep": 1}
    numbers |= {"log_interval": numbers["max_iter"]}
    return for_any_model(make_config(settings | numbers), rows, replicas)


class SideRun(NamedTuple):
    title: str
    config: Config
    data: Identified
    start: Arrays

    def train(self, engine: Engine, model_fn: ModelFn, input_fn: InputFn) -> Arrays:
        """Returns all variables but the optimizer's. Raises KeyboardInterrupt if it is stopped."""
        general, description = self.config.general(), self.config.description()
        controller = Controller(general, Cluster(), self.data, description, self.start.copy)
        controller.progress = _Bar(self.title)
        with quietly(every_thread=True):  # It would tell of a folder that soon goes.
            run = engine.train(model_fn, input_fn, controller)
        if run.interrupted:
            raise KeyboardInterrupt
        found = run.variables.read(model_weights(run.variables.names()))
        return {name: np.array(value) for name, value in found.items()}
