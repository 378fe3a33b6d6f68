"""Tunes a model's per-class thresholds on labelled photos, and stores them with the model.

  polytag calibrate --model_dir MODEL --precision_target 0.9
  polytag calibrate --model_dir MODEL --data_dir DATA [--tune_prior]
  polytag calibrate --model_dir MODEL --images PHOTOS --labels tags.csv --recall_target 0.9

Without a target they are tuned for F1, as training does by itself. A model from `fit` needs no
data: it has out-of-sample scores of its training photos.
"""

import dataclasses
import itertools
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from polytag.evaluation.figures import PRIOR, THRESHOLDS, Figures
from polytag.evaluation.operating_point import PRECISION, RECALL, OperatingPoint, Target
from polytag.evaluation.prior_tuning import PriorTrials
from polytag.evaluation.thresholds import folds_of, thresholds_for, tune_thresholds
from polytag.support import cli
from polytag.support.errors import UserError, quoted
from polytag.tools.labelled_photos import LabelledSource
from polytag.tools.model_command import DATA_FLAGS, DEVICE_FLAGS, Command

if TYPE_CHECKING:
    from polytag.tagger.model.trained_model import TrainedModel

_TAGS_SHOWN = 200


def _target(values: Any) -> Target | None:
    stated = {PRECISION: values.precision_target, RECALL: values.recall_target}
    targets = [Target(*pair) for pair in stated.items() if pair[1] is not None]
    if len(targets) > 1:
        raise cli.UsageError("give either --precision_target or --recall_target")
    if targets and not targets[0].value:
        raise cli.UsageError(f"--{targets[0].measure}_target must be above 0, such as 0.9")
    return next(iter(targets), None)


def _shortfalls(point: OperatingPoint, names: list[str]) -> dict[str, list[str]]:
    masks = {"out_of_reach": point.out_of_reach, "too_few_photos": point.too_few}
    return {kind: list(itertools.compress(names, mask)) for kind, mask in masks.items()}


def _print_point(model: "TrainedModel", point: OperatingPoint, name: str, found: Figures) -> None:
    target, metrics = model.target, found.metrics
    assert target
    for kind, mark in (
        ("tuned", found.mark("OP@tuned")),
        ("crossfit", f", cross-fitted{found.remainder()}"),
    ):
        precision, recall = metrics[f"OP@{kind}"], metrics[f"OR@{kind}"]
        print(f"{name}: pooled precision {precision:.4f} and recall {recall:.4f}{mark}")
    short = _shortfalls(point, model.classes.names)
    print(f"{len(point.logits) - sum(map(len, short.values()))} tags reach {target}")
    fate = "are no longer given" if target.measure == PRECISION else "go to most photos"
    shared = (
        "are not given" if np.isposinf(point.logits[point.too_few]).all() else "share a threshold"
    )
    for names, what in (
        (short["out_of_reach"], f"cannot reach it, and {fate}"),
        (short["too_few_photos"], f"have too few photos to tell, and {shared}"),
    ):
        if names:
            more = ", and more in thresholds.json" if len(names) > _TAGS_SHOWN else ""
            print(f"{len(names)} tags {what}: {', '.join(map(quoted, names[:_TAGS_SHOWN]))}{more}")


def _calibrate(command: Command, source: LabelledSource, target: Target | None) -> None:
    config, model = command.config, command.load()
    from polytag.tagger.evaluate.measurement import measure
    from polytag.tagger.evaluate.out_of_fold import StoredScores
    from polytag.tagger.model.folder import TaggerFolder

    if model.imported:
        raise UserError("thresholds are stored in a polytag model folder, not with a checkpoint")
    folder, stored = TaggerFolder(config.model_dir), StoredScores.of(model, config)
    folder.claim(folder.thresholds)
    name, split, places = source.for_model(stored, prefers_own=bool(target))
    batches, model = stored.outputs(config, split, places), stored.judge(split)
    trials = PriorTrials(model.classes.positives, model.classes.known, folds_of(split))

    def try_priors(batch: dict) -> dict:
        trials.add(batch["predictions"]["logits"], batch["labels"])
        return batch

    found = measure(model, map(try_priors, batches) if command.values.tune_prior else batches)
    model.target, model.choices[THRESHOLDS], short = target, split.sample(), {}
    if target:
        if not found.evaluator.table.positives:
            raise UserError(f"no image of {name} has any of the model's tags")
        model.thresholds, point = thresholds_for(target, found.evaluator.table)
        _print_point(model, point, name, found.figures(model, name, split))
        short = _shortfalls(point, model.classes.names)
    else:
        model.thresholds, shared = tune_thresholds(found.evaluator.table)
        print(found.figures(model, name, split).lines(name)[-1])
        print(f"{name}: global threshold {shared:.3f}")
    if command.values.tune_prior:
        prior, model.choices[PRIOR] = trials.result(), split.sample()
        marks = Figures({}, model.chosen_on(name, split))
        print(
            f"{name}: CF1@5 {prior.unadjusted:.4f} unadjusted, {prior.in_sample:.4f} with "
            f"--prior_adjust={prior.strength}{marks.mark('CF1@5')}, "
            f"{prior.cross_fitted:.4f} cross-fitted{marks.remainder()}"
        )
        model.config = dataclasses.replace(model.config, prior_adjust=prior.strength)
    folder.write_derived(model, tuned_on=name, threshold_notes=short)


def main(argv: Sequence[str]) -> None:
    command = Command(*DATA_FLAGS, *DEVICE_FLAGS, "prior_adjust")
    command.add.fraction("precision_target", None, "The share of given tags that must be right.")
    command.add.fraction("recall_target", None, "The share of true tags that must be given.")
    command.add.switch("tune_prior", "Also choose the --prior_adjust with the best CF1@5.")
    source = LabelledSource(command)
    command.parse(argv, __doc__)
    target = _target(command.values)
    with source.opened():
        _calibrate(command, source, target)


if __name__ == "__main__":
    sys.exit(cli.run(main))
