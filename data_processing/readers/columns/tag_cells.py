"""From a cell of tags to labels: text, a written-out list or object, or a vector of flags."""

import ast
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from polytag.data_processing.readers.class_lists import ClassList, Tag, TagPath
from polytag.data_processing.readers.columns.cell_values import CellValues, cell_key, is_label_value
from polytag.data_processing.readers.columns.separators import MOST_REMEMBERED, NONE, split_text
from polytag.data_processing.readers.columns.tag_objects import TAXONOMY, as_paths, tag_field
from polytag.data_processing.readers.headers import Topic, topic_of
from polytag.data_processing.readers.json_files import too_deep
from polytag.data_processing.readers.tables.table import Cell, as_text
from polytag.data_processing.readers.text import number
from polytag.support.errors import quoted

Labels = list[tuple[Tag, float]]
_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_STRUCTURE = re.compile(r"""[\[{]|\(\s*(['"]|\)|\d+,)|(frozenset|set|array|list|c)\([\[{'")]""")
_CALL = re.compile(r"[a-z]+\((.*?)(, *dtype=[^()]*)?\)", re.DOTALL)
_VALUE = r"-?\d*\.?\d+(?:,\d+(?![\d:=]))?%?"
# ":0.9", "=90%" or " (0.9)" after a name, and any spaces that part it from the next.
_PAIR = re.compile(
    rf"\s?(?:[:=]\s?({_VALUE})|\(({_VALUE})\))(?:(\s+)(?![\s,;|])|(?=\s*(?:[,;|]|$)))"
)
_BOX = re.compile(r"(?:-?[\d.]+,){4}(\d+)")
_LONGEST_LITERAL = 1_000_000


class BadCell(ValueError):
    """Why a cell holds no labels. The caller adds the place."""


def is_structure(text: str) -> bool:
    return bool(_STRUCTURE.match(text))


def _literal(text: str) -> Any:
    """A list, set, tuple or object as JSON, Python, NumPy, R or PostgreSQL write it."""
    if call := _CALL.fullmatch(text):
        text = call[1] if call[1].startswith(("[", "{")) else f"[{call[1]}]"
    if text[-1] != {"[": "]", "{": "}", "(": ")"}.get(text[0]) or too_deep(text):
        raise ValueError
    inner = re.sub(rf"np\.str_\(({_STRING})\)", r"\1", text[1:-1]).strip()
    if not re.sub(_STRING, "", inner).strip(", \n"):  # NumPy prints no commas.
        return [_string(item) for item in re.findall(_STRING, inner)]
    if not re.match(r"""[\[{('"]""", inner):
        items = split_text(inner, next((mark for mark in ",;|" if mark in inner), " "))
        is_mapping = text[0] == "{" and all(":" in item for item in items)
        return dict(item.rpartition(":")[::2] for item in items) if is_mapping else items
    try:
        return json.loads(text)
    except ValueError:
        return ast.literal_eval(text if len(text) < _LONGEST_LITERAL else "")


def _string(literal: str) -> str:
    is_json = literal[0] == '"' and re.search(r"\\[u/]", literal)
    return json.loads(literal) if is_json else ast.literal_eval(literal)


def parsed(cell: Cell) -> Any:
    """The structure that a text spells out, or else the cell itself."""
    if not isinstance(cell, str) or not is_structure(cell):
        return cell
    try:
        return _literal(cell.replace("\xa0", " "))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if cell[0] == "[" or re.match(r"""\{\s*['"]""", cell):
            raise BadCell(f"{quoted(cell)} is not a list of tags") from None
        return cell


def vector_in(cell: Cell) -> list[float] | None:
    """The numbers of a cell such as "1 0 1", "101" or [true, false], if all are from -1 to 1."""
    items = re.split(r"[\s,;|]+", cell.strip("[](){} ")) if isinstance(cell, str) else cell
    if isinstance(cell, str) and re.fullmatch("[01]{3,}", cell):
        items = list(cell)
    if not isinstance(items, list):
        return None
    words = {"true": 1.0, "false": 0.0}
    values = [words.get(text.lower(), number(text)) for text in map(as_text, items)]
    sound = [value for value in values if value is not None and is_label_value(value)]
    return sound if len(sound) == len(values) else None


def vector_length(cells: Sequence[Cell]) -> int:
    """0 unless all cells are vectors of flags. Lists of class indices would not repeat one."""
    first = vector_in(cells[0]) if cells else None
    if not first or len(first) < 2:
        return 0
    vectors = [vector_in(cell) or [] for cell in cells]
    if {len(vector) for vector in vectors} != {len(first)}:
        return 0
    if all(isinstance(cell, str) and cell.isdecimal() and cell[0] == "1" for cell in cells):
        return 0  # Class numbers such as 100 and 101.
    return len(first) if any(vector != [0, 1] for vector in vectors) else 0


def has_pairs(texts: Sequence[str]) -> bool:
    """Whether tags come as "cat:0.9". In "aspect:1" beside "aspect:3", the number is a name's."""
    found = [[cell_key(first or second) for first, second, _ in _PAIR.findall(t)] for t in texts]
    values = [value for each in found for value in each if isinstance(value, float)]
    if not values or sum(map(is_label_value, values)) * 10 < len(values) * 7:
        return False
    fractions = any(0 < value < 1 for value in values)
    return all(0 <= abs(value) < 2 for value in values) and (
        fractions or sum(map(bool, found)) * 2 > len(found)
    )


