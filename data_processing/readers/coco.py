"""COCO instances, streamed: the file may be far larger than the labels in it."""

import contextlib
from collections.abc import Iterator
from typing import IO, Any

import ijson

from polytag.data_processing.readers.base import Entry, Glimpse, Reader
from polytag.data_processing.readers.class_lists import ClassList, canonical, distinct
from polytag.data_processing.readers.text import TextFile
from polytag.support.errors import UserError, quoted
from polytag.support.limits import MAX_NESTING


class _AsUtf8:
    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream

    def read(self, size: int) -> bytes:
        return self._stream.read(size).encode()


@contextlib.contextmanager
def _parsing(file: TextFile) -> Iterator[_AsUtf8]:
    try:
        with file.open() as stream:
            yield _AsUtf8(stream)
    except (ijson.JSONError, UnicodeError) as error:
        cause = " ".join(str(error).split())[:150]
        raise UserError(f"{file.path} is not valid JSON: {cause}") from None


def _check_nesting(file: TextFile) -> None:
    steps = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}
    depth = 0
    with _parsing(file) as stream:
        for event, _ in ijson.basic_parse(stream, use_float=True):
            if event in steps and (depth := depth + steps[event]) > MAX_NESTING:
                raise UserError(f"{file.path} is nested deeper than the limit of {MAX_NESTING}")


def _section(file: TextFile, section: str, *keys: str) -> Iterator[tuple[Any, ...]]:
    """Yields each item's place, then its values for `keys` as text."""
    with _parsing(file) as stream:
        for number, item in enumerate(ijson.items(stream, f"{section}.item", use_float=True)):
            where = f"{file.path}, {section}[{number}]"
            values = [item.get(key) if isinstance(item, dict) else None for key in keys]
            values = [int(v) if isinstance(v, float) and v.is_integer() else v for v in values]
            for key, value in zip(keys, values, strict=True):
                if not isinstance(value, str | int):
                    raise UserError(
                        f"{where}: `{key}` is missing, or is not text or a whole number"
                    )
            yield where, *(str(value).strip() for value in values)


class CocoReader(Reader):
    @classmethod
    def claims(cls, glimpse: Glimpse) -> bool:
        return glimpse.start.startswith("{")

    def entries(self) -> Iterator[Entry]:
        file = self.text()
        _check_nesting(file)
        categories: dict[str, str] = {}
        for where, key, name in _section(file, "categories", "id", "name"):
            if categories.setdefault(key, canonical(name)) != canonical(name):
                raise UserError(f"{where}: two categories have the id {key}")
        if not categories:
            raise UserError(f"{self.path} has no `categories`: it is neither COCO nor JSON Lines")
        keys = sorted(categories, key=lambda key: (len(key), key))
        self.classes = ClassList(distinct([categories[key] for key in keys], keys))
        names = dict(zip(keys, self.classes.names, strict=True))

        tags: dict[str, list[str]] = {}
        first_seen: dict[str, str] = {}
        for where, image, category in _section(file, "annotations", "image_id", "category_id"):
            if category not in names:
                raise UserError(f"{where}: no category has the id {quoted(category)}")
            first_seen.setdefault(image, where)
            if names[category] not in tags.setdefault(image, []):
                tags[image].append(names[category])
        files: dict[str, str] = {}
        for where, image, name in _section(file, "images", "id", "file_name"):
            if files.setdefault(image, name) != name:
                raise UserError(f"{where}: two images have the id {image}")
            yield Entry(name, [(tag, 1.0) for tag in tags.get(image, ())], where)
        for image, where in first_seen.items():
            if image not in files:
                raise UserError(f"{where}: no image has the id {quoted(image)}")
