"""Messages and progress bars, both on standard error."""

import logging
import sys
from typing import Any

from tqdm import tqdm

log = logging.getLogger("polytag")


class _BesideBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)


def show_messages(level: int = logging.INFO) -> None:
    """Prints polytag's messages, unless the caller has given its logger a handler."""
    if not log.handlers:
        log.addHandler(_BesideBars())
        log.setLevel(level)
        log.propagate = False


class _WholeLines:
    """In a log file, each drawing of a bar is a line of its own."""

    def write(self, text: str) -> None:
        if text := text.strip():
            print(text, file=sys.stderr, flush=True)

    def flush(self) -> None:
        pass


def progress(iterable: Any = None, **options: Any) -> Any:
    """A bar for work that turns out long. In a log file it is redrawn rarely."""
    shown: dict[str, Any] = {"mininterval": 0.2, "delay": 1, "dynamic_ncols": True}
    if not sys.stderr.isatty():
        shown = {"mininterval": 15, "delay": 15, "file": _WholeLines(), "ncols": 90, "position": 0}
    shown |= {"unit": "img", "miniters": 1, "leave": False}
    return tqdm(iterable, **shown | options)
