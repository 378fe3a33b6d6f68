"""Fits a tagger to sets of several domains, beside the last release and timm in the same minutes.

  python -m benchmarks.domains --data FOLDER --scratch FOLDER [--sets leaves,boards] [--minutes 45]

Each set is a folder with `images/`, `classes.txt`, and `train` and `test` as tables or lists.
Every run starts with an empty feature cache. Finished runs are kept in --scratch, and not repeated.
"""

import csv
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from absl import flags
from PIL import Image
from sklearn.metrics import average_precision_score, roc_auc_score

import polytag
from polytag.benchmarks.commands import read_rows
from polytag.benchmarks.harness import KEEP_FREED_MEMORY, ROOT, resident_bytes
from polytag.benchmarks.own_flags import Definer
from polytag.support import cli
from polytag.support.errors import UsageError

RELEASE = "2bf2dad"
_TIMM = "resnet18.a1_in1k@224,resnet18.a1_in1k@448,vit_small_patch14_dinov2.lvd142m@224"
_CONTENDERS = f"polytag,{RELEASE},{_TIMM}"
_SETS = "leaves,fashion,ucmerced,boards,corel5k"
_COMMON = 0.5  # Where guessing gives a higher mAP than this, the figure is ROC AUC.
_OF_EACH_OTHER_SET, _MAPPED_PHOTOS, _NEAR_A_BOX = 25, 100, 14


@dataclass(frozen=True)
class Domain:
    folder: Path

    @property
    def classes(self) -> list[str]:
        lines = (self.folder / "classes.txt").read_text("utf-8").splitlines()
        return [line.rpartition("\t")[2] for line in lines]

    def annotations(self, split: str) -> Path:
        table = self.folder / f"{split}.csv"
        return table if table.exists() else table.with_suffix(".txt")

    def labelled(self, split: str) -> tuple[list[str], np.ndarray]:
        """Returns the photos' paths, and a row of labels for each."""
        path, classes = self.annotations(split), self.classes
        if path.suffix == ".csv":
            cells = (
                (row["image"], filter(None, row["tags"].split("|"))) for row in read_rows(path)
            )
            rows = [(name, list(map(classes.index, tags))) for name, tags in cells]
        else:
            lines = csv.reader(path.read_text().splitlines(), delimiter="\t")
            rows = [(name, [int(tag.partition(":")[0]) for tag in tags]) for name, *tags in lines]
        labels = np.zeros((len(rows), len(classes)), np.float32)
        for at, (_, tags) in enumerate(rows):
            labels[at, tags] = 1
        return [str(self.folder / "images" / name) for name, _ in rows], labels


def run_logged(
    command: Sequence[object], code: Path, folder: Path, variables: dict[str, str] | None = None
) -> tuple[float, float]:
    """Returns its minutes and its peak gigabytes. Its messages go to the folder's log."""
    hub = os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
    environment = os.environ | {"XDG_CACHE_HOME": str(folder / "cache"), "HF_HOME": hub}
    environment |= variables or {}
    start, peak = time.monotonic(), 0
    with open(folder / "log.txt", "a") as log:
        words = list(map(str, command))
        process = psutil.Popen(words, cwd=code, env=environment, stdout=log, stderr=log)
        while process.poll() is None:
            peak = max(peak, resident_bytes(process))
            time.sleep(0.2)
    if process.returncode:
        raise RuntimeError(f"{words[:3]} failed; see {folder / 'log.txt'}")
    return (time.monotonic() - start) / 60, peak / 1e9


def figures_of(labels: np.ndarray, scores: np.ndarray) -> dict[str, float]:
    labels, scores = (each[:, labels.any(0)] for each in (labels, scores))
    found = {"mAP": average_precision_score(labels, scores)}
    return found | ({"ROC AUC": roc_auc_score(labels, scores)} if labels.mean() > _COMMON else {})


