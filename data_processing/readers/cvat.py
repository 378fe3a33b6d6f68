"""CVAT's XML for images. Tags and shapes give the labels, and each attribute is a column."""

import re
from collections.abc import Iterator
from typing import Any

from polytag.data_processing.readers.base import FormatProbe
from polytag.data_processing.readers.class_lists import plain_classes
from polytag.data_processing.readers.table_reader import TableReader
from polytag.data_processing.readers.tables.table import Row, Table
from polytag.data_processing.readers.xml_files import elements
from polytag.support.errors import UserError

_FIRST_COLUMNS = ("image", "labels", "subset")


def _attributes(image: Any) -> dict[str, list[str]]:
    """A ticked box gives its own name, and any other attribute its value."""
    found: dict[str, list[str]] = {}
    for attribute in image.findall("*/attribute"):
        name, value = attribute.get("name", ""), (attribute.text or "").strip()
        found.setdefault(name, []).extend({"true": [name], "false": []}.get(value, [value]))
    return found


class CvatReader(TableReader):
    @classmethod
    def claims(cls, probe: FormatProbe) -> bool:
        root = re.search(r"<([a-zA-Z][\w:]*)", probe.start) if probe.start[:1] == "<" else None
        return bool(root and root[1].lower() == "annotations")

    def _children(self) -> Iterator[Any]:
        for depth, element in elements(self.text()):
            if depth == 1 and element.tag == "track":
                raise UserError(f"{self.path} is CVAT for video; export it as CVAT for images")
            if depth == 1:
                yield element
                element.clear()

    def open(self) -> Table:
        names: dict[str, None] = {}
        attributes: dict[str, None] = {}
        for child in self._children():
            if child.tag == "meta":  # A label with a parent is a point of a skeleton.
                labels = (each for each in child.iter("label") if not each.findtext("parent"))
                names |= dict.fromkeys(each.findtext("name", "").strip() for each in labels)
            attributes |= dict.fromkeys(_attributes(child) if child.tag == "image" else ())

        def rows() -> Iterator[Row]:
            images = (child for child in self._children() if child.tag == "image")
            for number, image in enumerate(images, 1):
                tags = [shape.get("label") for shape in image if shape.get("outside") != "1"]
                own = _attributes(image)
                cells = [image.get("name", ""), tags, image.get("subset", "")]
                yield f"{self.path}, image {number}", cells + [own.get(a, []) for a in attributes]

        table = Table(
            self.path, [*_FIRST_COLUMNS, *attributes], rows, typed=True, hides_undone=True
        )
        table.image_column, table.label_columns = 0, [1]
        if (listed := list(filter(None, names))) and not self.options.label_columns:
            table.classes = plain_classes(listed)
        return table
