"""Times the labelling page on 50,000 made-up photos whose features are cached, with 200 tags.

  python -m benchmarks.large_collection --scratch FOLDER

The features are SigLIP's in size, and random around 500 centres. A wait is from pressing "Confirm"
to the next grid. Before that, the user looks for as long as the tags' figures take to follow.
"""

import contextlib
import io
import os
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from absl import flags
from PIL import Image

from polytag.benchmarks.label_page import LabelPage, labelling
from polytag.benchmarks.own_flags import Definer
from polytag.data_processing.records.fingerprints import fingerprint
from polytag.settings.commands import LABEL
from polytag.settings.config import Config
from polytag.support import cli
from polytag.support.errors import UsageError
from polytag.support.process import load_tensorflow

load_tensorflow()
from polytag.tagger.fit.budget import Budget
from polytag.tagger.fit.choice import SIGLIP
from polytag.tagger.fit.planning import Planner
from polytag.tagger.model.folder import TaggerFolder

_TAGS, _CENTRES, _DECISIONS, _TIMED_GRIDS = 200, 500, 5000, 100
_BACKBONE = {"pretrain_ckpt": SIGLIP, "image_size": 160, "precision": "int8"}


def _make_photos(folder: Path, count: int) -> None:
    config = LABEL.check({"model_dir": str(folder)} | _BACKBONE)[Config]
    cache = Planner(config, TaggerFolder(folder), Budget(1)).as_given().frozen.cache
    random = np.random.default_rng(0)
    centres = random.standard_normal((_CENTRES, cache.width), np.float32)
    folder.mkdir(parents=True)
    for numbers in np.array_split(np.arange(count), -(-count // 1000)):
        keys = []
        for number in numbers:
            picture = Image.fromarray(random.integers(256, size=(6, 8, 3), dtype=np.uint8))
            picture.resize((160, 120)).save(buffer := io.BytesIO(), "JPEG")
            (folder / f"{number}.jpg").write_bytes(buffer.getvalue())
            keys.append(fingerprint(buffer.getvalue()))
        noise = random.standard_normal((len(numbers), cache.width), np.float32)
        cache.add(np.array(keys, np.uint64), centres[numbers % _CENTRES] + 2 * noise)


def _has(name: str, tag: str) -> bool:
    """A tag has a twentieth of the centres, and a few other photos."""
    number, own = int(name[:-4]), int(tag.split("-")[1])
    return (number % _CENTRES + own) % 20 == 0 or (number + own) % 97 == 0


def _waits(page: LabelPage, grids: int, tag: str = "") -> str:
    grid, seconds = page.ask("grid", tag=tag), []
    for _ in range(grids):
        page.wait()
        start = time.perf_counter()
        page.answer(grid, _has)
        page.state()
        grid = page.ask("grid", tag=tag)
        seconds.append(time.perf_counter() - start)
    median, late = np.percentile(seconds, [50, 95])
    return f"median {median:.2f} s, 95th percentile {late:.2f} s"


@contextlib.contextmanager
def _timed_start(what: str, **given: Any) -> Iterator[LabelPage]:
    start = time.perf_counter()
    with labelling(**given) as page:
        while not (tiles := page.ask("find")["tiles"]):
            time.sleep(0.1)
        assert page.fetch("").status == page.fetch(f"photos/{tiles[0]['id']}").status == 200
        print(f"{what}: the page has photos after {time.perf_counter() - start:.1f} s", flush=True)
        while (grid := page.ask("grid"))["is_early"] or not grid["tiles"]:
            time.sleep(0.5)
        print(f"  the model's first grid after {time.perf_counter() - start:.0f} s")
        page.wait()
        print(f"  all features and figures after {time.perf_counter() - start:.0f} s", flush=True)
        yield page
        assert page.process
        status = Path(f"/proc/{page.process.pid}/status").read_text()
        print(f"  peak memory {int(status.split('VmHWM:')[1].split()[0]) * 1024 / 1e9:.2f} GB")


def main(argv: Sequence[str]) -> None:
    define = Definer(values := flags.FlagValues())
    define.text("scratch", "A folder for the photos, the cache and the model.")
    define.integer("photos", 50_000, "The size of the collection.", low=2 * _DECISIONS)
    cli.parse(values, argv, __doc__)
    if not values.scratch:
        raise UsageError("give --scratch")
    scratch = Path(values.scratch).absolute()
    os.environ.setdefault("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(scratch / "cache")
    if not (photos := scratch / f"photos-{values.photos}").exists():
        _make_photos(photos, values.photos)
    (names := scratch / "tags.txt").write_text("\n".join(f"kind-{n}" for n in range(_TAGS)))
    shutil.rmtree(model := scratch / "model", ignore_errors=True)
    grids = -(-_DECISIONS // 48)
    with _timed_start(
        "A new folder", model_dir=model, images=photos, classes=names, **_BACKBONE
    ) as page:
        print(f"  the first {_DECISIONS:,} decisions: {_waits(page, grids)}")
    with _timed_start("A restart", model_dir=model) as page:
        print(f"  {_TIMED_GRIDS} more grids, of all tags in turn: {_waits(page, _TIMED_GRIDS)}")
        print(f"  {_DECISIONS:,} more decisions, all on one tag: {_waits(page, grids, 'kind-0')}")
        start = time.perf_counter()
        page.act("undo", change=page.state()["undo"]["change"])
        page.ask("grid")
        print(f"  an undo and its grid: {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    sys.exit(cli.run(main))
