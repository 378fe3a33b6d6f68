"""Groups of tags, and `--missing_tags`, on a folder with images/, train.csv and test.csv.

  python -m benchmarks.tag_structure --data FOLDER [--part groups|missing] [-- FIT FLAGS]

The groups need train_columns.csv and test_columns.csv, with a column for each.
"""

import json
import statistics
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
from absl import flags

import polytag
from polytag.api.tagger import Tags
from polytag.benchmarks.commands import read_rows, run_command, write_rows
from polytag.benchmarks.own_flags import Definer
from polytag.support import cli

_SEEDS, _KEYS = 3, ("mAP", "CF1@tuned", "OF1@tuned")


def groups(data: Path, model: Path, fit_flags: Sequence[str]) -> None:
    """Compares the tags that are given with the best scores of a model without groups."""
    rows = read_rows(data / "test_columns.csv")
    (image, *columns), train = rows[0], read_rows(data / "train_columns.csv")
    photos = [data / "images" / row[image] for row in rows]
    members = {column: {row[column] for row in train} - {""} for column in columns}
    source = {"images": data / "images", "labels": data / "train_columns.csv"}
    print("| Groups |", " | ".join(columns), "| Photos that break one |")
    for one_of in ("none", ""):
        run_command(
            "fit",
            *fit_flags,
            **source,
            label_columns=",".join(columns),
            model_dir=model,
            one_of=one_of,
        )
        tagger = polytag.load(model)
        found = tagger.tag(photos, threshold=0 if one_of else None)
        cuts = tagger.thresholds if one_of else dict.fromkeys(tagger.classes, 0.0)
        assert cuts
        shares, broken = [], set()
        for column, own in members.items():
            right = []
            for number, (row, tags) in enumerate(zip(rows, cast(list[Tags], found), strict=True)):
                scores = {name: tags[name] for name in own & tags.keys()}
                right += [max(scores, key=scores.__getitem__) == row[column]] if row[column] else []
                if sum(score >= cuts[name] for name, score in scores.items()) != 1:
                    broken.add(number)
            shares.append(statistics.mean(right))
        figures = " | ".join(f"{share:.3f}" for share in shares)
        print(
            f"| {'Without' if one_of else 'With'} | {figures} | {len(broken)} of {len(rows)} |",
            flush=True,
        )


def missing(data: Path, model: Path, fit_flags: Sequence[str]) -> None:
    """Deletes half of the training positives at random, and measures on the whole test labels."""
    rows, result = read_rows(data / "train.csv"), model.with_name("result.json")
    (image, column), images = rows[0], data / "images"

    def measured(labels: Path, allows: bool) -> list[Any]:
        flag = "--missing_tags" if allows else "--nomissing_tags"
        source = {"images": images, "labels": labels, "classes": data / "classes.txt"}
        run_command("fit", *fit_flags, flag, **source, model_dir=model)
        run_command(
            "evaluate", images=images, labels=data / "test.csv", model_dir=model, result=result
        )
        found, fit = (json.loads(path.read_text()) for path in (result, model / "fit.json"))
        expected = (fit["estimate"] or {}).get("mAP", np.nan)
        return [*(found[key] for key in _KEYS), expected, fit.get("listed_share", np.nan)]

    def halved(seed: int) -> Path:
        random = np.random.RandomState(seed)
        kept = ([tag for tag in row[column].split("|") if random.rand() < 0.5] for row in rows)
        lines = [(row[image], "|".join(tags)) for row, tags in zip(rows, kept, strict=True)]
        return write_rows(model.with_name(f"half{seed}.csv"), [(image, column), *lines])

    print("| Labels | --missing_tags | mAP | CF1 | OF1 | Estimate | Listed share |")
    means = {}
    for name, tables in (("All", [data / "train.csv"]), ("Half", list(map(halved, range(_SEEDS))))):
        for allows in (False, True):
            runs = np.array([measured(table, allows) for table in tables])
            means[name, allows] = runs.mean(0)
            cells = (f"{own.mean():.3f} ({own.min():.3f} to {own.max():.3f})" for own in runs.T)
            print(f"| {name} | {allows} | {' | '.join(cells)} |", flush=True)
    lost = means["All", False] - means["Half", False]
    won = (means["Half", True] - means["Half", False]) / lost
    print("| Won back | |", " | ".join(f"{share:.0%}" for share in won[: len(_KEYS)]), "| | |")


def main(argv: Sequence[str]) -> None:
    values = flags.FlagValues()
    add = Definer(values)
    add.text("data", "The folder of the data set.")
    add.choice("part", "missing", ["groups", "missing"], "What to measure.")
    fit_flags = cli.parse(values, argv, __doc__, required=["data"], positional=20)
    with tempfile.TemporaryDirectory() as scratch:
        part = groups if values.part == "groups" else missing
        part(Path(values.data).resolve(), Path(scratch, "model"), fit_flags)


if __name__ == "__main__":
    sys.exit(cli.run(main))
