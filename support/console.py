"""Messages and progress bars, both on standard error."""

import contextlib
import functools
import logging
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any

log = logging.getLogger("polytag")
_bars: weakref.WeakSet[Any] = weakref.WeakSet()


@functools.cache
def _bar_type() -> Any:
    from tqdm import tqdm  # Only now, since it would add a fifth to the time of --help.

    # tqdm's own monitor would outlive the work, and its lock fix multiprocessing's start method.
    bar: Any = type("Bar", (tqdm,), {"monitor_interval": 0})
    bar.set_lock(threading.RLock())
    return bar


class _BesideBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        _bar_type().write(prefix + record.getMessage(), file=sys.stderr)


@contextlib.contextmanager
def messages_shown() -> Iterator[None]:
    """Prints polytag's messages meanwhile, unless the caller has given its logger a handler."""
    handler, level, propagate = _BesideBars(), log.level, log.propagate
    if not log.handlers:
        log.addHandler(handler)
        log.setLevel(level or logging.INFO)
        log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate


@contextlib.contextmanager
def quietly(every_thread: bool = False) -> Iterator[None]:
    """Drops this thread's messages meanwhile, for work that was commented on when first done."""
    thread = threading.get_ident()

    def is_another_threads(record: logging.LogRecord) -> bool:
        return record.thread != thread and not every_thread

    log.addFilter(is_another_threads)
    try:
        yield
    finally:
        log.removeFilter(is_another_threads)


class _WholeLines:
    """In a log file, each drawing of a bar is a line of its own."""

    def write(self, text: str) -> None:
        if text := text.strip():
            print(text, file=sys.stderr, flush=True)

    def flush(self) -> None:
        pass


def progress(iterable: Any = None, **options: Any) -> Any:
    """Returns a bar for work that turns out long. In a log file it is redrawn rarely."""
    shown: dict[str, Any] = {"mininterval": 0.2, "delay": 1, "dynamic_ncols": True}
    if not (sys.stderr.isatty() or "ipykernel" in sys.modules):  # A notebook redraws a line too.
        shown = {"mininterval": 15, "delay": 15, "file": _WholeLines(), "ncols": 90, "position": 0}
    shown |= {"unit": "img", "miniters": 1, "leave": False}
    _bars.add(bar := _bar_type()(iterable, **shown | options))
    return bar


@contextlib.contextmanager
def bars_closed_on_failure() -> Iterator[None]:
    """A bar that failed work leaves open would be drawn again, below the error message."""
    try:
        yield
    except BaseException:
        for bar in list(_bars):
            bar.close()
        raise
