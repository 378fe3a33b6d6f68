"""Time and memory of `convert` for each form of annotations.

  python -m benchmarks.reading

The pictures are 8 x 8, so that reading the annotations weighs as much as it ever can.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from absl import flags
from PIL import Image

from polytag.benchmarks.own_flags import Definer
from polytag.support import cli
from polytag.support.console import progress

_ROOT = Path(__file__).resolve().parents[1]
# A small process in between, since a child's peak memory starts at its parent's.
_MEASURE = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""
_CLASSES = [f"class_{number}" for number in range(40)]


def _write(path: Path, *parts: Iterable[str]) -> Path:
    with open(path, "w", encoding="utf-8") as stream:
        stream.writelines(f"{line}\n" for part in parts for line in part)
    return path


def _pictures(folder: Path, count: int) -> None:
    """Links to a few files, which spares the disk."""
    folder.mkdir()
    for number in progress(range(count), desc="pictures"):
        if number < 256:
            pixels = np.random.default_rng(number).integers(0, 256, (8, 8, 3), np.uint8)
            Image.fromarray(pixels).save(folder / f"p{number}.jpg")
        else:
            os.link(folder / f"p{number % 256}.jpg", folder / f"p{number}.jpg")


def _forms(folder: Path, count: int) -> dict[str, Path]:
    folder.mkdir()
    drawn = np.random.default_rng(0).random((count, len(_CLASSES))).argsort(1)[:, :3].tolist()
    rows = [(f"p{n}", own, [_CLASSES[i] for i in own]) for n, own in enumerate(drawn)]
    coco = {
        "images": [{"id": n, "file_name": f"p{n}.jpg"} for n in range(count)],
        "annotations": [{"image_id": n, "category_id": i} for n in range(count) for i in drawn[n]],
        "categories": [{"id": i, "name": name} for i, name in enumerate(_CLASSES)],
    }
    forms: dict[str, tuple[Iterable[str], ...]] = {
        "ML-Images list": ((f"{p}.jpg\t" + "\t".join(f"{i}:1" for i in o) for p, o, _ in rows),),
        "Tags": (["image,tags"], (f"{p}.jpg,{' '.join(tags)}" for p, _, tags in rows)),
        "Tags, no endings": (["image,tags"], (f"{p},{' '.join(tags)}" for p, _, tags in rows)),
        "40 class columns": (
            [",".join(["image", *_CLASSES])],
            (f"{p}.jpg," + ",".join("01"[c in tags] for c in _CLASSES) for p, _, tags in rows),
        ),
        "Open Images": (
            ["ImageID,Source,LabelName,Confidence"],
            (f"{p},human,{tag},1" for p, _, tags in rows for tag in tags),
        ),
        "JSON Lines": ((json.dumps({"file_name": f"{p}.jpg", "labels": t}) for p, _, t in rows),),
        "COCO": ([json.dumps(coco)],),
    }
    return {
        name: _write(folder / f"{n}.txt", *parts) for n, (name, parts) in enumerate(forms.items())
    }


def _convert(images: Path, labels: Path) -> tuple[float, float]:
    """Seconds, and the peak bytes of the largest process."""
    output = images.with_name("records")
    arguments = f"--images={images}", f"--labels={labels}", f"--output={output}/train"
    began = time.perf_counter()
    with tempfile.TemporaryFile() as log:
        command = [sys.executable, "-c", _MEASURE, sys.executable, "-m", "tools.convert"]
        done = subprocess.run(
            [*command, *arguments], cwd=_ROOT, stdout=subprocess.PIPE, stderr=log, check=True
        )
    seconds = time.perf_counter() - began
    shutil.rmtree(output)
    return seconds, float(done.stdout.split()[-1]) * 1024


def main(argv: Sequence[str]) -> None:
    values = flags.FlagValues()
    add = Definer(values)
    add.integer(
        "images", 100_000, "Of the timed tables. Memory is compared with half as many.", low=10
    )
    add.integer("rounds", 3, "Runs of each form.", low=1)
    add.integer("rows", 10_000_000, "Of one long table over the same images; 0 leaves it out.")
    cli.parse(values, argv, __doc__)
    count = values.images
    with tempfile.TemporaryDirectory() as scratch:
        _pictures(images := Path(scratch, "images"), count)
        few, many = (_forms(Path(scratch, str(size)), size) for size in (count // 2, count))
        for name, labels in many.items():
            seconds, peak = np.median([_convert(images, labels) for _ in range(values.rounds)], 0)
            growth = (peak - _convert(images, few[name])[1]) / (count - count // 2)
            print(
                f"{name}: {count / seconds:.0f} images/s, {growth:.0f} bytes an image", flush=True
            )
        if each := values.rows // count:
            lines = (f"p{n}.jpg,class_{(n + k) % 500}" for n in range(count) for k in range(each))
            table = _write(Path(scratch, "long.csv"), ["image,label"], lines)
            took, peak = _convert(images, table)
            print(f"{each * count:,} rows: {took:.0f} s, {peak / 1e6:.0f} MB")


if __name__ == "__main__":
    sys.exit(cli.run(main))
