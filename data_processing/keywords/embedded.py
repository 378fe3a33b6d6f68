"""Reads the keywords within a photo's file, and none of its pixels."""

import contextlib
import errno
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from PIL import Image, IptcImagePlugin, PngImagePlugin
from PIL.ExifTags import Base
from PIL.JpegImagePlugin import JpegImageFile
from PIL.TiffImagePlugin import TiffImageFile

from polytag.data_processing.images.files import read_file
from polytag.data_processing.images.formats import is_jpeg, open_picture
from polytag.data_processing.keywords.fields import FLAT, Field, lists_in, own_keywords
from polytag.data_processing.keywords.xmp import Xmp
from polytag.data_processing.readers.class_lists import TagPath
from polytag.data_processing.readers.photo_files import is_raw_name

_IPTC_KEYWORDS, _IPTC_BYTES = (2, 25), 64
_IPTC_KEYWORD = re.compile(rb"\x1c\x02\x19\0(.)", re.DOTALL)  # Its length follows.
_PACKET = re.compile(rb"<x:xmpmeta.*?</x:xmpmeta>", re.DOTALL)
_START_OF_A_RAW_FILE = 1 << 19
Metadata = tuple[Any, list[bytes], Image.Exif]  # The XMP packet, IPTC's keywords, and EXIF.


def _iptc(picture: Any) -> list[bytes]:
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        found = (IptcImagePlugin.getiptcinfo(picture) or {}).get(_IPTC_KEYWORDS) or []
        return [found] if isinstance(found, bytes) else list(filter(None, found))
    return []


def _exif(info: dict[Any, Any]) -> Image.Exif:
    exif = Image.Exif()
    with contextlib.suppress(Exception):  # Pillow raises many kinds for damaged tags.
        exif.load(info.get("exif") or b"")
    return exif


def _of_a_png(stream: IO[bytes]) -> Metadata:
    """Text may follow the pixels, which opening the picture would decode to get there."""
    stream.seek(8)
    chunks = PngImagePlugin.PngStream(stream)
    with contextlib.suppress(Exception):  # What came before the damage still counts.
        while (chunk := chunks.read())[0] != b"IEND":
            if chunk[0] in (b"iTXt", b"zTXt", b"tEXt", b"eXIf"):
                chunks.call(*chunk)
            stream.seek(chunk[1] + chunk[2] + 4)
    info = chunks.im_info

    def profile(name: str) -> bytes:  # As ImageMagick and ExifTool store them.
        return bytes.fromhex("".join(str(info.get(f"Raw profile type {name}", "")).split()[2:]))

    iptc = profile("iptc")
    words = [iptc[each.end() :][: each[1][0]] for each in _IPTC_KEYWORD.finditer(iptc)]
    return info.get("xmp") or profile("xmp"), words, _exif(info)


def _of_a_tiff(stream: IO[bytes]) -> Metadata:
    """Pillow reads the tags of any, but opens only those whose pixels it could decode."""
    words, tags = [], Image.Exif()
    with contextlib.suppress(Exception):
        words = _iptc(TiffImageFile(stream))
    stream.seek(0)
    tags.load_from_fp(stream)
    return tags.get(Base.XMLPacket), words, tags


def _metadata(stream: IO[bytes], path: Path) -> Metadata:
    start = stream.read(4)
    stream.seek(0)
    if start == b"\x89PNG":
        return _of_a_png(stream)
    if start in (b"II*\0", b"MM\0*"):
        return _of_a_tiff(stream)
    if is_raw_name(path.name):
        packet = _PACKET.search(stream.read(_START_OF_A_RAW_FILE))
        return packet and packet[0], [], Image.Exif()
    picture = JpegImageFile(stream) if is_jpeg(start) else open_picture(read_file(path))
    return picture.info.get("xmp"), _iptc(picture), _exif(picture.info)


def _iptc_words(words: list[bytes], known: list[str]) -> Iterator[str]:
    """Leaves out the copies of XMP's keywords, which IPTC may have cut or spelt with "?"."""
    encodings = ("utf-8", "cp1252") if words else ()
    copies = {text.encode(each, "replace")[:_IPTC_BYTES] for text in known for each in encodings}
    for word in (word for word in words if word[:_IPTC_BYTES] not in copies):
        try:
            yield word.decode()
        except UnicodeDecodeError:
            yield word.decode("cp1252", "replace")


def embedded_keywords(path: Path) -> list[TagPath]:
    """Raises BadXmp and OSError. A file that is no picture has none."""
    with path.open("rb") as stream:
        try:
            packet, iptc, exif = _metadata(stream, path)
            of_windows = bytes(exif.get(Base.XPKeywords) or b"").decode("utf-16-le", "ignore")
        except Exception as error:  # Decoding its pixels gives the reason.
            # Pillow's own OSErrors have no number, and a wild offset in a file gives EINVAL.
            if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
                raise
            return []
    packet = packet[0] if isinstance(packet, tuple) else packet
    packet = packet.encode() if isinstance(packet, str) else packet
    lists: dict[Field, list[str]] = lists_in(Xmp(packet)) if packet else {FLAT: []}
    lists[FLAT] += [*_iptc_words(iptc, lists[FLAT]), *of_windows.split(";")]
    return own_keywords(lists)
