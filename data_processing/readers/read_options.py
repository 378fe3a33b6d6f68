"""What the user has said about how to read the annotations."""

import functools
from dataclasses import dataclass, field
from pathlib import Path

from polytag.data_processing.images.pixel_range import PixelRange
from polytag.data_processing.readers.class_lists import ClassList, Tag
from polytag.data_processing.readers.columns.cell_values import CellValues
from polytag.data_processing.readers.headers import NAME_HEADERS
from polytag.data_processing.readers.locator import Locator
from polytag.data_processing.readers.text import header_key


@dataclass
class ReadOptions:
    """The flags of the same names document the fields."""

    images: Path = Path()
    image_ending: str = ""
    format: str | None = None
    encoding: str = ""
    sheet: str = ""
    image_column: str = ""
    label_columns: str = ""
    value_column: str = ""
    split_column: str = ""
    group_column: str = ""
    tag_separator: str = ""
    cell_values: CellValues = field(default_factory=CellValues)
    split: str = ""  # Of a source that has several, such as x_train and x_test.
    tfds_data_dir: str = ""
    classes: ClassList | None = None
    classes_are_stated: bool = False  # By the user, and not by a split beside the output.
    class_num: int = 0
    expand_hierarchy: bool = False
    pixel_range: PixelRange | None = None

    @functools.cached_property
    def locator(self) -> Locator:
        return Locator(self.images, ending=self.image_ending)

    @property
    def named_columns(self) -> list[str]:
        """Those that flags name by their title."""
        lists = f"{self.label_columns},{self.image_column}".split(",")
        others = self.value_column, self.split_column, self.group_column
        names = (name.strip() for name in (*lists, *others))
        return [name for name in names if name.strip("-0123456789") not in ("", "none")]

    @property
    def header_keys(self) -> tuple[str, ...]:
        """A row with one of these is a header."""
        return *NAME_HEADERS, *map(header_key, self.named_columns)

    def tags_by_place(self) -> list[Tag]:
        """What the first, second and later flags of a row mean."""
        if self.classes is None:
            return list(range(self.class_num))
        return [self.classes.tag_at(index) for index in range(len(self.classes.names))]
