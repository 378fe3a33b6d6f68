"""A photo library through `fit` and `predict --xmp`, with ExifTool as its photo manager.

  python -m benchmarks.library --corel FOLDER --scratch FOLDER [-- FIT FLAGS]

A third of Corel-5k's photos get their tags as keywords. The speeds are of its photos enlarged to 12
megapixels, each under several names.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from absl import flags

from polytag.benchmarks.commands import read_rows, run_command, write_rows
from polytag.benchmarks.harness import ROOT
from polytag.benchmarks.own_flags import Definer
from polytag.benchmarks.refit import enlarge
from polytag.benchmarks.second_round import Corel
from polytag.data_processing.readers.keywords import read_keywords
from polytag.data_processing.readers.photo_files import library_photos
from polytag.support import cli
from polytag.support.files import file_digest
from polytag.support.parallel import parallel_map
from polytag.support.process import cores

_LARGE_PHOTOS, _TAGGED, _WHOLE_LIBRARY = 200, (400, 2000), 50_000


def _write_keywords(keywords: dict[Path, set[str]], scratch: Path) -> None:
    rows = [(path, *[";".join(sorted(tags))] * 2) for path, tags in keywords.items()]
    table = write_rows(scratch / "keywords.csv", [("SourceFile", "Subject", "Keywords"), *rows])
    command = ["exiftool", "-q", "-overwrite_original", "-sep", ";", f"-csv={table}", "-@", "-"]
    subprocess.run(command, input="\n".join(map(str, keywords)), text=True, check=True)


def _guesses(library: Path) -> dict[Path, set[str]]:
    """Returns them as ExifTool reads them."""
    command = ["exiftool", "-q", "-r", "-j", "-struct", "-ext", "xmp", "-TagsList", str(library)]
    rows = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return {
        Path(row["SourceFile"]).with_suffix(""): {
            tag.removeprefix("polytag/") for tag in row["TagsList"] if tag.startswith("polytag/")
        }
        for row in rows
    }


def _labels(model: Path) -> set[tuple[str, ...]]:
    run_command("export_labels", model_dir=model, output=(table := model.with_suffix(".csv")))
    return {(row["image"], row["tag"], row["value"]) for row in read_rows(table)}


def _round_trip(corel: Corel, scratch: Path, fit_flags: Sequence[str]) -> None:
    library, model, truth = scratch / "library", scratch / "model", dict[Path, set[str]]()
    for at, name in enumerate(corel.names):
        path = library / str(2015 + at % 8) / f"Trip {at % 5}" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(corel.source["images"] / name, path)
        truth[path] = set(np.array(corel.classes)[corel.labels[at]])
    lots = np.random.RandomState(0).permutation(len(truth)) < len(truth) // 3
    own = {
        path: tags for (path, tags), lot in zip(truth.items(), lots, strict=True) if lot and tags
    }
    _write_keywords(own, scratch)
    digests = list(map(file_digest, truth))
    seconds = run_command("fit", *fit_flags, images=library, model_dir=model)
    choice = json.loads((model / "fit.json").read_text())["choice"]
    print(f"fit on {len(own):,} photos: {seconds:.0f} s, {choice['source']} {choice['image_size']}")
    labels = _labels(model)
    seconds = run_command("predict", "--xmp", images=library, model_dir=model)
    print(f"predict --xmp on {len(truth):,} photos: {seconds:.0f} s")
    guesses = _guesses(library)
    print(f"originals unchanged: {digests == list(map(file_digest, truth))}")
    run_command("predict", images=library, model_dir=model, result=scratch / "tags.jsonl")
    rows = map(json.loads, (scratch / "tags.jsonl").read_text().splitlines())
    given = {
        library / r["name"]: set(r["tags"]) - own.get(library / r["name"], set()) for r in rows
    }
    print(f"ExifTool reads every guess: {guesses == {p: t for p, t in given.items() if t}}")
    others = [path for path in truth if path not in own]
    right = sum(len(given[path] & truth[path]) for path in others)
    made, wanted = (sum(len(tags[path]) for path in others) for tags in (given, truth))
    print(
        f"{made:,} guesses on the others: precision {right / made:.3f}, recall {right / wanted:.3f}"
    )
    print(f"{sum(len(given[path]) for path in own):,} further guesses on photos with keywords")
    seconds = run_command("fit", images=library, model_dir=model)
    print(f"a second fit sees the same labels: {labels == _labels(model)}, in {seconds:.0f} s")


def _linked(photos: list[Path], folder: Path, count: int) -> Path:
    for number in range(count):
        (path := folder / f"{number // 500}/{number}.jpg").parent.mkdir(parents=True, exist_ok=True)
        os.link(photos[number % len(photos)], path)
    return folder


def _speeds(corel: Corel, scratch: Path) -> None:
    pairs = [
        (corel.source["images"] / n, scratch / "large" / n) for n in corel.names[:_LARGE_PHOTOS]
    ]
    list(parallel_map(enlarge, pairs, cores()))
    photos = [path for _, path in pairs]
    _write_keywords({path: {"sky", "sea", "sun"} for path in photos}, scratch)
    whole, start = _linked(photos, scratch / "whole", _WHOLE_LIBRARY), time.perf_counter()
    found = sum(len(each.keywords) == 3 for each in read_keywords(whole, library_photos(whole)))
    print(f"keywords of {found:,} photos: {found / (time.perf_counter() - start):,.0f} a second")
    times = []
    for count in _TAGGED:
        folder, start = _linked(photos, scratch / str(count), count), time.perf_counter()
        words = ["tools.predict", "--xmp", f"--images={folder}", f"--model_dir={scratch / 'model'}"]
        process = subprocess.Popen(
            [sys.executable, "-m", *words], cwd=ROOT, stderr=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise RuntimeError(f"predict failed on {folder}")
        times.append(time.perf_counter() - start)
        print(f"tagging {count:,}: {times[-1]:.0f} s, {usage.ru_maxrss / 1e6:.2f} GB at most")
    each = (times[1] - times[0]) / (_TAGGED[1] - _TAGGED[0])
    print(
        f"{1 / each:.1f} a second, or {_WHOLE_LIBRARY * each / 3600:.1f} h for {_WHOLE_LIBRARY:,}"
    )


def main(argv: Sequence[str]) -> None:
    values = flags.FlagValues()
    add = Definer(values)
    add.text("corel", "Corel-5k's folder.")
    add.text("scratch", "A new folder for the photos and the model.")
    fit_flags = cli.parse(values, argv, __doc__, required=["corel", "scratch"], positional=20)
    (scratch := Path(values.scratch).resolve()).mkdir(parents=True)
    corel = Corel(Path(values.corel).resolve(), scratch, ())
    _round_trip(corel, scratch, fit_flags)
    _speeds(corel, scratch)


if __name__ == "__main__":
    sys.exit(cli.run(main))
