"""Tunes a model's per-class thresholds on a validation split, and stores them with the model.

  polytag calibrate --model_dir MODEL --data_dir DATA [--tune_prior]

Training does this by itself when it has a validation set, except for --tune_prior.
"""

import dataclasses
import sys
from collections.abc import Sequence

from polytag.evaluation.figures import PRIOR, THRESHOLDS, Figures
from polytag.evaluation.prior_tuning import PriorTrials
from polytag.evaluation.thresholds import folds_of, tune_thresholds
from polytag.support import cli
from polytag.support.errors import UserError
from polytag.tools.model_command import DATA_FLAGS, DEVICE_FLAGS, Command


def main(argv: Sequence[str]) -> None:
    command = Command(*DATA_FLAGS, *DEVICE_FLAGS, "prior_adjust")
    command.add.switch("tune_prior", "Also choose the --prior_adjust with the best CF1@5.")
    config = command.parse(argv, __doc__)
    model = command.load()
    from polytag.tagger.evaluation import measure, score_split, splits_for
    from polytag.tagger.folder import TaggerFolder

    if model.imported:
        raise UserError("thresholds are stored in a polytag model folder, not with a checkpoint")
    folder = TaggerFolder(config.model_dir)
    folder.claim(folder.thresholds)
    name, split = next(iter(splits_for(model, config).items()))
    batches = score_split(model, config, split)
    trials = PriorTrials(model.classes.positives, model.classes.known, folds_of(split))

    def try_priors(batch: dict) -> dict:
        trials.add(batch["predictions"]["logits"], batch["labels"])
        return batch

    found = measure(model, map(try_priors, batches) if command.values.tune_prior else batches)
    model.thresholds, shared = tune_thresholds(found.evaluator.table)
    model.choices[THRESHOLDS] = split.sample()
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
    folder.write_derived(model, tuned_on=name)


if __name__ == "__main__":
    sys.exit(cli.run(main))
