"""What the user has said about how to read the annotations."""

from dataclasses import dataclass

from polytag.data_processing.pixel_range import PixelRange
from polytag.data_processing.readers.class_lists import ClassList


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
