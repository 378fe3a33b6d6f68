"""Writes that either complete or leave the old file, and versioned JSON."""

import contextlib
import csv
import json
import os
import re
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from polytag.support.errors import UserError

PARTIAL = ".partial"
_FORMULA = re.compile(r"\s*[-=+@]")


def temporary_name(path: Path) -> Path:
    """A hidden, unique name beside `path`, so that renaming it is atomic."""
    return path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex[:8]}{PARTIAL}")


@contextlib.contextmanager
def atomic_open(path: Path, mode: str = "w", encoding: str = "utf-8") -> Iterator[IO[Any]]:
    """Opens a temporary file that takes the name `path` only if the block succeeds."""
    if path.is_dir():
        raise UserError(f"{path} is a folder; give the name of a file")
    options: dict[str, Any] = {}
    if "b" not in mode:
        options = {"encoding": encoding, "newline": "", "errors": "backslashreplace"}
    if path.exists() and not path.is_file():  # A pipe or a device must not be replaced.
        with open(path, mode, **options) as stream:
            yield stream
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = temporary_name(path)
    try:
        with open(temporary, mode, **options) as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(temporary, path)
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
    finally:
        temporary.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    with atomic_open(path) as stream:
        json.dump(content, stream, indent=1, ensure_ascii=False)
        stream.write("\n")


def read_versioned(path: Path, newest: int, required: tuple[str, ...] = ()) -> dict[str, Any]:
    """Reads one of polytag's own JSON files, refusing a format newer than `newest`."""
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is damaged: {error}") from None
    if not isinstance(content, dict) or not isinstance(content.get("format_version"), int):
        raise UserError(f"{path} has no format_version, so polytag did not write it")
    if content["format_version"] > newest:
        raise UserError(
            f"{path} has format version {content['format_version']}, and this polytag reads up "
            f"to {newest}: upgrade polytag"
        )
    if missing := [key for key in required if key not in content]:
        raise UserError(f"{path} is damaged: it lacks {', '.join(missing)}")
    return content


def existing_folder(path: str | Path, role: str) -> Path:
    if "://" in str(path):
        raise UserError(f"{role} {path}: only local and mounted folders work; mount the bucket")
    folder = Path(path).expanduser()
    if not folder.is_dir():
        cause = "is a file, not a folder" if folder.exists() else "does not exist"
        raise UserError(f"{role} {path} {cause}")
    return folder


@contextlib.contextmanager
def atomic_table(path: Path, *header: str, tabs: bool = False) -> Iterator[Callable[..., None]]:
    """Gives a function that writes its arguments as a row. A spreadsheet runs none as a formula."""

    def write_row(*cells: object) -> None:
        table.writerow(f"'{c}" if isinstance(c, str) and _FORMULA.match(c) else c for c in cells)

    # The byte-order mark makes spreadsheets read a CSV file as UTF-8.
    with atomic_open(path, encoding="utf-8" if tabs else "utf-8-sig") as stream:
        table = (
            csv.writer(stream, delimiter="\t", lineterminator="\n") if tabs else csv.writer(stream)
        )
        write_row(*header)
        yield write_row
