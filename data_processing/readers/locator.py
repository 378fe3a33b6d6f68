"""From a name in an annotation file to the file that it means."""

import functools
import os
import posixpath
import unicodedata
from pathlib import Path

from polytag.data_processing.image_formats import ENDINGS

_ENDINGS = (*ENDINGS, *(ending.upper() for ending in ENDINGS))


class Locator:
    """Allows for backslashes, a missing file ending, letter case and composed accents."""

    def __init__(self, root: Path) -> None:
        self._root = str(root)
        self._listing = functools.lru_cache(64)(self._list)

    def _list(self, folder: str) -> dict[str, str | None]:
        """Loosely spelt names to real ones; None where two files would fit."""
        found: dict[str, str | None] = {}
        try:
            for name in os.listdir(os.path.join(self._root, folder)):
                found[_loose(name)] = None if _loose(name) in found else name
        except (OSError, ValueError):
            pass
        return found

    def _size(self, name: str) -> int | None:
        try:
            return os.stat(os.path.join(self._root, name)).st_size
        except (OSError, ValueError):
            return None

    def _loosely(self, name: str) -> str | None:
        path = ""
        for part in name.split("/"):
            exact = os.path.lexists(os.path.join(self._root, path, part))
            real = part if exact else self._listing(path).get(_loose(part))
            if real is None:
                return None
            path = posixpath.join(path, real)
        return path

    def find(self, listed: str) -> tuple[str, int]:
        """The path relative to the root, and the file's size: -1 if there is no such file."""
        name = posixpath.normpath(listed.replace("\\", "/"))
        candidates = [name, listed]
        if not name.lower().endswith(ENDINGS):
            candidates += [name + ending for ending in _ENDINGS]
        for candidate in candidates:
            if (size := self._size(candidate)) is not None:
                return candidate, size
        # Only a file that may exist is worth a listing, which takes memory for a large folder.
        if os.path.isdir(self._root) and "\0" not in name:
            real = self._loosely(name)
            if real and (size := self._size(real)) is not None:
                return real, size
        return name, -1


def _loose(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
