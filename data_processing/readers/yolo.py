"""YOLO's label files: a line for each object, of its class index and coordinates."""

import os
from collections.abc import Iterator
from pathlib import Path

from polytag.data_processing.readers.annotation_folders import CLASS_FILES
from polytag.data_processing.readers.base import Entry, FormatProbe, Reader
from polytag.data_processing.readers.class_files import read_class_list
from polytag.data_processing.readers.class_lists import Tag
from polytag.data_processing.readers.headers import looks_like_image
from polytag.data_processing.readers.per_image import PerImageFiles
from polytag.data_processing.readers.split_names import split_meant
from polytag.data_processing.readers.text import number, whole_number
from polytag.support.errors import quoted

_LEVELS_UP = 2  # From labels/train, or train/labels, to data.yaml.


def _class_of(line: str) -> int | None:
    words = line.split()
    if len(words) < 5 or any(number(word) is None for word in words[1:]):
        return None
    index = whole_number(words[0])
    return index if index is not None and index >= 0 else None


class YoloReader(Reader):
    @classmethod
    def claims(cls, probe: FormatProbe) -> bool:
        lines = [e.start.partition("\n")[0] for e in probe.inside_ending(".txt") if e.start]
        boxes = [line for line in lines if "." in line.replace(",", ".") and ":" not in line]
        return sum(_class_of(line) is not None for line in boxes) * 2 > len(lines)

    def _class_file(self) -> Path | None:
        folder = type(self.path)(os.path.abspath(self.path))
        places = [folder, *folder.parents][: _LEVELS_UP + 1]
        return next((p / n for p in places for n in CLASS_FILES if (p / n).is_file()), None)

    def _labels(self, path: Path) -> list[tuple[Tag, float]] | None:
        """None for a list of pictures, such as Darknet's train.txt."""
        file, indices = self.text(path), {}
        for line, text in file.lines():
            if (index := _class_of(text)) is not None:
                indices[index] = 1.0
            elif looks_like_image(text) and not indices:
                return None
            else:
                raise file.error(line, f"{quoted(text)} is not a class index and coordinates")
        if self.classes is None:
            return [*indices.items()]
        if unknown := [index for index in indices if self.classes.find(index) is None]:
            raise file.error(1, f"class {unknown[0]} is not in {self._class_file()}")
        return [(self.classes.names[self.classes.find(index) or 0], 1.0) for index in indices]

    def entries(self) -> Iterator[Entry]:
        options, found = self.options, self._class_file()
        if found and not options.classes_are_stated:
            self.classes = read_class_list(self.text(found))
            self.notes.append(f"classes: {found}")
        files = PerImageFiles(self.path, (".txt",), options)
        for path, stem in files:
            if (labels := self._labels(path)) is not None:
                yield Entry(stem, labels, str(path), near=files.near)
        # A folder that all splits share says nothing about which pictures are this one's.
        is_shared = (
            not files.near and split_meant(self.path.name) and not split_meant(options.images.name)
        )
        if background := [] if is_shared else files.without_tags(usually=True):
            self.notes.append(f"{len(background)} pictures have no file, and so no tags")
        yield from (Entry(name, [], str(self.path), near=files.near) for name in background)
