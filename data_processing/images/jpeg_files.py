"""The segments of a JPEG file: where it ends, and what it holds without its metadata."""

import re
from collections.abc import Iterator

_SEGMENT = re.compile(rb"\xff+([\xc0-\xcf\xda-\xdd\xe0-\xef\xfe])(..)", re.DOTALL)
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_START_OF_SCAN, _END = 0xDA, b"\xff\xd9"


def _parts(data: bytes) -> Iterator[slice]:
    """Yields each segment from its marker's letter on, with any compressed pixels that follow."""
    position = 2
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


def jpeg_content(data: bytes) -> bytes:
    """Returns a JPEG without its metadata. One that is out of order keeps all from there on."""
    parts = list(_parts(data))
    rest = b"" if is_closed(data) else data[parts[-1].stop if parts else 0 :]
    return b"".join(data[part] for part in parts if data[part.start] < 0xE0) + rest
