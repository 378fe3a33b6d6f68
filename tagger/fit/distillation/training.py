"""Trains the student with the trainer, for as many steps as the time allows.

The rate must have decayed when the time is up. So the warm-up, whose rates do not depend on the
run's length, is timed, and the run goes on with the length that follows from that. The length is
stored, which makes a resumed run exact, and changes again only if the machine's speed does.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import numpy as np

from polytag.data_processing.pipeline.input_fn import RecordInput
from polytag.data_processing.records.split import Split
from polytag.settings.checks import check_resolved
from polytag.settings.defaults import default_batch_size, for_any_model
from polytag.tagger.fit.budget import Budget
from polytag.tagger.fit.distillation.student import (
    StudentModelFn,
    student_input,
    with_rates,
)
from polytag.tagger.fit.distillation.transfer_set import HELD_OUT, TRAINING, ImagesWithTargets
from polytag.tagger.model.trained_model import TrainedModel
from polytag.tagger.train.validation import Validator
from polytag.training.controller import Controller
from polytag.training.engines.base import Engine
from polytag.training.engines.failures import explained_failures
from polytag.training.hooks.base import StepResult
from polytag.training.hooks.monitors import WARM_UP_STEPS, Progress
from polytag.training.model_folder import ModelFolder
from polytag.training.run import Run
from polytag.training.team import Team

WARM_UP = 100  # In steps.
_MOST_EPOCHS, _ENOUGH_STEPS = 100, 2000  # With time to spare, a run takes the longer of these.
_TIMED_STEPS, _FEWEST_TIMED = 500, 20
# The length is set anew if the run would end later or earlier by these shares of `--minutes`.
_MOST_LATE, _MOST_EARLY = 0.02, 0.1
_MADE_UP = 0.15  # A run may be late by this share of the time left, which it can still make up.
_VALIDATIONS, _SNAPSHOT = 4, 250


class StoredSets(NamedTuple):
    """Says where the workers find the photos and the teacher's outputs."""

    folder: Path
    digests: dict[str, str]
    has_labels: bool  # Whether the held-out photos do.

    def read(self, name: str, classes: int) -> ImagesWithTargets:
        return ImagesWithTargets.read(self.folder, name, self.digests[name], classes)


class Pace(Progress):
    """Stops a run whose length does not fit the time, and leaves a better one in `steps`."""

    def __init__(self, budget: Budget, reserve: float, most: int, is_planned: bool) -> None:
        self._budget, self._reserve = budget, reserve
        self._most, self._is_planned = most, is_planned
        self._launched, self._start_up = budget.used, 0.0
        self._times: collections.deque[float] = collections.deque(maxlen=_TIMED_STEPS)
        self._seen = self.steps = 0

    def fitting_steps(self, step: int, length: int) -> int:
        """Is told of each step. Returns the length to go on with, or 0 to keep this one."""
        now, self._seen = self._budget.used, self._seen + 1
        self._start_up = self._start_up or now - self._launched
        self._times.extend([now] if self._seen > WARM_UP_STEPS else [])
        left = self._budget.left - self._reserve
        if len(self._times) < _FEWEST_TIMED or (step < WARM_UP and left > 0):
            return 0
        each = (now - self._times[0]) / (len(self._times) - 1)
        fitting = min(self._most, step + max(0, int((left - self._start_up) / each)))
        late = (length - step) * each - left
        if not self._is_planned:
            self._is_planned = True
            return fitting if fitting > length or late > 0 else 0
        if len(self._times) < _TIMED_STEPS and left > 0:  # A slow moment is not to change the plan.
            return 0
        seconds = self._budget.seconds
        is_late = late > _MOST_LATE * seconds + _MADE_UP * max(0, left) + self._start_up
        is_early = (fitting - length) * each > _MOST_EARLY * seconds
        return fitting if is_late or is_early else 0

    def after_step(self, run: Run, result: StepResult) -> None:
        super().after_step(run, result)
        if not self.steps and (steps := self.fitting_steps(result.step, run.config.max_iter)):
            self.steps = steps
            run.stop(f"there is time for {steps:,} steps in all")


