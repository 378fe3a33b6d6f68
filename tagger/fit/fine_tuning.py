"""Spends the time that a frozen fit leaves on fine-tuning its backbone, if that is enough."""

import math
import shutil
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from polytag.data_processing.records.split import Split
from polytag.settings.config import Config, make_config
from polytag.support.arrays import Arrays
from polytag.tagger.fit.budget import Budget, in_words
from polytag.tagger.model.fit_folder import Choice
from polytag.tagger.train.preparation import prepare
from polytag.tagger.train.recipes import fine_tuning_epochs
from polytag.training.engines.failures import explained_failures
from polytag.training.hooks.base import Hook, StepResult
from polytag.training.model_folder import ModelFolder
from polytag.training.resume import earlier_run, was_trained_on
from polytag.training.run import Run

# Fewer images leave too few held out to tell whether it helped, and fewer epochs rarely help.
FEWEST_IMAGES, FEWEST_EPOCHS = 1000, 3
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.15, 10_000
_STEP_COST = 4  # An image's training step, in forward passes.
_OWN_FLAGS = ("recipe", "model_dir", "pretrain_ckpt", "image_size", "resize", "minutes")


class FineTuned(NamedTuple):
    weights: Arrays
    seen: np.ndarray  # The fingerprints of the images that it learned from.


class _Deadline(Hook):
    def __init__(self, deadline: float) -> None:
        self._deadline = deadline

    def after_step(self, run: Run, result: StepResult) -> None:
        if time.monotonic() > self._deadline:
            run.stop("the time is up")


def _reserve(choice: Choice, images: int) -> float:
    """For the new features of all images, and the head on them."""
    return images * choice.seconds_per_image + 2 * choice.solving_seconds


def affordable_epochs(choice: Choice, images: int, budget: Budget) -> tuple[float, str]:
    """0 if fine-tuning would not pay; and why."""
    if images < FEWEST_IMAGES:
        return 0, f"it takes {FEWEST_IMAGES:,} images to tell whether it helps"
    epoch = (1 - _HELD_OUT_SHARE) * images * _STEP_COST * choice.seconds_per_image
    epochs = min(fine_tuning_epochs(images), (0.9 * budget.left - _reserve(choice, images)) / epoch)
    if epochs < FEWEST_EPOCHS:
        needed = FEWEST_EPOCHS * epoch + _reserve(choice, images)
        return 0, f"{FEWEST_EPOCHS} epochs would need {in_words(needed)}"
    return math.floor(epochs), f"there is time for {math.floor(epochs)} epochs"


def fine_tune(
    config: Config,
    choice: Choice,
    split: Split,
    units: np.ndarray,
    work: Path,
    epochs: float,
    budget: Budget,
) -> FineTuned:
    """On all but some held-out units. A killed run continues in the folder `work`."""
    held_out = min(_HELD_OUT_SHARE, _MOST_HELD_OUT / len(split))
    training = split.subset(np.flatnonzero(units > np.quantile(units, held_out)))
    if (earlier := earlier_run(ModelFolder(work))) and not (
        was_trained_on(earlier, training) and earlier["flags"]["pretrain_ckpt"] == choice.source
    ):
        shutil.rmtree(work)
        earlier = None
    given = {name: value for name, value in config.explicit().items() if name not in _OWN_FLAGS}
    settings = {"precision": choice.precision, "max_to_keep": 1, "exemplars": False}
    settings |= {} if earlier or "max_iter" in given else {"epochs": epochs}
    settings |= given | {
        "recipe": "finetune",
        "model_dir": str(work),
        "pretrain_ckpt": choice.source,
    }
    settings |= {"image_size": choice.image_size, "resize": choice.resize, "shrink": choice.shrink}
    plan = prepare(make_config(settings), training)
    deadline = _Deadline(budget.deadline(_reserve(choice, len(split))))
    with explained_failures(str(work), [split]):
        run = plan.engine.train(
            plan.model.model_fn,
            lambda share, batch_size: plan.records(plan.split).training(share, batch_size),
            plan.controller([deadline]),
        )
    if run.interrupted:
        raise KeyboardInterrupt
    return FineTuned(ModelFolder(work).load_weights().tensors, training.fingerprints())
