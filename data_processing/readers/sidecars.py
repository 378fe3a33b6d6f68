"""A caption or a JSON file for each picture, under the picture's name."""

import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from polytag.data_processing.readers.annotation_folders import CAPTION_ENDINGS
from polytag.data_processing.readers.base import Entry, FormatProbe
from polytag.data_processing.readers.headers import looks_like_image
from polytag.data_processing.readers.json_files import load_json
from polytag.data_processing.readers.per_image import PerImageFiles
from polytag.data_processing.readers.table_reader import TableReader
from polytag.data_processing.readers.tables.objects import objects_table
from polytag.data_processing.readers.tables.table import SAMPLE_ROWS, Row, Table
from polytag.data_processing.readers.text import TextFile, number
from polytag.support.errors import UserError

_NAME = "the file's name"


def _class_of_box(line: str) -> str:
    """Returns the name before, after or among a box's coordinates, or "" for any other line."""
    runs = itertools.groupby(re.split(r"[\s,]+", line), lambda word: number(word) is None)
    parts = [(is_name, list(words)) for is_name, words in runs]
    names = [" ".join(words) for is_name, words in parts if is_name]
    has_box = any(len(words) >= 4 for is_name, words in parts if not is_name)
    return names[0] if has_box and len(names) == 1 else ""


def _endings(probe: FormatProbe) -> tuple[str, ...]:
    """Of the kind of file that most pictures have; none if these are lists or tables."""
    kinds = sorted([(".json",), CAPTION_ENDINGS], key=lambda e: -len(probe.inside_ending(*e)))
    for endings in [(".cls",), *kinds]:  # WebDataset's class, beside which the others are notes.
        files = probe.inside_ending(*endings)
        words = (each.start.split(maxsplit=1) for each in files[:5])
        lists = sum(looks_like_image(first[0]) for first in words if first)
        if lists * 2 < len(files[:5]) and probe.are_beside_pictures(files):
            return endings
    return ()


class SidecarReader(TableReader):
    @classmethod
    def claims(cls, probe: FormatProbe) -> bool:
        return bool(_endings(probe))

    def open(self) -> Table:
        if not (endings := _endings(self.probe)):
            raise UserError(f"{self.path} has no .txt or .json files that are named like pictures")
        files = self._files = PerImageFiles(self.path, endings, self.options)
        self.near, first = files.near, list[Any]()

        # A file with a tag on each line needs no separator within the lines.
        line_end = "\n" if self.options.tag_separator else ","

        def contents(read: Callable[[TextFile], Any]) -> Iterator[tuple[Path, str, Any]]:
            """The first files are looked at several times, and read once."""
            yield from (known := first[:])
            for place, (path, stem) in enumerate(files.starting_at(len(known)), len(known)):
                row = path, stem, read(self.text(path))
                if place == len(first) < SAMPLE_ROWS:
                    first.append(row)
                yield row

        def captions() -> Iterator[Row]:
            for path, stem, lines in contents(lambda file: [text for _, text in file.lines()]):
                boxes = list(filter(None, map(_class_of_box, lines)))
                yield str(path), [stem, boxes or line_end.join(lines)]

        def objects() -> Iterator[tuple[str, Any]]:
            for path, stem, content in contents(load_json):
                fields = content if isinstance(content, dict) else {"labels": content}
                yield str(path), {_NAME: stem} | fields

        if endings != (".json",):
            return Table(self.path, [_NAME, "tags"], captions, image_column=0)
        table = objects_table(self.path, objects, self.options)
        table.image_column = 0
        return table

    def entries(self) -> Iterator[Entry]:
        yield from super().entries()
        for name in self._files.without_tags(usually=False):
            yield Entry(name, [], str(self.path), near=self.near)
