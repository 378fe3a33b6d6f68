"""The time that a fit may take."""

import contextlib
import time
from collections.abc import Iterator


def in_words(seconds: float) -> str:
    return f"{max(1, round(seconds))} s" if seconds < 90 else f"{seconds / 60:,.1f} min"


class Budget:
    """Its time runs from its creation."""

    def __init__(self, minutes: float) -> None:
        self.seconds, self._start = 60 * minutes, time.monotonic()

    @property
    def used(self) -> float:
        return time.monotonic() - self._start

    @property
    def left(self) -> float:
        return self.seconds - self.used

    def deadline(self, reserve: float) -> float:
        """Returns the `time.monotonic` from which work of `reserve` seconds would end 10 % late."""
        return self._start + 1.1 * self.seconds - reserve

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Stops the clock, for a download."""
        before = time.monotonic()
        try:
            yield
        finally:
            self._start += time.monotonic() - before
