"""JSON within the limits: a small text whole, and a large file as a stream."""

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, Any

import ijson

from polytag.data_processing.readers.text import TextFile
from polytag.support.console import progress
from polytag.support.errors import UserError
from polytag.support.limits import MAX_DOCUMENT_BYTES, MAX_NESTING

_STEPS = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}
_OUTLINED_KEYS = 1000


def too_deep(text: str) -> bool:
    if text.count("[") + text.count("{") <= MAX_NESTING:
        return False
    depth = 0
    for token in re.finditer(r'"(?:[^"\\]|\\.)*"?|[][{}]', text):
        depth += (token[0] in "[{") - (token[0] in "]}")
        if depth > MAX_NESTING:
            return True
    return False


def parse_json(text: str, file: TextFile, line: int = 1) -> Any:
    """`text` begins at this line of the file."""
    if too_deep(text):
        raise file.error(line, f"nested deeper than the limit of {MAX_NESTING}")
    try:
        return json.loads(text)
    except ValueError as error:
        line += getattr(error, "lineno", 1) - 1
        raise file.error(line, f"not JSON ({getattr(error, 'msg', error)})") from None


def load_json(file: TextFile) -> Any:
    return parse_json(file.whole(MAX_DOCUMENT_BYTES, "JSON that is read whole"), file)


class _AsUtf8:
    def __init__(self, stream: IO[str], bar: Any) -> None:
        self._stream, self._bar = stream, bar

    def read(self, size: int) -> bytes:
        self._bar.update(len(data := self._stream.read(size).encode()))
        return data


@contextlib.contextmanager
def _parsing(file: TextFile, shown: bool = False) -> Iterator[_AsUtf8]:
    bar = progress(desc=f"checking {file.path.name}", unit="B", unit_scale=True, disable=not shown)
    try:
        with file.open() as stream, bar:
            yield _AsUtf8(stream, bar)
    except (ijson.JSONError, UnicodeError) as error:
        if file.path.stat().st_size <= MAX_DOCUMENT_BYTES:
            load_json(file)  # Its error has the line.
        cause = " ".join(str(error).split())[:150]
        raise UserError(f"{file.path} is not valid JSON: {cause}") from None


def items(file: TextFile, prefix: str) -> Iterator[Any]:
    """The values at one of ijson's prefixes, such as "images.item"."""
    with _parsing(file) as stream:
        yield from ijson.items(stream, prefix, use_float=True, multiple_values=not prefix)


def pairs(file: TextFile, prefix: str) -> Iterator[tuple[str, Any]]:
    """The keys and values of the object at a prefix."""
    with _parsing(file) as stream:
        yield from ijson.kvitems(stream, prefix, use_float=True)


@dataclass
class Outline:
    """The top of a JSON file. A kind is "object", "list", "objects" (a list of them) or "value"."""

    kind: str = "value"
    keys: dict[str, str] = field(default_factory=dict)  # The kinds under its first keys.
    several: bool = False  # More values follow the first, as in JSON Lines.


def outline(file: TextFile) -> Outline:
    """Reads the first value to its end, so that later passes meet no error or deep nesting."""
    found, depth, key, opened = Outline(), 0, None, False
    with _parsing(file, shown=True) as stream:
        events = ijson.basic_parse(stream, use_float=True, multiple_values=True)
        for event, value in events:
            if depth < 3:
                kind = {"start_map": "object", "start_array": "list"}.get(event, "value")
                if not depth:
                    found.kind = kind
                elif depth == 1 and event == "map_key":
                    key = value if len(found.keys) < _OUTLINED_KEYS else None
                elif depth == 1 and key is not None and event != "end_map":
                    found.keys[key] = kind
                elif opened and key is not None and kind == "object":
                    found.keys[key] = "objects"
                opened = depth == 1 and kind == "list"
            if event in _STEPS and (depth := depth + _STEPS[event]) > MAX_NESTING:
                raise UserError(f"{file.path} is nested deeper than the limit of {MAX_NESTING}")
            if not depth:
                break
        try:
            found.several = next(events, None) is not None
        except ijson.JSONError:
            found.several = True  # Reading it by lines names the place.
    return found