def has_boxes(texts: Sequence[str]) -> bool:
    """Whether cells come as "x0,y0,x1,y1,class x0,y0,x1,y1,class"."""
    words = [word for text in texts for word in text.split()]
    return len(words) > len(texts) and all(map(_BOX.fullmatch, words))


def paired(text: str) -> str:
    """With each value after a colon and with a point, and with a new line for a space after it."""
    return _PAIR.sub(lambda m: f":{cell_key(m[1] or m[2])}" + "\n" * bool(m[3]), text)


def without_values(text: str) -> str:
    return re.sub(r":-?[\d.e-]+(?=[\n,;| ]|$)", "", paired(text)).replace("\n", "\0")


def _is_pair(items: Sequence[Any]) -> bool:
    """As ("cat", 0.9) is."""
    return [type(item) for item in items] in ([str, float], [str, int]) and is_label_value(items[1])


@dataclass
class TagCells:
    """Reads the cells of one column."""

    stated: CellValues
    classes: ClassList | None = None
    separator: str = NONE
    pairs: bool = False
    boxes: bool = False
    vector: Sequence[Tag] = ()  # The class of each place, if the cells are vectors.
    typed: bool = False
    has_words: bool = False  # A number among them, such as a year, is then no class index.
    values_are_tags: bool = False  # As in {"plant": "fern"}.
    path_names: dict[TagPath, str] = field(default_factory=dict)  # Of a taxonomy.
    whole_tags: set[str] = field(default_factory=set)  # Some of those that came from plain text.

    def _value(self, tag: object, value: Any) -> float:
        if isinstance(value, dict | list) or (found := self.stated.value(as_text(value))) is None:
            raise BadCell(
                f"the label value {quoted(value)} of {quoted(tag)} must be from 0 to 1, or -1 for "
                "unknown; --cell_values says what it means, and --label_columns where the tags are"
            )
        return found

    def _pair(self, tag: str) -> tuple[Tag, float]:
        name, _, value = tag.rpartition(":")
        has_value = name and number(value) is not None
        return (name, self._value(name, value)) if has_value else (tag, 1.0)

    def _text(self, text: str) -> Labels:
        if self.pairs:
            return list(map(self._pair, split_text(paired(text), self.separator)))
        tags = split_text(_BOX.sub(r"\1", text) if self.boxes else text, self.separator)
        if len(self.whole_tags) < MOST_REMEMBERED:
            self.whole_tags.update(tags)
        return [(tag, 1.0) for tag in tags]

    def _keyed(self, item: dict[Any, Any]) -> Iterator[tuple[Tag, float]]:
        """The keys are tags with their values, or else fields whose values are tags."""
        for key, value in item.items():
            is_word = isinstance(value, str) and (not value or self.stated.value(value) is None)
            if isinstance(value, dict | list) or (is_word and self.values_are_tags):
                yield from self._structure(value)
            else:
                yield self._tag(key), self._value(key, value)

    def _object(self, item: dict[Any, Any]) -> Iterator[tuple[Tag, float]]:
        if (holder := tag_field(item)) is None:
            yield from self._keyed(item)
            return
        scores = [value for key, value in item.items() if topic_of(str(key)) is Topic.VALUE]
        inner = item[holder]
        if holder == TAXONOMY and isinstance(inner, list):
            inner = [self.path_names.get(path, path[-1]) for path in as_paths(inner)]
        for tag, value in self._structure(inner):
            yield tag, self._value(tag, scores[0]) if scores and scores[0] is not None else value

    def _tag(self, value: Any) -> Tag:
        if self.has_words and type(value) in (int, float):
            return as_text(value)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if isinstance(value, bool) or not isinstance(value, str | int):
            raise BadCell(f"labels must be names or class indices, not {quoted(value)}")
        return value if self.typed and isinstance(value, int) else str(value).strip()

    def _structure(self, value: Any) -> Iterator[tuple[Tag, float]]:
        if isinstance(value, dict):
            yield from self._object(value)
        elif not isinstance(value, list | tuple | set):
            if value is not None and value == value and (tag := self._tag(value)) != "":
                yield tag, 1.0
        elif not isinstance(value, set) and _is_pair(value):
            yield value[0].strip(), float(value[1])
        else:
            if len(value) > 2 and all(item in (0, 1, "0", "1") for item in value):
                raise BadCell(f"{quoted(value)} looks like 0/1 flags, unlike the cells above it")
            for item in sorted(value, key=str) if isinstance(value, set) else value:
                yield from self._structure(item)

    def _flags(self, cell: Cell) -> Labels:
        if len(values := vector_in(cell) or []) != len(self.vector):
            raise BadCell(f"{quoted(cell)} is not {len(self.vector)} flags, as the others are")
        pairs = zip(self.vector, values, strict=True)
        found = ((tag, self.stated.labels.get(value, value)) for tag, value in pairs)
        return [(tag, value) for tag, value in found if value]

    def labels(self, cell: Cell) -> Labels:
        """Raises BadCell."""
        if isinstance(cell, str):
            cell = cell.strip()
        if cell in ("", None, []):
            return []
        if self.vector:
            return self._flags(cell)
        if isinstance(cell, str):
            if self.classes and self.classes.find(cell) is not None:
                return [(cell, 1.0)]
            if isinstance(cell := parsed(cell), str):
                return self._text(cell)
        # The usual list, without a look at each item. One of "0" and "1" needs that look.
        if type(cell) is list and all(type(tag) is str and len(tag) > 1 for tag in cell):
            return [(tag.strip(), 1.0) for tag in cell]
        return list(self._structure(cell))
