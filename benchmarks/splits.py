"""What choosing a validation split and checking for overlap cost at ML-Images' size.

  python -m benchmarks.splits [--images=17600000]

All run on made-up thumbnails and fingerprints, in a process of their own. The shards are sparse
files, since the check reads none.
"""

import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from absl import flags

from polytag.benchmarks.own_flags import Definer
from polytag.data_processing.images.near_duplicates import PERCEPTUAL_HASH, near_copies
from polytag.data_processing.images.scenes import scene_links
from polytag.data_processing.records import manifest
from polytag.data_processing.records.split import open_split
from polytag.data_processing.records.statistics import without_training_images
from polytag.data_processing.records.tfrecord import FRAME_BYTES
from polytag.support import cli

_SHARD, _LENGTH, _PLANTED, _SCENE_SAMPLE = 1024, 100, 10_000, 65_536


def _write_split(folder: Path, images: int, seed: int) -> None:
    numbers, size = np.arange(images // _SHARD * _SHARD), _LENGTH + FRAME_BYTES
    index = np.zeros(len(numbers), manifest.INDEX_TYPE)
    index["shard"], index["offset"], index["length"] = (
        numbers // _SHARD,
        numbers % _SHARD * size,
        _LENGTH,
    )
    names = [f"part-{number:05d}.tfrecords" for number in range(images // _SHARD)]
    folder.mkdir()
    for name in names:
        with open(folder / name, "wb") as stream:
            stream.truncate(_SHARD * size)
    shards = [{"file": name, "images": _SHARD, "bytes": _SHARD * size} for name in names]
    described = manifest.Manifest("polytag", ["0"], shards, [1], [1], 1)
    fingerprints = np.random.default_rng(seed).integers(0, 2**64, len(index), np.uint64)
    manifest.write_manifest(folder, described, [index], [fingerprints])


def _write_all(folder: Path, images: int) -> str:
    """The first thumbnails return at the end, changed about as much as by resizing."""
    _write_split(folder / "train", images, 0)
    _write_split(folder / "val", max(_SHARD, images // 10), 1)
    hashes, random = (
        np.memmap(folder / "hashes", PERCEPTUAL_HASH, "w+", shape=images),
        np.random.default_rng(0),
    )
    hashes["pixels"] = 1
    for start in range(0, images, 1 << 16):
        part = hashes["cells"][start : start + (1 << 16)]
        part[:] = random.integers(8, 248, part.shape, np.uint8)
    for name in ("detail", "colours"):
        part = hashes[name][:_SCENE_SAMPLE]
        part[:] = random.integers(0, 64, part.shape, np.uint8)
    first = hashes["cells"][:_PLANTED]
    hashes["cells"][-_PLANTED:] = first + random.integers(-6, 7, first.shape)
    hashes.flush()
    return f"made up {images:,} images"


def _overlap(folder: Path, images: int) -> str:
    without_training_images({"val": open_split(folder / "val")}, open_split(folder / "train"))
    return "opened both splits and checked their overlap"


def _search(folder: Path, images: int) -> str:
    pairs = near_copies(np.asarray(np.memmap(folder / "hashes", PERCEPTUAL_HASH, "r")))
    found = int((pairs.right - pairs.left == images - _PLANTED).sum())
    mapped = images * PERCEPTUAL_HASH.itemsize / 1e9
    return f"found {found:,} of {_PLANTED:,} near-copies, in {mapped:.1f} GB of mapped thumbnails"


def _scenes(folder: Path, images: int) -> str:
    hashes = np.asarray(np.memmap(folder / "hashes", PERCEPTUAL_HASH, "r"))[:_SCENE_SAMPLE]
    scene_links(hashes, np.arange(len(hashes)))
    return f"searched {len(hashes):,} images for scenes"


def _measured(work: Callable[[Path, int], str], folder: Path, images: int) -> None:
    began, text = time.perf_counter(), work(folder, images)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"{text}: {time.perf_counter() - began:.1f} s, peak memory {peak:.2f} GB", flush=True)


def main(argv: Sequence[str]) -> int:
    values = flags.FlagValues()
    Definer(values).integer("images", 17_600_000, "Training images.", low=2 * _PLANTED)
    cli.parse(values, argv, __doc__)
    with tempfile.TemporaryDirectory() as scratch:
        for work in (_write_all, _overlap, _search, _scenes):
            arguments = work, Path(scratch), values.images
            process = multiprocessing.get_context("fork").Process(target=_measured, args=arguments)
            process.start()
            process.join()
            if process.exitcode:
                return 1
    return 0


if __name__ == "__main__":
    sys.exit(cli.run(main))
