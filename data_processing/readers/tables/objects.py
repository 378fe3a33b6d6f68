"""Objects as rows. Their fields are the columns, and nested fields have dotted names."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from polytag.data_processing.readers.headers import TAG_HEADERS, Topic, topic_of
from polytag.data_processing.readers.read_options import ReadOptions
from polytag.data_processing.readers.tables.table import ABSENT, SAMPLE_ROWS, Cell, Row, Table
from polytag.data_processing.readers.text import header_key
from polytag.support.console import log
from polytag.support.errors import UserError, quoted
from polytag.support.limits import MAX_FIELDS

Objects = Callable[[], Iterator[tuple[str, Any]]]  # Each with its place.
Field = tuple[str, ...]
_ABOUT = "-metadata"


def is_record(value: Any) -> bool:
    """An object of fields, and not one of classes and their values."""
    if not isinstance(value, dict):
        return False
    nested = any(isinstance(item, str | list | dict) for item in value.values())
    return nested or any(header_key(key) in TAG_HEADERS[:3] for key in value)


def _holds_tags(fields: list[tuple[str, Any]]) -> bool:
    """Under a key such as `labels`, records that name no tag have the tags further down."""
    keys = {header_key(key) for key, _ in fields}
    has_tag = keys & {"name", "description", *TAG_HEADERS}
    return bool(has_tag) or not any(is_record(value) for _, value in fields)


def _with_class_map(item: dict[str, Any]) -> dict[str, Any]:
    """In SageMaker's manifests, `job-metadata` has the names of the classes that `job` numbers."""
    item = dict(item)
    for key in [key for key in item if key.endswith(_ABOUT) and isinstance(item[key], dict)]:
        about, job = item.pop(key), key.removesuffix(_ABOUT)
        if isinstance(names := about.get("class-map"), dict):
            boxes = item[job].get("annotations") if isinstance(item.get(job), dict) else None
            found = boxes if isinstance(boxes, list) else item.get(job)
            numbers = found if isinstance(found, list) else list(names)
            numbers = [each.get("class_id") if isinstance(each, dict) else each for each in numbers]
            item[job] = [names.get(str(number), number) for number in numbers]
        elif "class-name" in about:
            item[job] = [about["class-name"]]
        if job in item:
            item["annotation_id"] = job
    return item


def _fields(value: Any, above: Field = ()) -> Iterator[Field]:
    """Labels stay one cell, however they are nested; so does an object of names and values."""
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        inner = [pair for item in value for pair in item.items()]
    elif is_record(value) or not above:
        inner = list(value.items())
    else:
        inner = []
    if above and (not inner or (header_key(above[-1]) in TAG_HEADERS and _holds_tags(inner))):
        yield above
    else:
        yield from (field for key, item in inner for field in _fields(item, (*above, key)))


def _pluck(value: Any, field: Field) -> Cell:
    """Through a list of objects, it gives a list."""
    for depth, key in enumerate(field):
        if isinstance(value, list):
            found = (_pluck(item, field[depth:]) for item in value)
            return [item for item in found if item is not ABSENT]
        value = value.get(key, ABSENT) if isinstance(value, dict) else ABSENT
    return value


def _columns(path: Path, sample: list[Any], options: ReadOptions) -> list[Field]:
    found: dict[Field, bool] = {}  # And whether any row has a value there.
    for item in sample:
        for field in _fields(item):
            found[field] = found.get(field) or _pluck(item, field) not in (None, "", [], {})
        if len(found) > MAX_FIELDS:
            raise UserError(f"{path} is above the limit of {MAX_FIELDS:,} different fields")
    # A field that is text in one row and an object in another is one column.
    parents = {field[:depth] for field in found for depth in range(1, len(field))}
    fields = [
        field
        for field, is_filled in found.items()
        if (is_filled or field not in parents)
        and not any(found.get(field[:depth]) for depth in range(1, len(field)))
    ]
    for asked in options.named_columns:
        field = tuple(asked.split("."))
        if field not in fields and any(_pluck(item, field) not in (ABSENT, []) for item in sample):
            fields.append(field)
    return fields


def objects_table(path: Path, objects: Objects, options: ReadOptions) -> Table:
    """The first rows decide the columns. A later field that may hold labels gets a warning."""
    spellings: dict[str, str] = {}  # Every key so far, and how the first row spelt it.
    first_spellings: dict[str, str] = {}
    exact: set[str] = set()
    late: list[str] | None = None

    def respelt(where: str, item: Any) -> dict[str, Any]:
        if not isinstance(item, dict):
            raise UserError(f"{where}: expected an object, not {quoted(item)}")
        item = _with_class_map(item) if "source-ref" in item else item
        if item.keys() <= exact:
            return item
        for key in [key for key in item if key not in spellings]:
            first = first_spellings.setdefault(header_key(key), key)
            spellings[key] = key if first in item else first
            if spellings[key] == key:
                exact.add(key)
                if late == [] and topic_of(key) in (Topic.TAGS, Topic.UNKNOWN):
                    late.append(key)
                    log.warning(
                        "%s: the field %s is new here, and is ignored unless it is among "
                        "--label_columns",
                        *(where, quoted(key)),
                    )
        return {spellings[key]: value for key, value in item.items()}

    sample = list(itertools.starmap(respelt, itertools.islice(objects(), SAMPLE_ROWS)))
    fields = _columns(path, sample, options)
    if len(sample) == SAMPLE_ROWS:  # The user may know of a field that comes later.
        titles = {header_key(".".join(field)) for field in fields}
        asked = [name for name in options.named_columns if header_key(name) not in titles]
        later = [tuple(name.split(".")) for name in asked]
        fields += [f for f in later if any(_pluck(item, f) is not ABSENT for _, item in objects())]
    late = ["the user chose"] if options.label_columns else []
    keys = [field[0] for field in fields] if all(len(field) == 1 for field in fields) else []

    def rows() -> Iterator[Row]:
        for where, item in objects():
            item = respelt(where, item)
            cells = [item.get(key, ABSENT) for key in keys] or [_pluck(item, f) for f in fields]
            yield where, cells

    return Table(path, [".".join(field) for field in fields], rows, typed=True)
