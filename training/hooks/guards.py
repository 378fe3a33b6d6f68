"""Ways for a run to stop in good order."""

import contextlib
import os
import select
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

from polytag.training.hooks.base import Hook, StepResult
from polytag.training.run import Run


@contextlib.contextmanager
def stop_on_signals(run: Run) -> Iterator[None]:
    """SIGTERM and Ctrl-C finish the step and save. A second Ctrl-C ends the process at once."""

    def handle(number: int, frame: Any) -> None:
        run.signalled = True
        run.stop(f"received {signal.Signals(number).name}", interrupted=True)
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.SIG_DFL)

    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGINT) if on_main_thread else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)


class StopFile(Hook):
    """`touch MODEL_DIR/STOP`. The file is removed, so that the next launch carries on."""

    def after_step(self, run: Run, result: StepResult) -> None:
        if run.folder.stop_file.exists():
            run.folder.stop_file.unlink(missing_ok=True)
            run.stop(f"found {run.folder.stop_file}", interrupted=True)


def _in_foreground() -> bool:
    """Reading the terminal from a background job would suspend the process."""
    try:
        return os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
    except (OSError, ValueError, AttributeError):
        return False


class ContinuePrompt(Hook):
    def after_epoch(self, run: Run, entry: dict[str, Any]) -> None:
        seconds = run.config.ask_continue
        if (
            not seconds
            or run.stop_reason
            or run.step >= run.config.max_iter
            or not _in_foreground()
        ):
            return
        print(f"\nContinue? [Y/n] (yes in {seconds:g} s) ", end="", file=sys.stderr, flush=True)
        if not select.select([sys.stdin], [], [], seconds)[0]:
            print(file=sys.stderr)
        elif sys.stdin.readline().strip().lower() in ("n", "no"):
            run.stop("the answer was no", interrupted=True)
