"""Brings a window's bytes from a bucket into files in memory, where TensorFlow reads them.

Handing them over as Python strings would copy each under the interpreter's lock, and TensorFlow's
own `gs://` has no counterpart for S3.
"""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import IO

import numpy as np

from polytag.data_processing.pipeline.read_plans import BYTES, OFFSET, SHARD, ReadPlan
from polytag.support.buckets import PARALLEL_REQUESTS, Location, read_range

_FILES = 8  # Writers of one file take turns.


def _nameless_file() -> IO[bytes]:
    """Not even a killed run leaves it behind."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("polytag"), "r+b")
    return tempfile.TemporaryFile()


class _Spool:
    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._files = np.array(
            [stack.enter_context(_nameless_file()).fileno() for _ in range(_FILES)]
        )

    def fill(self, plan: ReadPlan, shards: Sequence[Location], pool: Executor) -> None:
        def fetch(read: list[int], file: int, place: int) -> None:
            os.pwrite(file, read_range(shards[read[SHARD]], read[OFFSET], read[BYTES]), place)

        reads, files = plan.reads.copy(), np.resize(self._files, len(plan.reads)).tolist()
        for own in (reads[first::_FILES] for first in range(_FILES)):
            own[:, OFFSET] = own[:, BYTES].cumsum() - own[:, BYTES]
        jobs = zip(plan.reads.tolist(), files, reads[:, OFFSET].tolist(), strict=True)
        self._requests = [pool.submit(fetch, *job) for job in jobs]
        self._names = np.array([b"/dev/fd/%d" % file for file in files], object)
        self._plan = plan._replace(reads=reads)

    def filled(self) -> tuple[np.ndarray, ReadPlan]:
        for request in self._requests:
            request.result()
        return self._names, self._plan


def spooled(
    plans: Iterable[ReadPlan], shards: Sequence[Location]
) -> Iterator[tuple[np.ndarray, ReadPlan]]:
    """Each plan as it applies to local files, with the file's name for each read.

    They hold the window until the next is asked for. That one is fetched meanwhile.
    """
    with contextlib.ExitStack() as stack:
        filling, ready, begun = _Spool(stack), _Spool(stack), False
        pool = ThreadPoolExecutor(PARALLEL_REQUESTS)
        stack.callback(pool.shutdown, cancel_futures=True)
        for plan in plans:
            filling.fill(plan, shards, pool)
            if begun:
                yield ready.filled()
            filling, ready, begun = ready, filling, True
        if begun:
            yield ready.filled()
