"""A command replaces only what polytag wrote, of the same kind.

Kinds are known by content. An edit may leave a result in its form, so a hidden receipt beside it
has the digest of what was written.
"""

import csv
import itertools
import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from polytag.support.buckets import Location, Place
from polytag.support.console import log
from polytag.support.errors import UserError
from polytag.support.files import atomic_open, file_digest, is_stream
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


def _receipt(result: Path) -> Path:
    return result.with_name(
        f".{result.name[:50]}.{zlib.crc32(os.fsencode(result.name)):08x}.polytag"
    )


def _is_edited(result: Path) -> bool:
    receipt = _receipt(result)
    return receipt.is_file() and file_digest(result).encode() not in receipt.read_bytes()


def _keep_a_copy(result: Path) -> None:
    names = (f"{result.stem}.old{n or ''}{result.suffix}" for n in itertools.count())
    copy = next(path for path in map(result.with_name, names) if not os.path.lexists(path))
    shutil.copy(result, copy)
    log.info("nothing tells whether %s was edited, so it is kept as %s", result, copy)


def write_receipt(result: Path, new: Path) -> None:
    """Vouches for a claimed result and for the file `new`, which is about to take its place.

    A result without a receipt, such as an earlier release's, is first copied.
    """
    old, coming = (
        [file_digest(p)] if p.is_file() and p.stat().st_size else [] for p in (result, new)
    )
    if old and old != coming and not _receipt(result).is_file():
        _keep_a_copy(result)
    if old or coming:
        with atomic_open(_receipt(result)) as stream:
            print(*dict.fromkeys(old + coming), sep="\n", file=stream)
    else:
        _receipt(result).unlink(missing_ok=True)


def claim(outputs: Mapping[Place, Kind], inputs: Iterable[str | Path] = ()) -> None:
    """Raises UserError unless each output is absent, empty, a stream, or of its kind and unedited.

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
        if isinstance(path, Path) and path.stat().st_size and _is_edited(path):
            raise UserError(
                f"{path} has been changed since polytag wrote it, so it was left as it is; move it "
                "away, or write somewhere else"
            )
