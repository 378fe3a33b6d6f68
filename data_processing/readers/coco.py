"""COCO instances, streamed: the file may be far larger than the labels in it."""

from collections.abc import Iterator
from typing import Any

from polytag.data_processing.readers.base import Entry, FormatProbe, Reader
from polytag.data_processing.readers.class_lists import ClassList, canonical, distinct
from polytag.data_processing.readers.headers import Topic, topic_of
from polytag.data_processing.readers.json_files import items
from polytag.data_processing.readers.text import TextFile
from polytag.data_processing.readers.undone_work import EmptyPictures
from polytag.support.errors import UserError, quoted


def _fields(item: Any, where: str, *keys: str) -> tuple[str, ...]:
    """The item's place, then its values for `keys` as text."""
    values = [item.get(key) if isinstance(item, dict) else None for key in keys]
    values = [int(v) if isinstance(v, float) and v.is_integer() else v for v in values]
    for key, value in zip(keys, values, strict=True):
        if not isinstance(value, str | int):
            raise UserError(f"{where}: `{key}` is missing, or is not text or a whole number")
    return where, *(str(value).strip() for value in values)


def _section(file: TextFile, section: str, *keys: str) -> Iterator[tuple[str, ...]]:
    for number, item in enumerate(items(file, f"{section}.item")):
        yield _fields(item, f"{file.path}, {section}[{number}]", *keys)


def _categories(file: TextFile) -> tuple[dict[str, str], str | None]:
    """Names by id, in the ids' order, and the id of one that only heads all the others.

    Roboflow adds such a category, under the project's name.
    """
    listed, names, above = list(items(file, "categories.item")), dict[str, str](), {}
    for place, item in enumerate(listed):
        where, key, name = _fields(item, f"{file.path}, categories[{place}]", "id", "name")
        if names.setdefault(key, canonical(name)) != canonical(name):
            raise UserError(f"{where}: two categories have the id {key}")
        above[key] = canonical(str(item.get("supercategory")))
    if not names:
        raise UserError(f"{file.path} has no `categories`, so it is not COCO")
    first, *others = keys = sorted(names, key=lambda key: (len(key), key))
    is_root = above[first].lower() == "none" and {above[key] for key in others} == {names[first]}
    return {key: names[key] for key in keys}, first if is_root else None


class CocoReader(Reader):
    @classmethod
    def claims(cls, probe: FormatProbe) -> bool:
        keys = probe.document_keys
        if keys.get("categories") != "objects" or keys.get("images") not in ("objects", "list"):
            return False
        first = None if "annotations" in keys else next(items(probe.file, "images.item"), None)
        return not (isinstance(first, dict) and Topic.TAGS in map(topic_of, first))

    def _names(
        self, categories: dict[str, str], root: str | None, used: set[str]
    ) -> dict[str, str]:
        """Sets the classes, and returns each category's."""
        kept = dict(categories)
        twins = [key for key in kept if root and key != root and kept[key] == kept[root]]
        if root and (twins or root not in used):
            del kept[root]
        self.classes = ClassList(distinct(list(kept.values()), list(kept)))
        names = dict(zip(kept, self.classes.names, strict=True))
        return names | ({root: names[twins[0]]} if root and twins else {})

    def entries(self) -> Iterator[Entry]:
        file = self.text()
        if self.probe.outline.kind != "object":
            raise UserError(f"{self.path} is not COCO, which is one JSON object")
        categories, root = _categories(file)
        ids = {key: key for key in categories}  # So that all images share one copy of each.
        tags: dict[str, list[str]] = {}
        for where, image, category in _section(file, "annotations", "image_id", "category_id"):
            if category not in ids:
                raise UserError(f"{where}: no category has the id {quoted(category)}")
            if category not in tags.setdefault(image, []):
                tags[image].append(ids[category])
        names = self._names(categories, root, {key for keys in tags.values() for key in keys})
        files, empty = dict[str, str](), EmptyPictures(self.path, self.options.cell_values)
        for where, image, name in _section(file, "images", "id", "file_name"):
            if files.setdefault(image, name) != name:
                raise UserError(f"{where}: two images have the id {image}")
            if not empty.leaves_out(image not in tags, where):
                yield Entry(name, [(names[key], 1.0) for key in tags.get(image, ())], where)
        strays = tags.keys() - files.keys()
        for where, image in _section(file, "annotations", "image_id") if strays else ():
            if image in strays:
                raise UserError(f"{where}: no image has the id {quoted(image)}")
        self.notes += empty.finish()
