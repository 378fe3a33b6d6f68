"""Plays a user of the labelling page who answers from the true labels, and counts the clicks.

  python -m benchmarks.labelling --data FOLDER --scratch FOLDER [--sets leaves] [--plot FILE.png]

The user starts from the tags' names, takes each grid that the page offers, flips the wrong guesses,
and confirms. Beside it, the same backbone and head learn from random photos that have all their
tags ticked. Finished runs are kept in --scratch, and not repeated.
"""

import json
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib.figure
import numpy as np
from absl import flags

import polytag
from polytag.api.arguments import as_given
from polytag.benchmarks.commands import write_rows
from polytag.benchmarks.domains import Domain
from polytag.benchmarks.label_page import labelling
from polytag.benchmarks.own_flags import Definer
from polytag.data_processing.sources.annotations import Annotations
from polytag.settings.command_flags import Stated
from polytag.settings.commands import FIT, FitOptions
from polytag.settings.config import Config
from polytag.support import cli
from polytag.support.console import quietly
from polytag.support.errors import UsageError
from polytag.support.process import load_tensorflow
from polytag.tagger.fit import steps

load_tensorflow()
from polytag.tagger.fit.choice import SIGLIP

_PHOTOS = (167, 333, 1000)  # Of the random ones.
_SHARES = (1 / 6, 1 / 3, 2 / 3, 1.0)  # Of the last one's ticks. The last is tried if need be.
_TARGET_SHARE, _MOST_ERROR, _MANY_POSITIVES = 1 / 3, 0.1, 20
_BACKBONE = {"image_size": 160, "precision": "int8"}  # Otherwise the machine's speed would choose.
Run = dict[str, Any]


def _tested(domain: Domain, model: Path) -> tuple[float, dict[str, float]]:
    """Returns the test mAP, and each tag's AP."""
    found = polytag.load(model).evaluate(
        domain.annotations("test"), domain.folder / "images", classes=domain.folder / "classes.txt"
    )
    return found["mAP"], {tag["tag"]: tag["AP"] for tag in found["by_tag"]}


def _ticked(domain: Domain, rows: np.ndarray, folder: Path) -> Run:
    """Solves the head that "Save model" does, for fully labelled photos."""
    (photos, labels), classes = domain.labelled("train"), domain.classes
    cells = ([Path(photos[at]).name, *labels[at].astype(int)] for at in rows)
    table = write_rows(folder / "ticked.csv", [["image", *classes], *cells])
    shutil.rmtree(model := folder / "ticked", ignore_errors=True)
    places = {"model_dir": model, "pretrain_ckpt": SIGLIP}
    given = as_given(FIT, table, domain.folder / "images", **places, **_BACKBONE)
    steps.fit(given[Config], given[Annotations], given[FitOptions], given[Stated], only_solves=True)
    return {
        "photos": len(rows),
        "clicks": int(labels[rows].sum()),
        "mAP": _tested(domain, model)[0],
    }


def _run(domain: Domain, folder: Path, seed: int) -> Run:
    (photos, labels), classes, model = domain.labelled("train"), domain.classes, folder / "model"
    (images := folder / "photos").mkdir(parents=True)
    for photo in map(Path, photos):
        (images / photo.name).symlink_to(photo)
    true = {(Path(photos[row]).name, classes[tag]) for row, tag in np.argwhere(labels)}
    order = np.random.RandomState(seed).permutation(len(photos))
    ticks, clicks, shown = labels[order[: _PHOTOS[-1]]].sum(), 0, 0
    points, ticked = list[Run](), list[Run]()
    given = {"images": images, "classes": domain.folder / "classes.txt", "seed": seed} | _BACKBONE
    with open(folder / "log.txt", "w") as log, labelling(log, model_dir=model, **given) as page:
        page.wait()
        for share in _SHARES:
            while (grid := page.ask("grid"))["tiles"]:
                wrong = (((t["name"], t["tag"]) in true) != t["marked"] for t in grid["tiles"])
                if clicks + sum(wrong) + 1 > share * ticks:
                    break
                page.wait()  # A user takes longer to look than the tags' figures take to follow.
                clicks += 1 + page.answer(grid, lambda *cell: cell in true)
                shown += len(grid["tiles"])
            tags, (mean, by_tag) = page.save()["tags"], _tested(domain, model)
            tags = [tag | {"AP": by_tag[tag["name"]]} for tag in tags]
            points.append(
                {"share": share, "clicks": clicks, "shown": shown, "mAP": mean, "tags": tags}
            )
            ticked = ticked or [_ticked(domain, order[:n], folder) for n in _PHOTOS]
            if share >= 2 * _TARGET_SHARE and mean >= ticked[-1]["mAP"]:
                break
    for each in (model, folder / "ticked"):
        shutil.rmtree(each)
    return {"page": points, "ticked": ticked}


def _means(runs: list[Run], side: str, key: str) -> np.ndarray:
    """Returns the mean at each point that all runs have."""
    points = zip(*(run[side] for run in runs), strict=False)
    return np.array([np.mean([each[key] for each in point]) for point in points])


