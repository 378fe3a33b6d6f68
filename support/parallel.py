"""A bounded, ordered parallel map."""

import collections
import itertools
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from polytag.support.errors import UserError

Item = TypeVar("Item")
Result = TypeVar("Result")


def _follow_parent() -> None:
    """Ends a worker when its parent dies, so that a killed run stops writing at once."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent = multiprocessing.parent_process()
    assert parent is not None

    def wait() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


def parallel_map(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    workers: int,
    processes: bool = False,
    ahead: int = 2,
) -> Iterator[Result]:
    """Yields results in order, with at most `ahead` items per worker in flight.

    Processes are forked, which is safe only before TensorFlow or a server has started threads.
    Otherwise threads do the work; image codecs and hashes release the interpreter lock.
    """
    pool: Executor
    is_alone = (
        threading.current_thread() is threading.main_thread() and "tensorflow" not in sys.modules
    )
    if processes and workers > 1 and sys.platform == "linux" and is_alone:
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _follow_parent)
    else:
        pool = ThreadPoolExecutor(workers)
    pending: collections.deque[Future[Result]] = collections.deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > ahead * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        raise UserError("a worker process was killed (out of memory?); run again") from None
    finally:
        pool.shutdown(cancel_futures=True)


def in_batches(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    """The last may be short."""
    waiting = iter(items)
    return iter(lambda: list(itertools.islice(waiting, size)), [])
