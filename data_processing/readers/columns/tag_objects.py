"""Where the objects that labelling tools write keep their tags."""

import collections
from collections.abc import Iterable, Iterator
from typing import Any

from polytag.data_processing.readers.class_lists import TagPath
from polytag.data_processing.readers.columns.cell_values import CellValues
from polytag.data_processing.readers.headers import Topic, topic_of
from polytag.data_processing.readers.text import header_key, number

TAXONOMY = "taxonomy"  # Label Studio's field of paths.
_NUMBERED = ("category_id", "class_id", "label_id")


def tag_field(item: dict[Any, Any]) -> Any:
    """Returns the key that holds the tags, as in {"name": "cat", "score": 0.9}, or else None."""
    texts = [key for key, value in item.items() if isinstance(value, str | list | dict)]
    found = [key for key in texts if header_key(str(key)) in ("name", "description")]
    found += [key for key in texts if str(key).endswith("labels")]
    titled = [key for key in texts if topic_of(str(key)) is Topic.TAGS]
    found += sorted(titled, key=lambda key: not item[key])
    found += [
        key for key in item if key in _NUMBERED or (key == "label" and type(item[key]) is int)
    ]
    return next(iter(found), None)


def _objects_in(cells: Iterable[Any]) -> Iterator[dict[Any, Any]]:
    for cell in cells:
        if isinstance(cell, list):
            yield from _objects_in(cell)
        elif isinstance(cell, dict):
            yield cell


def are_fields(cells: list[Any], stated: CellValues) -> bool:
    """Says whether objects are like {"plant": "fern"}, and not like {"fern": "present"}.

    A word that stands under several keys is a mark, and so is one beside a yes or a no.
    """
    keys = collections.defaultdict(set)
    for item in _objects_in(cells):
        for key, value in item.items() if tag_field(item) is None else ():
            if isinstance(value, str) and value.strip():
                keys[value].add(key)
    words = [word for word in keys if stated.value(word) is None and number(word) is None]
    marked = {key for word in keys.keys() - words for key in keys[word]}
    return len(words) > 1 and all(len(keys[w]) == 1 and not keys[w] & marked for w in words)


def as_paths(taxonomy: Any) -> list[TagPath]:
    paths = (each if isinstance(each, list) else [each] for each in taxonomy or ())
    return [tuple(str(step).strip() for step in path) for path in paths if path]


def taxonomy_paths(cells: Iterable[Any]) -> Iterator[TagPath]:
    for item in _objects_in(cells):
        if isinstance(item.get(TAXONOMY), list):
            yield from as_paths(item[TAXONOMY])
