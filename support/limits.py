"""The sizes past which input is refused. docs/data.md lists them."""

import contextlib
import csv
import warnings
from collections.abc import Iterator

from PIL import Image

MAX_PIXELS = 250_000_000
MAX_IMAGE_BYTES = 1 << 30
MAX_LINE_CHARACTERS = 16_000_000
MAX_CLASSES = 1_000_000
MAX_EDITS = 1_000_000  # Rows of a file of corrections or of new names.
MAX_NESTING = 100
MAX_DOCUMENT_BYTES = 64 << 20  # Of XML, and of JSON that cannot be streamed.
MAX_YAML_BYTES = 4 << 20
MAX_WORKBOOK_BYTES = 256 << 20  # Unpacked.
MAX_SHEET_CELLS = 20_000_000
# An archive or a member may unpack to this many times its size, plus these bytes.
MAX_EXPANSION, ANY_EXPANSION_BYTES = 100, 64 << 20
MAX_FIELDS = 20_000  # Of the objects in a JSON file.


def expands_too_far(unpacked: int, packed: int) -> bool:
    return unpacked > MAX_EXPANSION * packed + ANY_EXPANSION_BYTES


@contextlib.contextmanager
def libraries_widened() -> Iterator[None]:
    """Raises Pillow's and csv's process-wide limits to these, and silences Pillow, meanwhile."""
    pixels, cell = Image.MAX_IMAGE_PIXELS, csv.field_size_limit(MAX_LINE_CHARACTERS)
    Image.MAX_IMAGE_PIXELS = pixels and max(pixels, MAX_PIXELS)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"PIL\.")
            yield
    finally:
        Image.MAX_IMAGE_PIXELS = pixels
        csv.field_size_limit(cell)
