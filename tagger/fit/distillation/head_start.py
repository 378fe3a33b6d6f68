"""Trains the student's head on stored features first, while its backbone stays as it is.

A rare tag needs dozens of passes, which the whole network has no time for. A head that is already
good also spares the backbone the gradients of a random one (Kumar et al. 2022).
"""

import dataclasses
import math
from pathlib import Path

import numpy as np

from polytag.data_processing.pipeline.user_data import ArrayInput
from polytag.settings.config import make_config
from polytag.settings.defaults import for_any_model
from polytag.support.arrays import evenly
from polytag.support.console import quietly
from polytag.tagger.fit.distillation.student import StudentModelFn, starting_head
from polytag.tagger.fit.distillation.transfer_set import OUTPUTS, ImagesWithTargets
from polytag.tagger.fit.side_run import SideRun, lone_engine
from polytag.tagger.inference.frozen_features import FrozenFeatures
from polytag.tagger.model.trained_model import TrainedModel
from polytag.training.engines.base import Engine
from polytag.training.engines.failures import explained_failures

_MOST_IMAGES, _MOST_CELLS = 8000, 20_000_000
_BATCH, _RATE, _EPOCHS, _FEWEST_STEPS = 128, 2e-3, 30, 200


def with_trained_head(
    student: TrainedModel, transfer: ImagesWithTargets, engine: Engine, folder: Path
) -> TrainedModel:
    """The weights that it adds include those of the loss. A killed run continues in `folder`."""
    most = min(_MOST_IMAGES, _MOST_CELLS // student.config.class_num)
    rows = evenly(np.arange(len(transfer.images)), most)
    frozen = FrozenFeatures(student, engine.devices)
    with explained_failures(student.config.model_dir, [transfer.images]), quietly():
        copies = dataclasses.replace(transfer.images, scanned=None)  # Cached by their own pixels.
        means = frozen.of(copies.subset(rows))[0]
    frozen.unload()
    targets = {name: transfer.targets[name][rows].astype(np.float32) for name in OUTPUTS}
    engine = lone_engine(engine.name, engine.devices, engine.cluster.workers)
    batch = engine.replicas * math.ceil(min(_BATCH, len(rows)) / engine.replicas)
    steps = max(_FEWEST_STEPS, _EPOCHS * len(rows) // batch)
    settings = {"model_dir": str(folder), "optimizer": "adamw", "lr_schedule": "cosine"}
    numbers = {"lr": _RATE, "head_lr": _RATE, "batch_size": batch, "max_iter": steps}
    numbers |= {"snapshot": steps, "log_interval": steps, "random_seed": student.config.random_seed}
    config = for_any_model(make_config(settings | numbers), len(rows), engine.replicas)
    model_fn = StudentModelFn.of(student, transfer.targets)
    model_fn = dataclasses.replace(model_fn, config=config, widths=frozen.widths)
    source, start = ArrayInput((means, targets)), starting_head(student, transfer.targets)
    head = SideRun("the student's head", config, source, start).train(
        engine, model_fn, source.training
    )
    return dataclasses.replace(student, weights=student.weights | head)
