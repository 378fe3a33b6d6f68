"""Columns as flags name them: by title, by dotted path, or by position from 1."""

import itertools
import re
import shlex
from collections.abc import Iterable

from polytag.data_processing.readers.tables.table import Table
from polytag.data_processing.readers.text import header_key
from polytag.support.errors import UserError, quoted

_POSITIONS = re.compile(r"(\d{1,9})(-(\d{0,9}))?", re.ASCII)
_MOST_SHOWN = 8


def _named(table: Table, name: str) -> list[int]:
    titled = [at for at, title in enumerate(table.header) if title == name]
    positions = _POSITIONS.fullmatch(name)
    if not titled and positions:
        first, last = (
            int(positions[1]),
            int(positions[3] or (table.width if positions[2] else positions[1])),
        )
        if not table.header:  # Later rows may be longer than the first ones.
            last = min(last, max(table.width, first) + 1000)
        fits = 0 < first <= min(last, table.width) and (last <= table.width or not table.header)
        return list(range(first - 1, last)) if fits else []
    keys = [header_key(title) for title in table.header]
    return titled or [at for at, key in enumerate(keys) if key and key == header_key(name)]


def columns_named(table: Table, names: str, flag: str) -> list[int]:
    found: list[int] = []
    for name in [names] if names in table.header else map(str.strip, names.split(",")):
        if not (columns := _named(table, name)):
            known = shown(table, range(table.width), 20)
            raise UserError(
                f"{table.path} has no column {quoted(name)} for {flag}; its columns: "
                + (known if table.header else f"1 to {table.width}, as it has no header")
            )
        found += columns
    return list(dict.fromkeys(found))


def column_named(table: Table, name: str, flag: str) -> int | None:
    """None for no name, and for "none" unless a column has that title."""
    if not name or (name == "none" and name not in table.header):
        return None
    return columns_named(table, name, flag)[0]


def shown(table: Table, columns: Iterable[int], most: int = _MOST_SHOWN) -> str:
    titles = [table.title(column) for column in columns]
    more = f" and {len(titles) - most} more" if len(titles) > most else ""
    return (
        ", ".join(t if t.isprintable() and len(t) < 60 else quoted(t) for t in titles[:most]) + more
    )


def as_flag(table: Table, flag: str, columns: Iterable[int]) -> str:
    """Ready to paste into a shell."""
    columns = sorted(columns)
    titles = [table.header[at] if at < len(table.header) else "" for at in columns]
    usable = all(
        t and t.isprintable() and "," not in t and table.header.count(t) == 1 for t in titles
    )
    if usable and len(titles) <= _MOST_SHOWN:
        return f"--{flag}={shlex.quote(','.join(titles))}"
    groups = itertools.groupby(enumerate(columns), lambda pair: pair[1] - pair[0])
    runs = [[at + 1 for _, at in run] for _, run in groups]
    parts = (f"{run[0]}-{run[-1]}" if len(run) > 2 else ",".join(map(str, run)) for run in runs)
    return f"--{flag}={','.join(parts)}"
