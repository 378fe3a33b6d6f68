"""A fit's second step: the backbone's feature of each image. It is the only slow one."""

import time
from typing import NamedTuple

import numpy as np

from polytag.models.heads.examples import Examples
from polytag.models.heads.kernel_ridge import multiply_adds
from polytag.support.console import log
from polytag.tagger.fit.budget import Budget, in_words, more_is_quicker, sound_sample
from polytag.tagger.fit.labels import TrainingData
from polytag.tagger.fit.planning import Plan
from polytag.tagger.inference.frozen_features import FrozenFeatures
from polytag.training.engines.failures import explained_failures


class Featurized(NamedTuple):
    plan: Plan
    data: TrainingData  # Without the images that the time did not suffice for.
    examples: Examples


def compute_features(plan: Plan, data: TrainingData, budget: Budget | None = None) -> Featurized:
    """Takes what the cache has, and adds to it batch by batch until the budget is spent.

    What is set aside for the head depends on the images that are done, and not on all.
    """
    choice, frozen = plan.choice, FrozenFeatures(plan.model, plan.devices, plan.choice.precision)

    plan.caches.append(frozen.cache.path)
    total, classes = len(data.images), data.labels.class_num
    fewest = sound_sample(total, classes)

    def solving_seconds(images: int) -> float:
        work = [multiply_adds(count, frozen.widths[-1], classes) for count in (images, total)]
        return choice.solving_seconds * work[0] / work[1]

    def announce(missing: int) -> None:
        seconds = missing * choice.seconds_per_image + choice.solving_seconds
        if budget and (lacking := fewest - (total - missing)) > 0:
            least = lacking * choice.seconds_per_image + solving_seconds(fewest)
            budget.allow_sound_model(fewest, least)
            seconds = min(seconds, max(least, budget.left))
        log.info("about %s to go", in_words(seconds))

    def seconds_for(images: int) -> float:
        return images * choice.seconds_per_image + solving_seconds(images)

    def is_enough(images: int) -> bool:
        is_late = budget and time.monotonic() > budget.deadline(solving_seconds(images))
        return (
            bool(is_late) and images >= fewest and not more_is_quicker(images, total, seconds_for)
        )

    with explained_failures(plan.model.config.model_dir, [data.images]):
        means, done = frozen.of(data.images, is_enough, announce)
    if not done.all():
        log.warning(
            "the time is up, so the model learns from %d of the %d images. Run the command "
            "again to add more; all of them take about %s more",
            *(done.sum(), len(done), in_words((~done).sum() * choice.seconds_per_image)),
        )
        data = data.take(np.flatnonzero(done))
        means = frozen.of(data.images)[0]
    rows, single = np.arange(len(means)), plan.model.loss.single_label
    examples = Examples(
        frozen.pooled(means), data.labels, rows, single, plan.names, plan.missing_tags
    )
    return Featurized(plan, data, examples)
