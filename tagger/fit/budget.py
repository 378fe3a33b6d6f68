"""The time that a fit may take."""

import contextlib
import time
from collections.abc import Iterator


def in_words(seconds: float) -> str:
    return f"{max(1, round(seconds))} s" if seconds < 90 else f"{seconds / 60:,.1f} min"


class Budget:
    """It runs from its creation."""

    def __init__(self, minutes: float) -> None:
        self.seconds, self._start = 60 * minutes, time.monotonic()

    @property
    def used(self) -> float:
        return time.monotonic() - self._start

    @property
    def left(self) -> float:
        return self.seconds - self.used

    def deadline(self, reserve: float) -> float:
        """The `time.monotonic` after which what needs `reserve` seconds would end 10 % late."""
        return self._start + 1.1 * self.seconds - reserve

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For downloads."""
        before = time.monotonic()
        try:
            yield
        finally:
            self._start += time.monotonic() - before
