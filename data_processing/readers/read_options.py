"""What the user has said about how to read the annotations."""

import functools
from dataclasses import dataclass
from pathlib import Path

from polytag.data_processing.pixel_range import PixelRange
from polytag.data_processing.readers.class_lists import ClassList
from polytag.data_processing.readers.locator import Locator


@dataclass
class ReadOptions:
    encoding: str = ""
    group_column: str = ""
    image_column: str = ""
    tag_separator: str = ""
    split: str = ""  # Of a source that has several, such as x_train and x_test.
    tfds_data_dir: str = ""
    classes: ClassList | None = None
    pixel_range: PixelRange | None = None
    images: Path = Path()
    image_ending: str = ""

    @functools.cached_property
    def locator(self) -> Locator:
        return Locator(self.images, ending=self.image_ending)
