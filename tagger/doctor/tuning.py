"""Finds the precision, XLA setting and batch size at which a device trains fastest."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

# A change of precision or compiler alters the results a little, so it must earn this much. A
# larger batch makes fewer steps, and must too.
WORTH_IT = 1.05
_MOST_IMAGES = 512


class Setting(NamedTuple):
    precision: str
    xla: bool
    batch_size: int  # Per device.

    def __str__(self) -> str:
        return f"{self.precision}, {'XLA' if self.xla else 'no XLA'}, batch {self.batch_size}"


def fastest(
    start: Setting, precisions: Sequence[str], tries_xla: bool, rate: Callable[[Setting], float]
) -> tuple[Setting, float]:
    """Changes one thing at a time. `rate` gives images per second, or 0 if the memory is full."""
    best, best_rate = start, rate(start)
    while not best_rate and best.batch_size > 1:
        best = best._replace(batch_size=best.batch_size // 2)
        best_rate = rate(best)

    def improves(candidate: Setting) -> bool:
        nonlocal best, best_rate
        if better := (found := rate(candidate)) > WORTH_IT * best_rate:
            best, best_rate = candidate, found
        return better

    for precision in precisions:
        if precision != start.precision:
            improves(best._replace(precision=precision))
    if tries_xla:
        improves(best._replace(xla=True))
    while 2 * best.batch_size <= _MOST_IMAGES and best.batch_size >= start.batch_size:
        if not improves(best._replace(batch_size=2 * best.batch_size)):
            break
    return best, best_rate
