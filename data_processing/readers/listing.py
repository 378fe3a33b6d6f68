"""Lists the files of a folder that are data."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

_CLUTTER = ("thumbs.db", "desktop.ini", "__macosx")


def is_clutter(name: str) -> bool:
    """Files that operating systems leave behind, which nobody means as data."""
    return name.startswith(".") or name.lower() in _CLUTTER


def walk_files(root: Path, endings: Sequence[str] = ()) -> Iterable[str]:
    """Relative paths below `root`, in a fixed order. Links are followed, but not in circles."""

    def walk(folder: str, prefix: str, above: frozenset[str]) -> Iterator[str]:
        if (real := os.path.realpath(folder)) in above:
            return
        with os.scandir(folder) as found:
            # A slash marks the folders; plain strings keep millions of names small.
            names = sorted(e.name + "/" * e.is_dir() for e in found if not is_clutter(e.name))
        for name in names:
            if name.endswith("/"):
                yield from walk(os.path.join(folder, name), prefix + name, above | {real})
            elif not endings or name.lower().endswith(tuple(endings)):
                yield prefix + name

    return walk(str(root), "", frozenset())
