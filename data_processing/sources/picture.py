"""One image to run a model on. This module imports no reader, so an export's runtime can use it."""

import contextlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from polytag.data_processing.images.decoding import decode_image, decode_photo
from polytag.data_processing.images.files import read_file
from polytag.data_processing.images.formats import BadImage
from polytag.data_processing.images.pixel_range import PixelRange
from polytag.data_processing.images.preprocessing import Photo, Preprocessing
from polytag.data_processing.records.fingerprints import fingerprint
from polytag.support.buckets import Location
from polytag.support.errors import working_on
from polytag.support.limits import MAX_IMAGE_BYTES

Box = tuple[float, float, float, float]


@dataclass
class Picture:
    name: str
    path: Location | None = None
    data: bytes | None = None  # From a record: used as it is, just as evaluation does.
    image: Any = None  # In place of both: whatever `decode_image` takes.
    record: Any = None  # The `Record` that has its labels, if there are any.
    pixel_range: PixelRange | None = None  # That of its annotations, in place of the model's.
    label: str = ""  # What follows the name in a list.
    boxes: list[Box] = field(default_factory=list)
    problem: str = "not among --images"  # Why it has neither a path nor data.
    part: int = 0  # A batch never has pictures of two parts.

    def content(self) -> bytes:
        """Returns the file's bytes. Raises BadImage, as does `load`."""
        if self.path is not None:
            return _read(self.path)
        if isinstance(self.image, bytes):
            return self.image
        if self.data is None:
            raise BadImage(self.problem)
        return self.data

    def load(self, settings: Preprocessing, pixel_range: PixelRange | None) -> Photo:
        pixel_range = self.pixel_range or pixel_range
        if self.image is not None:
            return decode_image(self.image, settings, pixel_range)
        if self.path is not None:
            with working_on(self.path):
                return decode_photo(self.content(), settings, pixel_range)
        return decode_photo(self.content(), settings, turns=False)._replace(doubt=None)

    def stamp(self) -> tuple[object, ...]:
        """Changes when the picture does, as far as that shows without reading its file."""
        data = self.image if isinstance(self.image, bytes) else self.data
        state: object = data and fingerprint(data)
        if self.path is not None:
            with contextlib.suppress(OSError, ValueError):
                status = self.path.stat()
                state = status.st_size, status.st_mtime_ns
        return self.name, self.label, self.boxes, state


def _read(path: Location) -> bytes:
    """A bucket that fails is no fault of the picture's, so that ends the command."""
    if isinstance(path, Path):
        return read_file(path)
    try:
        if path.stat().st_size > MAX_IMAGE_BYTES:
            raise BadImage(f"above the limit of {MAX_IMAGE_BYTES:,} bytes")
        return path.read_bytes()
    except FileNotFoundError:
        raise BadImage("missing file") from None
