"""The task that all contenders get, and a stopwatch. Needs only NumPy, so peers import it too."""

import itertools
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

CLASSES, TAGS, SIZE = 11_166, 9, 224
WARM_UP_STEPS = 2
FEATURE_WARM_UP = 3  # polytag runs one batch alone, and its memory settles with the first pair.


def write_list(path: Path, photos: list[Path], count: int) -> None:
    """`count` links to the photos, beside a list that gives each nine random tags."""
    random = np.random.default_rng(0)
    with open(path, "w") as stream:
        for number, photo in zip(range(count), itertools.cycle(photos)):
            link = path.parent / f"{number // 1000}" / f"{number:08d}{photo.suffix}"
            link.parent.mkdir(exist_ok=True)
            if not link.exists():
                link.symlink_to(photo.resolve())
            tags = (f"{tag}:1" for tag in random.choice(CLASSES, TAGS, replace=False))
            print(link.relative_to(path.parent), *tags, sep="\t", file=stream)


def read_list(path: str) -> list[tuple[Path, list[int]]]:
    rows = (line.split("\t") for line in Path(path).read_text().splitlines())
    return [(Path(path).parent / row[0], [int(tag[:-2]) for tag in row[1:]]) for row in rows]


def rate(batches: Iterable[Any], batch_size: int, warm_up: int, steps: int) -> float:
    """Images per second over `steps` batches, after `warm_up` that are not counted."""
    times = [time.perf_counter() for _ in itertools.islice(batches, warm_up + steps)]
    return steps * batch_size / (times[warm_up + steps - 1] - times[warm_up - 1])
