"""Trains the student's head on stored features first, while its backbone stays as it is.

A rare tag needs dozens of passes, which the whole network has no time for. A head that is already
good also spares the backbone the gradients of a random one (Kumar et al. 2022).
"""

import dataclasses
from pathlib import Path

import numpy as np

from polytag.data_processing.pipeline.user_data import ArrayInput
from polytag.support.arrays import evenly
from polytag.support.console import quietly
from polytag.tagger.fit.distillation.student import StudentModelFn, starting_head, wanted_outputs
from polytag.tagger.fit.distillation.transfer_set import ImagesWithTargets
from polytag.tagger.fit.side_run import SideRun, lone_engine, side_config
from polytag.tagger.inference.frozen_features import FrozenFeatures
from polytag.tagger.model.trained_model import TrainedModel
from polytag.training.engines.base import Engine
from polytag.training.engines.failures import explained_failures

_MOST_IMAGES, _MOST_CELLS = 8000, 20_000_000
_BATCH, _RATE, _WEIGHT_DECAY = 128, 4e-3, 0.3
_EPOCHS, _FEWEST_STEPS, _MOST_STEPS = 80, 200, 2000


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
    targets = wanted_outputs(student, transfer.targets[rows])
    engine = lone_engine(engine.name, engine.devices, engine.cluster.workers)
    batch = min(_BATCH, len(rows))
    steps = min(max(_FEWEST_STEPS, _EPOCHS * len(rows) // batch), _MOST_STEPS)
    numbers = {"lr": _RATE, "head_lr": _RATE, "max_iter": steps, "snapshot": steps}
    numbers |= {"weight_decay": _WEIGHT_DECAY, "random_seed": student.config.random_seed}
    config = side_config(folder, len(rows), engine.replicas, batch, **numbers)
    model_fn = StudentModelFn.of(student, transfer.targets)
    model_fn = dataclasses.replace(model_fn, config=config, widths=frozen.widths)
    source, start = ArrayInput((means, targets)), starting_head(student, transfer.targets)
    head = SideRun("the student's head", config, source, start).train(
        engine, model_fn, source.training
    )
    return dataclasses.replace(student, weights=student.weights | head)
