"""Brings a trained student closer to its teacher's outputs for photos that it has not learned from.

No label is read, so the same photos can still measure it.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from polytag.data_processing.records.split import Split
from polytag.data_processing.sources.labelled_photos import pictures_in
from polytag.models.heads.kernel import calibration
from polytag.models.heads.mlp import OUTPUT_BIAS, OUTPUT_KERNEL
from polytag.support.arrays import Arrays, evenly
from polytag.support.console import log, progress
from polytag.tagger.evaluate.out_of_fold import as_scores
from polytag.tagger.fit.distillation.student import tag_weights, wanted_outputs
from polytag.tagger.fit.distillation.transfer_set import ImagesWithTargets
from polytag.tagger.inference.batches import Batches
from polytag.tagger.inference.runtime import Outputs, Runtime
from polytag.tagger.model.trained_model import TrainedModel

_COMPARED = 500  # Photos.
_KEPT_SHARES = (1.0, 0.7, 0.4)  # Of the change that training has made to the weights.


class _Tried(NamedTuple):
    share: float
    model: TrainedModel
    logits: np.ndarray
    error: float


def outputs_of(model: TrainedModel, runtime: Runtime, split: Split) -> Outputs:
    pictures = progress(pictures_in(split), total=len(split), desc="scoring the student")
    batches = list(Batches(model.describe()).predict(runtime, pictures))
    return Outputs(*map(np.concatenate, zip(*(batch[1:] for batch in batches), strict=True)))


def _part_way(start: Arrays, student: TrainedModel, share: float) -> TrainedModel:
    weights = {n: v + (1 - share) * (start.get(n, v) - v) for n, v in student.weights.items()}
    return dataclasses.replace(student, weights=weights)


def _calibrated(student: TrainedModel, own: np.ndarray, teachers: np.ndarray) -> TrainedModel:
    """Gives it the slope and the offset that fit its `own` logits to the teacher's scores.

    Where it is unsure, a student of logits gives their mean, whose score is too low. A group's
    scores sum to one in any case.
    """
    is_free = ~student.classes.structure().grouped(student.config.class_num)
    if not is_free.any():
        return student
    wanted = as_scores(teachers.astype(np.float32), softmax := student.loss.single_label)
    slope, offset = calibration(own[:, is_free], wanted[:, is_free], softmax)
    slopes, offsets = np.where(is_free, [[slope], [offset]], [[1], [0]]).astype(np.float32)
    kernel, bias = (slopes * student.weights[name] for name in (OUTPUT_KERNEL, OUTPUT_BIAS))
    changed = {OUTPUT_KERNEL: kernel, OUTPUT_BIAS: bias + offsets}
    return dataclasses.replace(student, weights=student.weights | changed)


def finished(
    start: Arrays,
    student: TrainedModel,
    runtime_of: Callable[[TrainedModel], Runtime],
    transfer: ImagesWithTargets,
    held_out: ImagesWithTargets | None,
) -> TrainedModel:
    """Returns it calibrated, and moved back towards the `start` of its training if that helps.

    Photos unlike ImageNet's need a backbone that has changed much. On everyday ones it forgets more
    than it learns, and weights in between do better (Wortsman et al. 2022).
    """
    images, targets = held_out or transfer
    rows = evenly(np.arange(len(images)), _COMPARED)
    wanted = wanted_outputs(student, targets[rows])["logits"]
    weights, best = tag_weights(wanted), None
    for share in _KEPT_SHARES if held_out else _KEPT_SHARES[:1]:
        model = _part_way(start, student, share)
        logits = outputs_of(model, runtime_of(model), images.subset(rows)).logits
        assert logits is not None
        error = float((np.square(logits - wanted) @ weights).mean())
        if best and error >= best.error:
            break
        best = _Tried(share, model, logits, error)
    assert best
    if best.share < 1:
        log.info("it is closest to the teacher with %.0f %% of its fine-tuning", 100 * best.share)
    return _calibrated(best.model, best.logits, targets["logits"][rows])
