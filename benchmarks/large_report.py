"""The report at ML-Images' size: `python -m benchmarks.large_report --photos FOLDER`.

The scores are synthetic. The folder's photos are repeated, under names like ML-Images'.
"""

import os
import shutil
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from absl import flags
from scipy import special
from selenium import webdriver

from polytag.benchmarks.own_flags import Definer
from polytag.data_processing.records.split import open_split
from polytag.evaluation.figures import Figures
from polytag.evaluation.metrics import Evaluator
from polytag.evaluation.report.page import Report
from polytag.evaluation.report.scored import ScoredSplit
from polytag.evaluation.report.suspects import find_suspects
from polytag.support import cli
from polytag.tools import convert

_CLASSES, _TAGS_PER_PHOTO, _BATCH, _OPENINGS = 11_166, 9, 1000, 5


def _records(photos: Path, count: int, scratch: Path) -> Path:
    files = sorted(photos.resolve().iterdir())
    names = [f"{number:08d}_a1b2c3d4e5_o.jpg" for number in range(count)]
    for number, name in enumerate(names):
        (scratch / name).symlink_to(files[number % len(files)])
    (labels := scratch / "list.txt").write_text("".join(f"{name}\t0\n" for name in names))
    convert.main([f"--images={scratch}", f"--labels={labels}", f"--output={scratch / 'val'}"])
    return scratch / "val"


def _write(records: Path, page: Path) -> float:
    """Returns the seconds from the scores to the page."""
    scored, evaluator = ScoredSplit("val", open_split(records)), Evaluator(_CLASSES)
    random, thresholds = np.random.default_rng(0), np.full(_CLASSES, 0.5, np.float32)
    for done in range(0, len(scored.split), _BATCH):
        shape = min(_BATCH, len(scored.split) - done), _CLASSES
        labels = (random.random(shape) < _TAGS_PER_PHOTO / _CLASSES).astype(np.float32)
        scores = special.expit(random.standard_normal(shape, np.float32) + 3.5 * (labels - 1))
        scored.add(scores, labels)
        evaluator.add(scores, labels)
    names, figures = (
        [f"a class of things {n}" for n in range(_CLASSES)],
        Figures(evaluator.result()),
    )
    start = time.perf_counter()
    suspects = find_suspects([scored], thresholds, 500)
    report = Report(page.parent, names, [], thresholds, figures, "Synthetic", [scored], suspects)
    report.write_page(page, "suspects.csv")
    return time.perf_counter() - start


def _seconds_to_open(page: Path) -> float:
    """In a new browser, until the table of tags is there."""
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or ""
    quiet = ("--disable-background-networking", "--disable-component-update")
    for argument in ("--headless", *quiet, *["--no-sandbox"] * (os.geteuid() == 0)):
        options.add_argument(argument)
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as chrome:
        start = time.perf_counter()
        chrome.get(page.as_uri())
        chrome.find_element("css selector", "#classes td a")
        return time.perf_counter() - start


def main(argv: Sequence[str]) -> None:
    values = flags.FlagValues()
    add = Definer(values)
    add.text("photos", "A folder of photos.")
    add.integer("images", 40_000, "The size of the evaluated split.", low=1)
    cli.parse(values, argv, __doc__, required=["photos"])
    with tempfile.TemporaryDirectory() as scratch:
        page = Path(scratch, "report.html")
        seconds = _write(_records(Path(values.photos), values.images, Path(scratch)), page)
        openings = sorted(_seconds_to_open(page) for _ in range(_OPENINGS))
        print(
            f"{page.stat().st_size / 1e6:.1f} MB, written in {seconds:.0f} s; it opens in "
            f"{openings[0]:.1f} to {openings[-1]:.1f} s"
        )


if __name__ == "__main__":
    sys.exit(cli.run(main))
