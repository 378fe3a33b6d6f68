"""What differs when records go to a bucket, where nothing can be renamed or locked.

A split is visible once its manifest is there. Until then its plan tells readers to wait.
"""

import dataclasses
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from polytag.data_processing.conversion.earlier_output import PLAN, converted_files
from polytag.data_processing.conversion.shard_writer import SplitWriter
from polytag.data_processing.records.manifest import MANIFEST
from polytag.support.buckets import PARALLEL_REQUESTS, BucketPath, Location, delete_all
from polytag.support.console import progress
from polytag.support.files import atomic_open, remove_tree
from polytag.support.parallel import parallel_map

_PARALLEL_UPLOADS = 4
_ASIDE = ".records.replacing"


def _in_bucket(path: Location) -> BucketPath:
    assert isinstance(path, BucketPath)
    return path


def uploaded(
    output: SplitWriter, numbers: Sequence[int], write: Callable[[SplitWriter], Iterator[int]]
) -> Iterator[int]:
    """Passes on what `write` yields for each of these shards, once that shard is in the bucket.

    `write` works in a scratch folder, since its forked processes must not use the client.
    """

    def upload(done: tuple[int, int]) -> int:
        number, images = done
        for place in (SplitWriter.shard, SplitWriter.receipt):
            with place(local, number).open("rb") as stream:
                _in_bucket(place(output, number)).upload(stream)
            place(local, number).unlink()
        return images

    with tempfile.TemporaryDirectory(prefix="polytag-") as scratch:
        local = dataclasses.replace(output, folder=Path(scratch))
        yield from parallel_map(upload, zip(numbers, write(local), strict=True), _PARALLEL_UPLOADS)


def aside(output: SplitWriter) -> SplitWriter:
    """Where the records are built that are to replace those of `output`."""
    return dataclasses.replace(output, folder=output.folder / _ASIDE)


def swap_in(outputs: Sequence[SplitWriter]) -> None:
    """The new records stay aside until all are in place, so that a rerun can finish the swap."""
    for output in outputs:
        old = [_in_bucket(path) for path in converted_files(output.folder)]
        with atomic_open(output.folder / PLAN) as stream:
            stream.write("{}")
        (output.folder / MANIFEST).unlink()
        delete_all(path for path in old if path != output.folder / PLAN)

    def copy(path: BucketPath) -> None:
        path.copy_to(path.parent.parent / path.name)

    for output in outputs:
        new = [path for path in _in_bucket(aside(output).folder).iterdir() if path.name != MANIFEST]
        for _ in progress(parallel_map(copy, new, PARALLEL_REQUESTS), total=len(new), unit="file"):
            pass
    for output in outputs:
        copy(_in_bucket(aside(output).folder / MANIFEST))
    for output in outputs:
        remove_tree(aside(output).folder)
