"""The one place where epochs become steps."""

import math
from dataclasses import dataclass

from polytag.settings.config import Config


def kept_count(count: int, ratio: float) -> int:
    """How many of `count` images mining keeps."""
    return max(1, round(count * ratio))


@dataclass(frozen=True)
class Clock:
    """Epochs after the first are shorter under epoch mining."""

    first_epoch: int
    later_epochs: int

    @classmethod
    def of(cls, config: Config, images: int) -> "Clock":
        later = kept_count(images, config.ohem_ratio) if config.ohem == "epoch" else images
        return cls(math.ceil(images / config.batch_size), math.ceil(later / config.batch_size))

    def step_at(self, epoch: float) -> int:
        return round(min(epoch, 1) * self.first_epoch + max(epoch - 1, 0) * self.later_epochs)

    def epoch_at(self, step: int) -> float:
        first = self.first_epoch
        return step / first if step < first else 1 + (step - first) / self.later_epochs

    def locate(self, step: int) -> tuple[int, int]:
        """The epoch that `step` belongs to, and the steps of it that come before."""
        epoch = int(self.epoch_at(step))
        return epoch, step - self.step_at(epoch)
