"""The second round on Corel-5k: `python -m benchmarks.second_round --corel FOLDER`.

Each part runs the commands as a user would. Flags after `--` go to the first `fit` of each.
"""

import itertools
import json
import statistics
import sys
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from absl import flags

from polytag.benchmarks.commands import read_rows, run_command, write_rows
from polytag.benchmarks.own_flags import Definer
from polytag.support import cli

_ERROR_SHARE, _TOP, _REVIEWED, _FEWEST_PHOTOS = 0.05, 100, 500, 20
_FIRST, _MORE, _SEEDS = 200, 200, 5


def planted(labels: np.ndarray, seed: int, by_frequency: bool) -> np.ndarray:
    """A false tag is any tag alike, or else is as frequent as among the true ones."""
    random, noisy = np.random.RandomState(seed), labels.copy()
    count, absent = round(_ERROR_SHARE * labels.sum()), np.flatnonzero(~labels)
    weights = labels.sum(0)[absent % labels.shape[1]] if by_frequency else np.ones(len(absent))
    noisy.flat[random.choice(np.flatnonzero(labels), count, replace=False)] = False
    noisy.flat[random.choice(absent, count, replace=False, p=weights / weights.sum())] = True
    return noisy


@dataclass
class Corel:
    folder: Path
    scratch: Path
    fit_flags: Sequence[str]

    def __post_init__(self) -> None:
        lines = (self.folder / "classes.txt").read_text().splitlines()
        self.classes = [line.split("\t")[1] for line in lines]
        rows = [line.split() for line in (self.folder / "train.txt").read_text().splitlines()]
        self.names, self.labels = [row[0] for row in rows], np.zeros((len(rows), len(lines)), bool)
        for own, (_, *tags) in zip(self.labels, rows, strict=True):
            own[[int(tag.partition(":")[0]) for tag in tags]] = True
        self.source = {"images": self.folder / "images", "classes": self.folder / "classes.txt"}

    def listed(self, name: str, labels: np.ndarray, rows: Iterable[int]) -> Path:
        lines = ("\t".join([self.names[at], *map(str, np.flatnonzero(labels[at]))]) for at in rows)
        (path := self.scratch / f"{name}.txt").write_text("\n".join(lines) + "\n")
        return path

    def fit(self, model: Path, labels: Path, **more: object) -> float:
        first = () if model.exists() else self.fit_flags
        return run_command("fit", *first, **self.source, labels=labels, model_dir=model, **more)

    def evaluate(self, model: Path, **more: object) -> tuple[dict[str, Any], float]:
        result, test = self.scratch / "result.json", self.folder / "test.txt"
        seconds = run_command(
            "evaluate", **self.source, labels=test, model_dir=model, result=result, **more
        )
        return json.loads(result.read_text()), seconds


def _interval(difference: dict[str, float]) -> str:
    return "{mAP:+.4f} ({low:+.4f} to {high:+.4f})".format(**difference)


def wrong_labels(corel: Corel, seed: int, by_frequency: bool) -> None:
    """Fit, correct the planted errors among the top suspects, refit, and compare."""
    noisy, model = (
        planted(corel.labels, seed, by_frequency),
        corel.scratch / f"m{seed}{by_frequency}",
    )
    corel.fit(model, labels := corel.listed("noisy", noisy, range(len(noisy))))
    places, suspects = (
        {name: at for at, name in enumerate(corel.names)},
        read_rows(model / "report.suspects.csv"),
    )
    cells = [(places[row["name"]], corel.classes.index(row["tag"])) for row in suspects]
    is_error, photos = noisy != corel.labels, noisy.sum(0)
    adds = [cell for cell in cells if not noisy[cell]]
    removals = [cell for cell in cells if noisy[cell] and photos[cell[1]] >= _FEWEST_PHOTOS]
    found = [sum(is_error[cell] for cell in kind[:_TOP]) for kind in (adds, removals)]
    fixes = [
        (corel.names[image], corel.classes[tag], int(corel.labels[image, tag]))
        for image, tag in cells[:_REVIEWED]
        if is_error[image, tag]
    ]
    corrections = write_rows(
        corel.scratch / "corrections.csv", [("name", "class", "value"), *fixes]
    )
    refit = corel.fit(model, labels, corrections=corrections)
    result, seconds = corel.evaluate(model, against=model / "previous")
    print(
        f"| {'By frequency' if by_frequency else 'Any alike'} | {seed} | {found[0]} | {found[1]} | "
        f"{len(fixes)} | {refit:.0f} s | {seconds:.0f} s | {result['against']['mAP']:.4f} | "
        f"{_interval(result['difference'])} |",
        flush=True,
    )


