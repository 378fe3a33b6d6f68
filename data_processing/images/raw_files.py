"""A camera's RAW file stands for the largest JPEG preview in it, which the camera showed."""

import collections
import contextlib
import io
import mmap
import re
from collections.abc import Iterator
from pathlib import Path

from PIL import Image
from PIL.ExifTags import IFD, Base
from PIL.JpegImagePlugin import JpegImageFile

from polytag.data_processing.images.jpeg_files import Content, embedded_jpegs

RAW_ENDINGS = (
    *(".dng", ".cr2", ".cr3", ".crw", ".nef", ".nrw", ".arw", ".sr2", ".srf", ".orf", ".raf"),
    *(".rw2", ".rwl", ".pef", ".srw", ".x3f", ".3fr", ".iiq", ".erf"),
)
_SIGNATURES = re.compile(
    rb"II\*\0....CR|IIR[OS]|MMOR|IIU\0|FUJIFILMCCD|....ftypcrx |FOVb|II....HEAPCCDR", re.DOTALL
)
_TIFF_HEADERS = {b"II": b"II*\0", b"MM": b"MM\0*"}
_SENSOR_DATA, _MOST_OF_A_SIZE, _HEADER_BYTES = 32803, 2, 1 << 20


def _tags(data: bytes) -> Image.Exif:
    """Returns those of a TIFF's first picture. Makers change its header, or put it in a box."""
    start = 0 if data[:2] in _TIFF_HEADERS else data.find(b"CMT1", 0, _HEADER_BYTES) + 4
    tags = Image.Exif()
    if header := _TIFF_HEADERS.get(data[start : start + 2]):
        is_usual = data.startswith(header)
        with contextlib.suppress(Exception):  # Pillow raises many kinds for damaged tags.
            tags.load(data if is_usual else header + data[start + 4 : start + _HEADER_BYTES])
    return tags


def is_raw(data: bytes) -> bool:
    """Most are TIFFs, of which Pillow would decode only a thumbnail."""
    if _SIGNATURES.match(data):
        return True
    tags = _tags(data) if data.startswith(tuple(_TIFF_HEADERS.values())) else Image.Exif()
    has_larger = Base.SubIFDs in tags and tags.get(Base.NewSubfileType) == 1
    is_of_a_sensor = tags.get(Base.PhotometricInterpretation) == _SENSOR_DATA
    return has_larger or is_of_a_sensor or Base.DNGVersion in tags


def _previews(data: Content) -> Iterator[tuple[JpegImageFile, bytes]]:
    """A JPEG that is grey or has over 8 bits holds a mask or the sensor's values."""
    for jpeg in embedded_jpegs(data):
        with contextlib.suppress(Exception):
            if (picture := JpegImageFile(io.BytesIO(jpeg))).mode == "RGB":
                yield picture, jpeg


def has_preview(path: Path) -> bool:
    """Reads the file only as far as its first one. Raises OSError."""
    if not path.stat().st_size:
        return False
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return any(_previews(data))


def preview(data: bytes) -> bytes | None:
    """Returns it as a JPEG file with the photo's orientation and time, or None if there is none."""
    found = list(_previews(data))
    counts = collections.Counter(picture.size for picture, _ in found)  # Many of a size are tiles.
    found = [each for each in found if counts[each[0].size] <= _MOST_OF_A_SIZE]
    if not found:
        return None
    picture, jpeg = max(found, key=lambda each: each[0].width * each[0].height)
    if "exif" in picture.info and Base.Orientation in picture.getexif():
        return jpeg
    tags, exif = _tags(data), Image.Exif()
    with contextlib.suppress(Exception):
        exif[Base.Orientation] = int(tags.get(Base.Orientation, 1))
        exif[IFD.Exif] = {Base.DateTimeOriginal: tags.get_ifd(IFD.Exif)[Base.DateTimeOriginal][:19]}
    segment = exif.tobytes()
    return jpeg[:2] + b"\xff\xe1" + (len(segment) + 2).to_bytes(2, "big") + segment + jpeg[2:]
