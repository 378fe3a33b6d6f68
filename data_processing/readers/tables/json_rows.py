"""Finds the rows in JSON Lines and in the usual shapes of JSON."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from polytag.data_processing.readers.class_documents import CLASS_KEYS, classes_in
from polytag.data_processing.readers.class_lists import ClassList
from polytag.data_processing.readers.headers import (
    NAME_HEADERS,
    Topic,
    looks_like_image,
    topic_of,
)
from polytag.data_processing.readers.json_files import Outline, items, pairs, parse_json
from polytag.data_processing.readers.read_options import ReadOptions
from polytag.data_processing.readers.split_names import split_meant
from polytag.data_processing.readers.tables.objects import Objects, is_record, objects_table
from polytag.data_processing.readers.tables.table import Row, Table, as_text
from polytag.data_processing.readers.text import TextFile, header_key
from polytag.support.errors import UserError, quoted

_MOST_FIELDS = 100  # An object with more keys has one for each image.


def lines_table(file: TextFile, options: ReadOptions) -> Table:
    def objects() -> Iterator[tuple[str, Any]]:
        prefix = f"{file.path}, line "
        for line, text in file.lines():
            yield f"{prefix}{line}", parse_json(text, file, line)

    return _list_table(file, objects, options)


def listed(file: TextFile, key: str = "") -> Objects:
    """The items of the list at the top, or under this key."""

    def objects() -> Iterator[tuple[str, Any]]:
        for place, item in enumerate(items(file, f"{key}.item".lstrip("."))):
            yield f"{file.path}, {key}[{place}]", item

    return objects


def _first(found: Iterator[Any]) -> Any:
    return next(found, None)


def _list_table(file: TextFile, objects: Objects, options: ReadOptions) -> Table:
    if not isinstance(next(objects(), ("", None))[1], list):
        return objects_table(file.path, objects, options)

    def rows() -> Iterator[Row]:
        return ((where, item if isinstance(item, list) else [item]) for where, item in objects())

    return Table(file.path, [], rows, typed=True)


def _mapping_table(file: TextFile, prefix: str, options: ReadOptions) -> Table:
    return mapping_table(file.path, lambda: pairs(file, prefix), options)


def mapping_table(path: Path, mapping: Objects, options: ReadOptions) -> Table:
    """The mapping leads from images to their labels, or from classes to their images."""
    sample = list(itertools.islice(mapping(), 100))
    members = [item for _, value in sample if isinstance(value, list) for item in value]
    by_class = members and all(isinstance(m, str) and looks_like_image(m) for m in members)
    records = any(is_record(value) for _, value in sample)
    flat = not any(isinstance(value, list) for _, value in sample)

    def objects() -> Iterator[tuple[str, Any]]:
        for key, value in mapping():
            where = f"{path}, {quoted(key)}"
            if by_class and isinstance(value, list):
                yield from ((where, {"image": name, "label": [key]}) for name in value)
            elif records and isinstance(value, dict):
                yield where, {"key": key} | value
            else:
                yield where, {"image": key, "label" if flat else "labels": value}

    table = objects_table(path, objects, options)
    first = next(iter(table.sample), [])[1:]
    names_files = any(isinstance(cell, str) and looks_like_image(cell) for cell in first)
    if not records or not (names_files or table.column(NAME_HEADERS[:-2]) is not None):
        table.image_column = 0
    return table


def _splits_table(file: TextFile, keys: list[str], options: ReadOptions) -> Table:
    def objects() -> Iterator[tuple[str, Any]]:
        for key in keys:
            for where, item in listed(file, key)():
                yield where, {"part": key} | item if isinstance(item, dict) else item

    table = objects_table(file.path, objects, options)
    table.split_column = 0
    return table


def _columns_table(file: TextFile, kinds: dict[str, str]) -> Table:
    """A list for each column, or an object by row number, as data frames save them."""

    def cells(key: str) -> Iterator[Any]:
        is_list = kinds[key] != "object"
        return items(file, f"{key}.item") if is_list else (v for _, v in pairs(file, key))

    def rows() -> Iterator[Row]:
        ended = object()
        for place, row in enumerate(itertools.zip_longest(*map(cells, kinds), fillvalue=ended)):
            if ended in row:
                raise UserError(f"{file.path}: the lists {', '.join(kinds)} differ in length")
            yield f"{file.path}, row {place}", list(row)

    return Table(file.path, list(kinds), rows, typed=True)


def _holder(file: TextFile, lists: list[str], options: ReadOptions) -> str:
    """Of the keys that hold lists of objects, the one with the images' labels."""
    firsts = {key: _first(items(file, f"{key}.item")) for key in lists}
    keys = {key: set(map(header_key, first)) for key, first in firsts.items()}
    asked = {header_key(name.partition(".")[0]) for name in options.named_columns}
    for fitting in (
        [key for key in lists if keys[key] & asked],
        [key for key in lists if keys[key] & set(NAME_HEADERS[:-2]) and _has_tags(firsts[key])],
        [key for key in lists if header_key(key) not in CLASS_KEYS],
        lists,
    ):
        if len(fitting) == 1:
            return fitting[0]
    raise UserError(
        f"{file.path} has the lists {', '.join(lists)}; name the labels' field in one of them as "
        "--label_columns"
    )


