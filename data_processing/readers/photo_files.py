"""The files that make up one photo: a picture, a RAW file or both, with their XMP sidecars."""

import collections
import posixpath
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from polytag.data_processing.images.formats import ENDINGS
from polytag.data_processing.images.raw_files import RAW_ENDINGS
from polytag.data_processing.readers.listing import walk_folders

# Videos, sound notes, thumbnails and editors' settings.
COMPANION_ENDINGS = (
    *(".mov", ".mp4", ".m4v", ".avi", ".mts", ".m2ts", ".mkv", ".3gp", ".mpg", ".mpeg", ".wmv"),
    *(".webm", ".mp", ".lrv", ".wav", ".thm", ".aae", ".xmp", ".pp3", ".dop", ".on1", ".acr"),
)
_OF_A_CAMERA = (".jpg", ".jpeg", ".heic", ".heif", ".hif")  # What it saves beside a RAW file.
_THUMBNAIL = re.compile(r".*[_.-]thumb(nail)?\.\w+", re.IGNORECASE)
_OF_THUMBNAILS = re.compile(r"(.*/)?(_?thumb(s|nails)|.*\.lrdata|.*library/resources)/.*", re.I)


class PhotoFiles(NamedTuple):
    """All names are relative to the library."""

    pictures: list[str]  # The first is the one to show.
    sidecars: list[str]  # Those that exist.
    to_write: list[str]  # The sidecars that get guesses, whether they exist or not.


def is_raw_name(name: str) -> bool:
    return name.lower().endswith(RAW_ENDINGS)


def _photos_of_a_stem(names: list[str]) -> list[list[str]]:
    """A RAW file and its JPEG are one photo, which comes first. Other pictures are one each."""
    raws = list(filter(is_raw_name, names))
    pair = (
        [name for name in names if name.lower().endswith(_OF_A_CAMERA)][:1] + raws if raws else []
    )
    return [pair] * bool(pair) + [[name] for name in names if name not in pair]


def photos_among(names: Iterable[str]) -> Iterator[PhotoFiles]:
    """Takes the files of one folder. Sidecars are named `a.jpg.xmp` or `a.xmp`.

    A new `a.jpg.xmp` would hide an `a.xmp` from the programs that read either, so none is added
    beside one. Lightroom reads only `a.xmp`, and only for a RAW file.
    """
    stems, sidecars = collections.defaultdict(list), {}
    for name in names:
        stem, ending = posixpath.splitext(name)
        if ending.lower() == ".xmp":
            sidecars[stem.casefold()] = name
        elif ending.lower() in (*ENDINGS, *RAW_ENDINGS):
            stems[stem].append(name)
    for stem, same in stems.items():
        photos, short = _photos_of_a_stem(same), sidecars.get(stem.casefold())
        for pictures in photos:
            own = [sidecars[name.casefold()] for name in pictures if name.casefold() in sidecars]
            is_raw, has_raw = is_raw_name(pictures[-1]), is_raw_name(photos[0][-1])
            shared = [short] if short and (is_raw or not has_raw) else []
            if shared and (is_raw or len(photos) == 1):
                yield PhotoFiles(pictures, own + shared, own + shared)
                continue
            new = [sidecars.get(name.casefold(), f"{name}.xmp") for name in pictures]
            yield PhotoFiles(pictures, own + shared, new + [f"{stem}.xmp"] * is_raw)


def library_photos(root: Path) -> Iterator[PhotoFiles]:
    """Yields the photos below `root`, without thumbnails. It holds one folder's names at a time."""
    for prefix, names in walk_folders(root):
        if not _OF_THUMBNAILS.fullmatch(prefix):
            yield from photos_among(prefix + n for n in names if not _THUMBNAIL.fullmatch(n))
