"""What a conversion is asked to do."""

from dataclasses import dataclass, field
from pathlib import Path

from polytag.data_processing.conversion.label_edits import LabelEdits
from polytag.data_processing.images.pixel_range import PixelRange
from polytag.data_processing.readers.split_names import SPLITS
from polytag.data_processing.records import examples
from polytag.support.buckets import Location


@dataclass(frozen=True)
class Conversion:
    """The settings of `polytag convert`, which documents them."""

    output: Location
    images: Path = Path()
    class_num: int = 0
    expand_hierarchy: bool = False
    edits: LabelEdits = field(default_factory=LabelEdits)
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
    dry_run: bool = False  # No image is read, unless edits depend on which are copies.
    stands_alone: bool = False  # It takes no classes or pixel range from a split beside it.
    # Of data that has splits: the one to write to `output`, or "last" for the most held out.
    only_split: str = ""
    # Those that the data has, once it is read. Each is written under its name, beside `output`.
    splits: tuple[str, ...] = ()

    @property
    def names(self) -> list[str]:
        """The split of each of `folders`. Data without splits is all "train"."""
        wanted = {*(self.splits or ["train"]), *["val"] * bool(self.val_fraction)}
        return [name for name in SPLITS if name in wanted]

    @property
    def folders(self) -> list[Location]:
        own = self.output.name if self.splits else "train"
        beside = self.output.absolute().parent
        return [self.output if name == own else beside / name for name in self.names]
