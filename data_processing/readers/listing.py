"""Lists the files of a folder that are data."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from polytag.support.archives import ArchivePath
from polytag.support.console import log

# What Windows, macOS, Linux and the storage systems of Synology, QNAP and NetApp leave behind.
_CLUTTER = {
    *("thumbs.db", "ehthumbs.db", "desktop.ini", "$recycle.bin", "recycler"),
    *("system volume information", "__macosx", "icon\r", "network trash folder"),
    *("temporary items", "lost+found", "@eadir", "@tmp", "#recycle", "#snapshot"),
    *("@sharesnap", "@recycle", "@recently-snapshot", "@__thumb", "@transcode", "~snapshot"),
}
# Files that lie among pictures and are none.
ANNOTATION_ENDINGS = (
    *(".txt", ".csv", ".tsv", ".lst", ".list", ".xml", ".json", ".jsonl", ".ndjson", ".md"),
    *(".xlsx", ".parquet", ".yaml", ".yml", ".caption", ".tags", ".names", ".xmp", ".aae"),
    ".cls",
)


def is_clutter(name: str) -> bool:
    """Hidden files, thumbnails, bins and lock files, which nobody means as data."""
    return name.startswith((".", "~$")) or name.lower() in _CLUTTER


def every_name_in(folder: Path) -> Iterator[str]:
    """A slash marks the folders; plain strings keep millions of names small."""
    if isinstance(folder, ArchivePath):
        yield from folder.names()
        return
    with os.scandir(folder) as found:
        yield from (entry.name + "/" * entry.is_dir() for entry in found)


def _names_in(folder: Path) -> Iterator[str]:
    return (name for name in every_name_in(folder) if not is_clutter(name.removesuffix("/")))


def subfolders(folder: Path) -> list[Path]:
    return [folder / name for name in sorted(n for n in _names_in(folder) if n[-1] == "/")]


def file_names(folder: Path, endings: tuple[str, ...] = ("",)) -> list[str]:
    return sorted(n for n in _names_in(folder) if n[-1] != "/" and n.lower().endswith(endings))


def files_in(folder: Path, endings: tuple[str, ...]) -> list[Path]:
    return [folder / name for name in file_names(folder, endings)]


def walk_folders(
    root: Path, above: frozenset[str] = frozenset()
) -> Iterator[tuple[str, list[str]]]:
    """Yields each folder's relative path, with a slash at its end, and the names of its files.

    A closed folder is passed over, with a warning. Links are followed, but not in circles.
    """
    if (real := os.path.realpath(root)) in above:
        return
    try:
        names = sorted(_names_in(root))
    except PermissionError:
        if not above:
            raise
        log.warning("%s is passed over, since you may not read it", root)
        return
    yield "", [name for name in names if name[-1] != "/"]
    for name in (name for name in names if name[-1] == "/"):
        yield from ((name + at, files) for at, files in walk_folders(root / name, above | {real}))


def _is_closed(folder: Path) -> bool:
    return os.path.isdir(folder) and not os.access(folder, os.R_OK | os.X_OK)


def walk_files(root: Path, endings: Sequence[str] = (), *, browsing: bool = False) -> Iterable[str]:
    """Relative paths below `root`, in a fixed order. Links are followed, but not in circles.

    `browsing` takes no memory: it keeps the disk's order, and passes over closed folders.
    """
    wanted = tuple(endings)

    def walk(folder: Path, prefix: str, above: frozenset[str]) -> Iterator[str]:
        real = os.path.realpath(folder)
        if real in above or (browsing and _is_closed(folder)):
            return
        for name in _names_in(folder) if browsing else sorted(_names_in(folder)):
            if name.endswith("/"):
                yield from walk(folder / name, prefix + name, above | {real})
            elif not wanted or name.lower().endswith(wanted):
                yield prefix + name

    return walk(root, "", frozenset())
