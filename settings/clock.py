"""The one place where epochs become steps."""

import math
from dataclasses import dataclass


def kept_count(count: int, ratio: float) -> int:
    """How many of `count` images a selection keeps."""
    return max(1, round(count * ratio))


@dataclass(frozen=True)
class Clock:
    """Steps per epoch. Those after the first may use only a share of the images."""

    first_epoch: int
    later_epochs: int

    @classmethod
    def of(cls, images: int, batch_size: int, later_share: float = 1.0) -> "Clock":
        later = kept_count(images, later_share)
        return cls(math.ceil(images / batch_size), math.ceil(later / batch_size))

    def step_at(self, epoch: float) -> int:
        return round(min(epoch, 1) * self.first_epoch + max(epoch - 1, 0) * self.later_epochs)

    def epoch_at(self, step: int) -> float:
        first = self.first_epoch
        return step / first if step < first else 1 + (step - first) / self.later_epochs

    def locate(self, step: int) -> tuple[int, int]:
        """The epoch that `step` belongs to, and the steps of it that come before."""
        epoch = int(self.epoch_at(step))
        return epoch, step - self.step_at(epoch)
