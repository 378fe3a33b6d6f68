"""JSON Lines: an object per image, with its name and a list or an object of labels."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from polytag.data_processing.readers.base import Entry, Glimpse, Reader, Tag, checked_value
from polytag.data_processing.readers.headers import NAME_HEADERS, TAG_HEADERS
from polytag.data_processing.readers.text import header_key
from polytag.data_processing.records.examples import UNKNOWN
from polytag.support.errors import UserError, quoted
from polytag.support.limits import MAX_NESTING


def _too_deep(text: str) -> bool:
    if text.count("[") + text.count("{") <= MAX_NESTING:
        return False
    depth = 0
    for token in re.finditer(r'"(?:[^"\\]|\\.)*"?|[][{}]', text):
        depth += (token[0] in "[{") - (token[0] in "]}")
        if depth > MAX_NESTING:
            return True
    return False


def _field(row: dict[str, Any], names: Sequence[str], where: str) -> Any:
    for name in names:
        if name in row:
            return row[name]
    raise UserError(f"{where}: no field named {' or '.join(names[:2])}")


def _is_tag(value: Any) -> bool:
    return isinstance(value, str | int) and not isinstance(value, bool) and value != ""


def _labels(found: Any, where: str) -> list[tuple[Tag, float]]:
    if isinstance(found, dict):
        numbers = {tag: UNKNOWN if value is None else value for tag, value in found.items()}
        pairs = [
            (
                tag,
                checked_value(
                    value if isinstance(value, int | float) else None, quoted(value), where
                ),
            )
            for tag, value in numbers.items()
        ]
    else:
        tags = found if isinstance(found, list) else [] if found in (None, "") else [found]
        pairs = [(tag, 1.0) for tag in tags]
    if not all(_is_tag(tag) for tag, _ in pairs):
        raise UserError(f"{where}: labels must be names or class indices, not {quoted(found)}")
    indices = [tag for tag, _ in pairs if isinstance(tag, int)]
    if len(indices) > 2 and set(indices) <= {0, 1}:
        raise UserError(f"{where}: {quoted(found)} looks like 0/1 flags; list the classes instead")
    return [(tag.strip() if isinstance(tag, str) else tag, float(value)) for tag, value in pairs]


class JsonLinesReader(Reader):
    has_groups = True

    @classmethod
    def claims(cls, glimpse: Glimpse) -> bool:
        """The first line is a whole object, and that holds no list of objects."""
        if re.match(r'\[\s*[\[{"]', glimpse.start):
            raise UserError(
                f"{glimpse.path} is a JSON array; save it as JSON Lines, one object per line"
            )
        first = glimpse.start.split("\n", 1)[0].strip()
        nested = re.search(r'"(images|annotations|categories|licenses)"\s*:\s*\[\s*\{', first)
        return first[:1] + first[-1:] == "{}" and not nested and len(first) < 60_000

    def entries(self) -> Iterator[Entry]:
        options = self.options
        names = [header_key(options.image_column)] if options.image_column else NAME_HEADERS
        for line, text in self.text().lines():
            where = f"{self.path}, line {line}"
            if _too_deep(text):
                raise UserError(f"{where}: nested deeper than the limit of {MAX_NESTING}")
            try:
                row = json.loads(text)
            except ValueError as error:
                raise UserError(f"{where}: not JSON ({getattr(error, 'msg', error)})") from None
            if not isinstance(row, dict):
                raise UserError(f"{where}: expected one JSON object per line")
            row = {header_key(key): value for key, value in row.items()}
            name = _field(row, names, where)
            if not _is_tag(name):
                raise UserError(f"{where}: the image's name must be text, not {quoted(name)}")
            group = (
                _field(row, [header_key(options.group_column)], where)
                if options.group_column
                else None
            )
            labels = _labels(_field(row, TAG_HEADERS, where), where)
            yield Entry(str(name).strip(), labels, where, group="" if group is None else str(group))
