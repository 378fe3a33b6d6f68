"""What a conversion is asked to do."""

from dataclasses import dataclass
from pathlib import Path

from polytag.data_processing.pixel_range import PixelRange
from polytag.data_processing.records import examples
from polytag.support.buckets import Location


@dataclass(frozen=True)
class Conversion:
    """The settings of `polytag convert`, which documents them."""

    output: Location
    images: Path = Path()
    class_num: int = 0
    expand_hierarchy: bool = False
    val_fraction: float = 0.0
    seed: int = 1234
    layout: str = examples.POLYTAG
    max_side: int = 0
    pixel_range: PixelRange | None = None
    max_rejected: float = 0.05
    shard_size: int = 0
    workers: int = 0
    task_index: int = 0
    task_count: int = 1
    overwrite: bool = False

    @property
    def folders(self) -> list[Location]:
        validation = self.output.absolute().parent / "val"
        return [self.output, validation] if self.val_fraction else [self.output]
