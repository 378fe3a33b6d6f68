"""Region tagging and the search for wrong labels, measured on the demo's pictures.

python -m benchmarks.demo_checks      (after `make demo`)
"""

import csv
import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from absl import flags

from polytag.benchmarks.own_flags import Definer
from polytag.data_processing.sources.demo_digits import NAMES
from polytag.support import cli
from polytag.tools import convert, predict, report
from polytag.tools.demo import TRAINING_FLAGS
from polytag.train import main as train

_FLIPPED, _TOP = 0.05, 50


def _rows(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))


def regions(demo: Path, scratch: Path) -> None:
    boxes, result = demo / "val_boxes.csv", scratch / "regions.jsonl"
    pictures = [f"--images={demo / 'val.txt'}", f"--image_root={demo / 'images'}"]
    predict.main(
        [f"--model_dir={demo / 'native'}", *pictures, f"--boxes={boxes}", f"--result={result}"]
    )
    firsts = [next(iter(json.loads(line)["tags"])) for line in result.read_text().splitlines()]
    right = [row["digit"] == first for row, first in zip(_rows(boxes), firsts, strict=True)]
    print(f"a box ranks its digit first in {np.mean(right):.1%} of {len(right)} boxes")


def wrong_labels(demo: Path, scratch: Path) -> None:
    """Flips 5 % of the cells of both splits, trains on them, and reads the report's list."""
    random, flipped = np.random.default_rng(0), set()
    for split in ("train", "val"):
        with open(scratch / f"{split}.txt", "w") as stream:
            for name, *tags in map(str.split, (demo / f"{split}.txt").read_text().splitlines()):
                flips = set(np.flatnonzero(random.random(len(NAMES)) < _FLIPPED).tolist())
                flipped |= {(name, NAMES[digit]) for digit in flips}
                print(name, *sorted({int(tag[0]) for tag in tags} ^ flips), sep="\t", file=stream)
        source = [f"--images={demo / 'images'}", f"--classes={demo / 'classes.txt'}"]
        convert.main([*source, f"--labels={scratch / split}.txt", f"--output={scratch / split}"])
    places = [f"--data_dir={scratch}", f"--model_dir={scratch / 'model'}"]
    train([*places, *TRAINING_FLAGS])
    report.main([*places, f"--output={scratch / 'report.html'}"])
    suspects = _rows(scratch / "report.suspects.csv")[:_TOP]
    found = sum((row["name"], row["tag"]) in flipped for row in suspects)
    print(f"{found} of the top {_TOP} suspects are flipped labels")


def main(argv: Sequence[str]) -> None:
    values = flags.FlagValues()
    Definer(values).text("demo", "The demo's folder.", "out/demo")
    cli.parse(values, argv, __doc__)
    with tempfile.TemporaryDirectory() as scratch:
        regions(Path(values.demo), Path(scratch))
        wrong_labels(Path(values.demo), Path(scratch))


if __name__ == "__main__":
    sys.exit(cli.run(main))