def _train(
    team: Team,
    student: TrainedModel,
    stored: StoredSets,
    engine: Engine | None = None,
    pace: Pace | None = None,
) -> Run:
    """Every worker calls it. Only the chief gives the last two arguments."""
    engine, config = engine or team.engine, student.config
    assert engine
    transfer = stored.read(TRAINING, config.class_num)
    held_out = (
        {HELD_OUT: stored.read(HELD_OUT, config.class_num).images} if stored.has_labels else {}
    )

    def records(split: Split) -> RecordInput:
        on_device = config.augments_on_device(bool(engine.devices.gpus))
        how = config.augment, config.min_crop_area, config.random_seed
        return RecordInput(split, student.preprocessing, *how, augments_on_device=on_device)

    validator = Validator(student, engine, held_out, records)
    controller = Controller(
        config.general(),
        engine.cluster,
        transfer.images,
        config.description(),
        student.weights.copy,
        validate=validator.validate if held_out else None,
        assist_validation=validator.assist,
        validation_sets=held_out,
        progress=pace or Progress(),
    )
    input_fn = functools.partial(student_input, student, records(transfer.images), transfer.targets)
    with explained_failures(config.model_dir, [transfer.images], team.workers > 1):
        run = engine.train(StudentModelFn.of(student, transfer.targets), input_fn, controller)
    engine.release()
    # To the other workers, a new length looks like an interruption. The chief tells them apart.
    is_over = np.array([run.is_chief and run.interrupted], float)
    if (team.sum(is_over) if team.workers > 1 else is_over).any():
        raise KeyboardInterrupt
    return run


def _with_length(student: TrainedModel, images: int, replicas: int, steps: int) -> TrainedModel:
    """Fills in the remaining flags. The user's own length wins over `steps`."""
    config = student.config
    config = with_rates(
        config.with_defaults(batch_size=default_batch_size(config, images, replicas))
    )
    if not config.given & {"max_iter", "epochs"}:
        steps = steps or max(_ENOUGH_STEPS, _MOST_EPOCHS * images // config.batch_size)
        config = dataclasses.replace(config, max_iter=steps, warmup=WARM_UP)
        config = dataclasses.replace(config, given=config.given | {"max_iter", "warmup"})
    config = for_any_model(config, images, replicas)
    interval = -(-config.max_iter // _VALIDATIONS)
    config = config.with_defaults(test_interval=interval, snapshot=_SNAPSHOT, log_interval=20)
    check_resolved(config, replicas)
    return dataclasses.replace(student, config=config)


def train(
    team: Team,
    engine: Engine,
    student: TrainedModel,
    stored: StoredSets,
    timing: tuple[Budget, float],
    steps: int,
    keep_steps: Callable[[int], None],
) -> TrainedModel:
    """Returns the trained student. `steps` is the length that an earlier launch has kept, or 0.

    `timing` has the budget, and the seconds that must be left of it.
    """
    images = len(stored.read(TRAINING, student.config.class_num).images)
    is_timed = not student.config.given & {"max_iter", "epochs"}
    most = _with_length(student, images, engine.replicas, 0).config.max_iter
    while True:
        model = _with_length(student, images, engine.replicas, steps)
        pace = Pace(*timing, most, is_planned=bool(steps)) if is_timed else None
        with team.together(_train, model, stored) if team.workers > 1 else nullcontext():
            run = _train(team, model, stored, engine, pace)
        if not (pace and pace.steps):
            break
        keep_steps(steps := pace.steps)
    weights = ModelFolder(model.config.model_dir).load_weights("last").tensors
    return dataclasses.replace(model, weights=weights, step=run.step, engine=engine.name)
