"""The segments of a JPEG file: where it ends, and what it holds without its metadata."""

import io
import mmap
import re
from collections.abc import Iterator

import xxhash
from PIL.JpegImagePlugin import JpegImageFile

Content = bytes | mmap.mmap
_SEGMENT = re.compile(rb"\xff+([\xc0-\xcf\xda-\xdd\xe0-\xef\xfe])(..)", re.DOTALL)
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_START_OF_SCAN, _END = 0xDA, b"\xff\xd9"
_MOST_EMBEDDED = 10_000  # The largest sensors have a few thousand tiles.
_LAST_PASS = b"\x3f"  # A scan's header ends with its last coefficient, and the bits it leaves out.
# A decoder that lacks pixels takes them from this, whichever restart marker it waits for.
_NOISE = b"".join(b"\xa5" * 64 + bytes([0xFF, 0xD0 + number % 8]) for number in range(9))


def _parts(data: Content, start: int = 0) -> Iterator[slice]:
    """Yields each segment from its marker's letter on, with any compressed pixels that follow."""
    position = start + 2
    while segment := _SEGMENT.match(data, position):
        position = segment.end(1) + int.from_bytes(segment[2], "big")
        if segment[1][0] == _START_OF_SCAN:
            marker = _MARKER.search(data, position)
            position = marker.start() if marker else len(data)
        yield slice(segment.start(1), position)


def is_closed(data: bytes) -> bool:
    """Says whether the file runs in good order to its end marker.

    Pillow stops at the last pixel; TensorFlow reads on, and fails on what it finds there.
    """
    return data.startswith(_END, max((part.stop for part in _parts(data)), default=2))


def embedded_jpegs(data: Content) -> Iterator[bytes]:
    """Yields the whole JPEGs that lie within another file, but not those within them."""
    end = 0
    for _ in range(_MOST_EMBEDDED):
        if (start := data.find(b"\xff\xd8\xff", end)) < 0:
            return
        end = max((part.stop for part in _parts(data, start)), default=start + 2)
        if data[end : end + 2] == _END:
            yield data[start : end + 2]


def jpeg_content(data: bytes) -> bytes:
    """Returns a JPEG without its metadata. One that is out of order keeps all from there on."""
    parts = list(_parts(data))
    rest = b"" if is_closed(data) else data[parts[-1].stop if parts else 0 :]
    return b"".join(data[part] for part in parts if data[part.start] < 0xE0) + rest


def _pixel_hash(data: bytes) -> int:
    picture = JpegImageFile(io.BytesIO(data))
    rows = (picture.crop((0, y, picture.width, y + 256)) for y in range(0, picture.height, 256))
    return hash(tuple(xxhash.xxh3_64_intdigest(band.tobytes()) for band in rows))


def with_end_marker(data: bytes) -> bytes | None:
    """Closes a JPEG that has all its pixels but no end marker, as some phones' panoramas do.

    A decoder makes up what is missing before an end marker. So the pixels are all there only if
    noise in that place changes none of them. Otherwise this returns None.
    """
    *_, last = slice(0, 0), *_parts(data)
    if data[last.start] != _START_OF_SCAN or is_closed(data):
        return None
    start, body = last.start + 1, data[: last.stop]
    header = body[start : start + int.from_bytes(body[start : start + 2], "big")]
    if header[-2:-1] != _LAST_PASS or header[-1] % 16:
        return None
    is_whole = _pixel_hash(body + _END) == _pixel_hash(body + _NOISE + _END)
    return body + _END if is_whole else None