def operating_points(corel: Corel) -> None:
    corel.fit(model := corel.scratch / "clean", corel.folder / "train.txt")
    for per_tag, measure in itertools.product((False, True), ("precision", "recall")):
        run_command("calibrate", f"--{measure}_target=0.9", f"--per_tag={per_tag}", model_dir=model)
        result, tuned = (
            corel.evaluate(model)[0],
            json.loads((model / "thresholds.json").read_text()),
        )
        print(
            f"{measure} 0.9{' per tag' if per_tag else ''}: "
            f"pooled test precision {result['OP@tuned']:.3f} and recall "
            f"{result['OR@tuned']:.3f}; {len(tuned['out_of_reach'])} tags out of reach, and "
            f"{len(tuned['too_few_photos'])} with too few photos",
            flush=True,
        )


def next_photos(corel: Corel, seed: int) -> list[float]:
    """Test mAP from the first photos, with more random ones, and with more chosen ones."""
    order, model = (
        np.random.RandomState(seed).permutation(len(corel.names)),
        corel.scratch / f"u{seed}",
    )
    corel.fit(model, first := corel.listed("first", corel.labels, order[:_FIRST]))
    found, sheet = [corel.evaluate(model)[0]["mAP"]], corel.scratch / f"sheet{seed}.csv"
    pool = corel.listed("pool", np.zeros_like(corel.labels), order[_FIRST:])
    source = {"images": pool, "image_root": corel.source["images"]}
    run_command("predict", **source, model_dir=model, uncertain=_MORE, result=sheet)
    corel.fit(model, corel.listed("random", corel.labels, order[: _FIRST + _MORE]))
    found.append(corel.evaluate(model)[0]["mAP"])
    rows = [list(row.values()) for row in read_rows(sheet)]
    for row in rows:
        tags = np.flatnonzero(corel.labels[corel.names.index(row[0])])
        row[1] = "; ".join(corel.classes[tag] for tag in tags) or "-"
    corel.fit(model, first, add_labels=write_rows(sheet, [list(read_rows(sheet)[0]), *rows]))
    result = corel.evaluate(model, against=model / "previous")[0]
    figures = " | ".join(f"{value:.3f}" for value in [*found, result["mAP"]])
    print(f"| {seed} | {figures} | {_interval(result['difference'])} |", flush=True)
    return [*found, result["mAP"]]


def main(argv: Sequence[str]) -> None:
    values = flags.FlagValues()
    add = Definer(values)
    add.text("corel", "Holds images/, classes.txt, train.txt and test.txt.")
    add.choice("part", None, ["labels", "targets", "photos"], "Unset: all.")
    fit_flags = cli.parse(values, argv, __doc__, required=["corel"], positional=20)
    with tempfile.TemporaryDirectory() as scratch:
        corel = Corel(Path(values.corel).resolve(), Path(scratch), fit_flags)
        if values.part in (None, "labels"):
            print(
                "| False tags | Seed | Add | Remove | Fixed | Refit | Comparing | Before | Gain |"
            )
            for by_frequency in (False, True):
                for seed in range(3):
                    wrong_labels(corel, seed, by_frequency)
        if values.part in (None, "targets"):
            operating_points(corel)
        if values.part in (None, "photos"):
            print(f"| Seed | {_FIRST} photos | Random | Chosen | Chosen minus random |")
            runs = [next_photos(corel, seed) for seed in range(_SEEDS)]
            means = (f"{statistics.mean(each):.3f}" for each in zip(*runs, strict=True))
            print(f"| Mean | {' | '.join(means)} | |")


if __name__ == "__main__":
    sys.exit(cli.run(main))
