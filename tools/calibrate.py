"""Tunes a model's per-class thresholds on a validation split, and stores them with the model.

  polytag calibrate --model_dir MODEL --data_dir DATA [--tune_prior]

Training does this by itself when it has a validation set, except for --tune_prior.
"""

import dataclasses
import sys
from collections.abc import Sequence

import numpy as np

from polytag.evaluation.metrics import TopCounts
from polytag.evaluation.ranking import prior_offsets
from polytag.evaluation.thresholds import tune_thresholds
from polytag.support import cli
from polytag.support.errors import UserError
from polytag.tools.model_command import DATA_FLAGS, DEVICE_FLAGS, Command

_STRENGTHS = [step / 10 for step in range(11)]


def main(argv: Sequence[str]) -> None:
    command = Command(*DATA_FLAGS, *DEVICE_FLAGS, "prior_adjust")
    command.add.switch("tune_prior", "Also choose the --prior_adjust with the best CF1@5.")
    config = command.parse(argv, __doc__)
    model = command.load()
    from polytag.tagger.evaluation import measure, score_split, splits_for
    from polytag.tagger.trained_model import TaggerFolder

    if model.imported:
        raise UserError("thresholds are stored in a polytag model folder, not with a checkpoint")
    name, split = next(iter(splits_for(model, config).items()))
    classes = model.classes
    trials = {s: TopCounts(split.class_num) for s in _STRENGTHS if command.values.tune_prior}
    offsets = {s: prior_offsets(classes.positives, classes.known, s) for s in trials}

    def try_priors(batch: dict) -> dict:
        labels = batch["labels"]
        for strength, counts in trials.items():
            keys = batch["predictions"]["logits"] + offsets[strength]
            counts.add(keys, labels, (labels >= 0.5).sum(1))
        return batch

    _, evaluator = measure(model, map(try_priors, score_split(model, config, split)))
    thresholds, shared = tune_thresholds(evaluator.table)
    metrics = evaluator.result(thresholds)
    print(
        f"{name}: CF1 {metrics['CF1']:.4f} at 0.5, {metrics['CF1@tuned']:.4f} tuned "
        f"(global threshold {shared:.3f})"
    )
    if trials:
        support = np.array(split.manifest.positives)
        found = {strength: counts.result(support)["CF1@5"] for strength, counts in trials.items()}
        best = max(found, key=lambda strength: found[strength])
        print(
            f"{name}: CF1@5 {found[0]:.4f} unadjusted, {found[best]:.4f} with --prior_adjust={best}"
        )
        model.config = dataclasses.replace(model.config, prior_adjust=best)
    model.save_thresholds(TaggerFolder(config.model_dir), thresholds, split=name)


if __name__ == "__main__":
    sys.exit(cli.run(main))