def _has_tags(item: dict[str, Any]) -> bool:
    return any(topic_of(key) is Topic.TAGS for key in item)


def _names_an_image(value: Any) -> bool:
    inner = value.values() if isinstance(value, dict) else ()
    return any(map(_names_an_image, inner)) or (isinstance(value, str) and looks_like_image(value))


def _keyed_records(file: TextFile, kinds: dict[str, str]) -> list[str]:
    """Returns the keys that hold a record for each image, whatever those records' keys are."""
    firsts = {key: _first(pairs(file, key)) for key, kind in kinds.items() if kind == "object"}
    records = {key: first[1] for key, first in firsts.items() if first}
    return [k for k, record in records.items() if is_record(record) and _names_an_image(record)]


def _own_classes(file: TextFile, kinds: dict[str, str], used: list[str]) -> ClassList | None:
    keys = {header_key(key): key for key, kind in kinds.items() if kind != "value"}
    for key in (keys[name] for name in CLASS_KEYS if name in keys and keys[name] not in used):
        content = _first(items(file, key))
        if header_key(key) == "metainfo" and isinstance(content, dict):
            content = content.get("classes")
        with contextlib.suppress(UserError):  # It then holds other facts about the data set.
            return classes_in(content, file.path)
    return None


def document_table(file: TextFile, top: Outline, options: ReadOptions) -> Table:
    if top.kind == "list":
        return _list_table(file, listed(file), options)
    kinds = top.keys
    named = {k: kind for k, kind in kinds.items() if header_key(k) in options.header_keys}
    lists = [key for key, kind in kinds.items() if kind == "objects"]
    splits = [key for key in lists if split_meant(key)]
    keyed = [k for k, kind in kinds.items() if kind == "object" and topic_of(k) is Topic.TAGS]
    keyed = [key for key in keyed if header_key(key) in ("labels", "tags", "annotations")]
    if not keyed and len(kinds) <= _MOST_FIELDS and not any(map(looks_like_image, kinds)):
        keyed = _keyed_records(file, kinds)
    facts = [header_key(key) for key, kind in named.items() if kind == "value"]
    has_rows = lists or (keyed and facts == ["name"])  # The name may be the data set's.
    is_one_row = set(facts) & set(NAME_HEADERS[:-2]) or (facts and not has_rows)
    if any(map(looks_like_image, kinds)) or len(kinds) > _MOST_FIELDS:
        return _mapping_table(file, "", options)
    if top.several or is_one_row:
        return objects_table(file.path, lambda: values(file), options)
    if kinds.get("columns") == kinds.get("data") == "list":  # As a data frame is saved "split".
        table = _list_table(file, listed(file, "data"), options)
        table.header = list(map(as_text, items(file, "columns.item")))
        return table
    if splits:
        table, used = _splits_table(file, splits, options), splits
    elif {"list", "object"} & set(named.values()) and _has_tags(kinds):
        used = [k for k, kind in kinds.items() if kind != "value" and header_key(k) != "classes"]
        table = _columns_table(file, {key: kinds[key] for key in used})
    elif keyed and all(header_key(key) in CLASS_KEYS for key in lists):
        table, used = _mapping_table(file, keyed[0], options), keyed
    elif lists and (len(lists) < 10 or len(lists) < len(kinds) / 2):
        used = [_holder(file, lists, options)]
        table = _list_table(file, listed(file, used[0]), options)
    else:
        return _mapping_table(file, "", options)
    table.classes = _own_classes(file, kinds, used)
    return table


def values(file: TextFile) -> Iterator[tuple[str, Any]]:
    """Those at the top of the file, one after the other."""
    return ((f"{file.path}, object {n}", item) for n, item in enumerate(items(file, ""), 1))
