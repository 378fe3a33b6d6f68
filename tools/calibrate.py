"""Tunes a model's per-class thresholds on labelled photos, and stores them with the model.

  polytag calibrate --model_dir MODEL --precision_target 0.9
  polytag calibrate --model_dir MODEL --data_dir DATA [--tune_prior]
  polytag calibrate --model_dir MODEL --images PHOTOS --labels tags.csv --recall_target 0.9

Without a target they are tuned for F1, as training does by itself. A model from `fit` needs no
data: it has out-of-fold scores of its training photos.
"""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from polytag.data_processing.sources.annotations import Annotations
from polytag.evaluation.operating_point import PRECISION
from polytag.settings.commands import CALIBRATE, CalibrateOptions
from polytag.settings.config import Config
from polytag.support import cli
from polytag.support.errors import quoted
from polytag.support.process import load_tensorflow
from polytag.tools.parsing import parse

if TYPE_CHECKING:
    from polytag.tagger.evaluate.calibration import Calibration

_TAGS_SHOWN = 200


def _print_operating_point(found: "Calibration") -> None:
    figures, short = found.figures, found.shortfalls
    marks = {"tuned": figures.mark("OP@tuned"), "crossfit": f", cross-fitted{figures.remainder()}"}
    for kind, mark in marks.items():
        print(f"{found.name}: {figures.pooled(kind)}{mark}")
    if found.target and not found.target.per_tag:
        threshold = next(iter(found.thresholds.values()))
        print(f"all tags share the threshold {threshold:.3g}, for {found.target} together")
        return
    print(f"{len(found.thresholds) - sum(map(len, short.values()))} tags reach {found.target}")
    is_precision = found.target and found.target.measure == PRECISION
    fate = "are no longer given" if is_precision else "go to most photos"
    is_never = all(found.thresholds[name] == 1 for name in short["too_few_photos"])
    shared = "are not given" if is_never else "share a threshold"
    for names, what in (
        (short["out_of_reach"], f"cannot reach it, and {fate}"),
        (short["too_few_photos"], f"have too few photos to tell, and {shared}"),
    ):
        if names:
            more = ", and more in thresholds.json" if len(names) > _TAGS_SHOWN else ""
            print(f"{len(names)} tags {what}: {', '.join(map(quoted, names[:_TAGS_SHOWN]))}{more}")


def main(argv: Sequence[str]) -> None:
    given = parse(CALIBRATE, argv, __doc__)
    load_tensorflow()
    from polytag.tagger.evaluate.calibration import calibrate

    found = calibrate(given[Config], given[Annotations], given[CalibrateOptions])
    name, figures = found.name, found.figures
    if found.target:
        _print_operating_point(found)
    else:
        print(figures.lines(name)[-1])
        print(f"{name}: global threshold {found.global_threshold:.3f}")
    if prior := found.prior:
        print(
            f"{name}: CF1@5 {prior.unadjusted:.4f} unadjusted, {prior.in_sample:.4f} with "
            f"--prior_adjust={prior.strength}{figures.mark('CF1@5')}, "
            f"{prior.cross_fitted:.4f} cross-fitted{figures.remainder()}"
        )


if __name__ == "__main__":
    sys.exit(cli.run(main))