def _at_target(run: Run) -> Run:
    return run["page"][_SHARES.index(_TARGET_SHARE)]


def _print_curves(results: dict[str, list[Run]]) -> None:
    print(
        "| Set | Ticks | Their mAP | Clicks | Pictures | The page's mAP | Level with the ticks at |"
    )
    for name, runs in results.items():
        ticks, goal = (_means(runs, "ticked", key)[-1] for key in ("clicks", "mAP"))
        clicks, shown, means = (_means(runs, "page", key) for key in ("clicks", "shown", "mAP"))
        level = np.exp(np.interp(goal, np.maximum.accumulate(means), np.log(clicks))) / ticks
        bound = "over " if goal > means.max() else "under " if goal < means[0] else ""
        at, seeds = _SHARES.index(_TARGET_SHARE), [f"{_at_target(run)['mAP']:.3f}" for run in runs]
        print(
            f"| {name} | {ticks:,.0f} | {goal:.3f} | {clicks[at]:,.0f} | "
            f"{shown[at]:,.0f} | {means[at]:.3f} ({', '.join(seeds)}) | {bound}{level:.0%} |"
        )


def _print_quality(results: dict[str, list[Run]]) -> None:
    print(
        "| Set | Figures shown | Within 0.1 | Mean error | Tags with 20 positives | That show one |"
    )
    every = [run for runs in results.values() for run in runs]
    for name, runs in (results | {"All": every}).items():
        tags = [tag for run in runs for tag in _at_target(run)["tags"]]
        tested = (tag for tag in tags if tag["quality"] and tag["AP"] is not None)
        errors = np.array([tag["quality"]["value"] - tag["AP"] for tag in tested])
        showing = [bool(tag["quality"]) for tag in tags if tag["yes"] >= _MANY_POSITIVES]
        near, bias = (abs(errors) <= _MOST_ERROR).sum(), errors.sum() / max(1, len(errors))
        print(
            f"| {name} | {len(errors)} | {near} | {bias:+.3f} | {len(showing)} | {sum(showing)} |"
        )
    later: dict[bool, list[float]] = {True: [], False: []}
    for run in every:
        pairs = zip(_at_target(run)["tags"], run["page"][2]["tags"], strict=True)
        for before, after in (pair for pair in pairs if pair[0]["quality"] and pair[0]["AP"]):
            later[before["quality"]["may_stop"]].append(after["AP"] - before["AP"])
    for may_stop, gains in later.items():
        if gains:
            advice = "to stop" if may_stop else "to go on"
            print(
                f"{len(gains)} tags said {advice}; twice the clicks added {np.mean(gains):.3f} AP"
            )


def _plot(results: dict[str, list[Run]], path: str) -> None:
    figure = matplotlib.figure.Figure((3.6 * len(results), 3.2), layout="constrained")
    sides = {"page": "The labelling page", "ticked": "Ticking random photos"}
    panels = figure.subplots(1, len(results), squeeze=False)[0]
    for axes, (name, runs) in zip(panels, results.items(), strict=True):
        for (side, words), colour in zip(sides.items(), ("C0", "C1"), strict=True):
            means = (_means(runs, side, key) for key in ("clicks", "mAP"))
            axes.plot(*means, "o-", color=colour, label=words)
            for run in runs:
                own = ([point[key] for point in run[side]] for key in ("clicks", "mAP"))
                axes.plot(*own, color=colour, alpha=0.25, linewidth=1)
        ticks, goal = (_means(runs, "ticked", key)[-1] for key in ("clicks", "mAP"))
        axes.plot(_TARGET_SHARE * ticks, goal, "k*", markersize=10, label="A third of the clicks")
        axes.set(title=name, xlabel="Clicks", xlim=0)
    panels[0].set_ylabel("Test mAP")
    panels[0].legend(loc="lower right", fontsize=8)
    figure.savefig(path, dpi=100)


def main(argv: Sequence[str]) -> None:
    define = Definer(values := flags.FlagValues())
    define.text("data", "The folder that holds the sets.")
    define.text("scratch", "A folder for the models and results.")
    define.text("sets", "The sets to label.", "leaves,fashion,corel5k")
    define.integer("seeds", 3, "The runs for each set.", low=1)
    define.text("plot", "A PNG file for the curves.")
    cli.parse(values, argv, __doc__)
    if not (values.data and values.scratch):
        raise UsageError("give --data and --scratch")
    results: dict[str, list[Run]] = {}
    for seed in range(values.seeds):
        for name in values.sets.split(","):
            folder = Path(values.scratch, f"{name}-{seed}").absolute()
            if not (kept := folder / "result.json").exists():
                shutil.rmtree(folder, ignore_errors=True)
                with quietly():
                    run = _run(Domain(Path(values.data, name).absolute()), folder, seed)
                kept.write_text(json.dumps(run))
            results.setdefault(name, []).append(json.loads(kept.read_text()))
    _print_curves(results)
    _print_quality(results)
    if values.plot:
        _plot(results, values.plot)


if __name__ == "__main__":
    sys.exit(cli.run(main))