def _peaks_near_boxes(domain: Domain, model: Path, photos: Sequence[str]) -> float:
    """Returns the share of the positives whose heat map peaks near a box of its tag."""
    tagger, boxes, hits = polytag.load(model), read_rows(domain.folder / "boxes.csv"), []
    for photo in photos[:: max(1, len(photos) // _MAPPED_PHOTOS)]:
        maps, own = tagger.heatmaps(photo), [b for b in boxes if b["image"] == Path(photo).name]
        cell = np.array(Image.open(photo).size) / maps.shape[:0:-1]
        for tag in {box["tag"] for box in own}:
            heat = maps[tagger.classes.index(tag)]
            peak = (np.array(np.unravel_index(heat.argmax(), heat.shape))[::-1] + 0.5) * cell
            corners = np.array(
                [[float(b[n]) for n in ("x1", "y1", "x2", "y2")] for b in own if b["tag"] == tag]
            )
            gaps = np.maximum(corners[:, :2] - peak, peak - corners[:, 2:]).clip(0)
            hits.append(np.linalg.norm(gaps, axis=1).min() <= _NEAR_A_BOX)
    return float(np.mean(hits))


def _fit(
    domain: Domain, code: Path, folder: Path, minutes: int | None, strangers: Sequence[str]
) -> dict[str, Any]:
    """`strangers` are photos of other sets. With none, `unfamiliar` is not asked for."""
    model, (photos, labels) = folder / "model", domain.labelled("test")
    given = [f"--images={domain.folder / 'images'}", f"--labels={domain.annotations('train')}"]
    given += [f"--classes={domain.folder / 'classes.txt'}", f"--model_dir={model}"]
    given += [f"--minutes={minutes}"] if minutes else []
    took, peak = run_logged([sys.executable, "-m", "tools.fit", *given], code, folder)
    (listing := folder / "photos.txt").write_text("\n".join([*photos, *strangers]))
    given = [f"--images={listing}", f"--model_dir={model}", f"--result={folder / 'tags.jsonl'}"]
    given += ["--threshold=0", *(["--unfamiliar"] if strangers else [])]
    run_logged([sys.executable, "-m", "tools.predict", *given], code, folder)
    rows = list(map(json.loads, (folder / "tags.jsonl").read_text().splitlines()))
    scores = np.array([[row["tags"][name] for name in domain.classes] for row in rows])
    fit = json.loads((model / "fit.json").read_text())
    names = (
        part.partition("@")[0].partition("/")[2] for part in fit["choice"]["source"].split("+")
    )
    found: dict[str, Any] = figures_of(labels, scores[: len(photos)]) | {
        "minutes": took,
        "GB": peak,
    }
    found |= {"estimate": (fit["estimate"] or {}).get("mAP")}
    found |= {"model": f"{' + '.join(names)}, {fit['choice']['image_size']} px"}
    if strangers:
        shares = np.array([row["unfamiliar"] for row in rows])
        found["unfamiliar's ROC AUC"] = roc_auc_score(np.arange(len(rows)) >= len(photos), shares)
        found["own above 0.95"] = (shares[: len(photos)] > 0.95).mean()
        if (domain.folder / "boxes.csv").exists():
            found["peaks near a box"] = _peaks_near_boxes(domain, model, photos)
    return found


def tuned_by_timm(
    domain: Domain, model: str, folder: Path, minutes: float | None, python: str
) -> dict[str, Any]:
    (photos, labels), (tested, expected) = map(domain.labelled, ("train", "test"))
    np.savez(task := folder / "task.npz", photos=photos, labels=labels, tested=tested)
    script, result = ROOT / "benchmarks" / "timm_tagger.py", folder / "scores.npz"
    command = [python, "-P", script, task, result, model, minutes or 10]
    peak = run_logged(command, ROOT, folder, KEEP_FREED_MEMORY)[1]
    with np.load(result) as found:
        facts = {key: found[key].item() for key in ("minutes", "epochs")} | {"GB": peak}
        return figures_of(expected, found["scores"]) | facts


def _released_code(scratch: Path) -> Path:
    if not (code := scratch / RELEASE).exists():
        subprocess.run(["git", "clone", "--quiet", "--no-checkout", ROOT, code], check=True)
        subprocess.run(["git", "-C", code, "checkout", "--quiet", RELEASE], check=True)
    return code


def print_table(results: dict[tuple[str, str], dict[str, Any]]) -> None:
    keys = list(dict.fromkeys(key for found in results.values() for key in found))
    print(f"| Set | By | {' | '.join(keys)} |\n{'|---' * (len(keys) + 2)}|")
    for place, found in results.items():
        values = (found.get(key) for key in keys)
        cells = (f"{v:.3f}" if isinstance(v, float) else str(v or "") for v in values)
        print(f"| {' | '.join([*place, *cells])} |")


def main(argv: Sequence[str]) -> None:
    define = Definer(values := flags.FlagValues())
    define.text("data", "The folder that holds the sets.")
    define.text("scratch", "A folder for the models and results.")
    define.text("sets", "The sets to fit.", _SETS)
    define.text("by", "The contenders. Any other than these two is timm's MODEL@SIZE.", _CONTENDERS)
    define.text("peers", "The Python that has timm.", str(ROOT / ".venv-peers/bin/python"))
    define.integer("minutes", None, "The time of each fit. Unset: fit's default.", low=1)
    cli.parse(values, argv, __doc__)
    if not (values.data and values.scratch):
        raise UsageError("give --data and --scratch")
    data, scratch = Path(values.data).absolute(), Path(values.scratch).absolute()
    results = {}
    for name in values.sets.split(","):
        domain, strangers = Domain(data / name), list[str]()
        for other in (each for each in _SETS.split(",") if each != name):
            photos = Domain(data / other).labelled("test")[0]
            strangers += photos[:: len(photos) // _OF_EACH_OTHER_SET][:_OF_EACH_OTHER_SET]
        for by in values.by.split(","):
            folder = scratch / f"{name}-{by}-{values.minutes or 'default'}"
            if not (kept := folder / "result.json").exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir(parents=True)
                if by == "polytag":
                    found = _fit(domain, ROOT, folder, values.minutes, strangers)
                elif by == RELEASE:
                    found = _fit(domain, _released_code(scratch), folder, values.minutes, ())
                else:
                    found = tuned_by_timm(domain, by, folder, values.minutes, values.peers)
                kept.write_text(json.dumps(found))
            results[name, by] = json.loads(kept.read_text())
    print_table(results)


if __name__ == "__main__":
    sys.exit(cli.run(main))
