"""A command replaces only what polytag wrote, of the same kind. Kinds are known by content."""

import csv
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from polytag.support.buckets import Location, Place
from polytag.support.errors import UserError
from polytag.support.files import is_stream
from polytag.support.limits import MAX_LINE_CHARACTERS

_LINES_READ, _BYTES_READ = 1000, 1 << 20


class Kind(NamedTuple):
    """`recognises` must know the files of every release. It may raise ValueError for "no"."""

    noun: str
    recognises: Callable[[Any], object]

    def holds(self, path: Location) -> bool:
        try:
            return path.is_file() and bool(self.recognises(path))
        except (ValueError, LookupError, TypeError, RecursionError, csv.Error):
            return False


def beginning(path: Location, size: int = 4096) -> bytes:
    with path.open("rb") as stream:
        return stream.read(size)


def first_lines(path: Path) -> list[str]:
    """With their ends. Raises ValueError unless they are UTF-8."""
    lines: list[str] = []
    with open(path, "rb") as stream:
        while len(lines) < _LINES_READ and stream.tell() < _BYTES_READ:
            if not (line := stream.readline(4 * MAX_LINE_CHARACTERS)):
                break
            lines.append(line.decode())
    return lines


def table_kind(noun: str, *headers: Iterable[str], tabs: bool = False) -> Kind:
    """What `atomic_table` writes under one of these headers."""
    lines = ("\t".join(h) + "\n" if tabs else "\ufeff" + ",".join(h) + "\r\n" for h in headers)
    starts = tuple(line.encode() for line in lines)
    return Kind(noun, lambda path: beginning(path).startswith(starts))


def claim(outputs: Mapping[Place, Kind], inputs: Iterable[str | Path] = ()) -> None:
    """Raises UserError unless each output is absent, empty, a stream, or of its kind.

    `inputs` are never replaced, even if they are of the kind.
    """
    sources = [source for source in map(os.path.expanduser, inputs) if os.path.exists(source)]
    for path, kind in outputs.items():
        if is_stream(path) or not path.exists():
            continue
        if path.is_dir():
            raise UserError(f"{path} is a folder; give the name of a file")
        if isinstance(path, Path) and any(path.samefile(source) for source in sources):
            raise UserError(f"{path} is an input of this command, and was left as it is")
        if path.stat().st_size and not kind.holds(path):
            raise UserError(
                f"{path} exists and is not {kind.noun} from polytag (or is damaged), so it was "
                "left as it is; move it away, or write somewhere else"
            )
