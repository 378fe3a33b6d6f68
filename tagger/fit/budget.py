"""The time that a fit may take, and the fewest images that it is worth spending on."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator

from polytag.support.console import log
from polytag.support.errors import UserError

_SOUND_IMAGES, _SOUND_PER_CLASS = 1000, 10
_READING_SHARE = 0.25
_LEAST_OVERRUN = 120  # In seconds. A sound model may take twice the budget, or this much more.


def sound_sample(images: int, classes: int) -> int:
    """Returns how many of the images a model must learn from, whatever the budget."""
    return min(images, max(_SOUND_IMAGES, _SOUND_PER_CLASS * classes))


def more_is_quicker(done: int, images: int, seconds: Callable[[int], float]) -> bool:
    """A head that is just small enough to be solved exactly takes longer than a larger one."""
    counts = (min(images, math.ceil(factor * done)) for factor in (1.1, 1.25, 1.5, 2))
    return any(seconds(count) < seconds(done) for count in counts)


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

    @property
    def for_reading(self) -> float:
        """Returns the seconds that new photos may take to be read."""
        return _READING_SHARE * self.left

    def allow_sound_model(self, images: int, seconds: float) -> None:
        """Announces that its `seconds` overrun the budget, or refuses them if they do by much."""
        total = self.used + seconds
        needs = f"a sound model learns from {images:,} images, which takes about {in_words(total)}"
        if total > self.seconds + max(self.seconds, _LEAST_OVERRUN):
            raise UserError(f"{needs}; give --minutes={math.ceil(total / 60)} or more")
        if total > 1.1 * self.seconds:
            log.warning("%s, so this goes on past --minutes", needs)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Stops the clock, for a download."""
        before = time.monotonic()
        try:
            yield
        finally:
            self._start += time.monotonic() - before
