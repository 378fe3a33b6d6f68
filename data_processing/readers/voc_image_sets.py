"""Pascal VOC's ImageSets/Main: CLASS_SPLIT.txt has 1, -1, or 0 for difficult, for each picture."""

import functools
import re
from collections.abc import Iterator
from pathlib import Path

from polytag.data_processing.readers.base import Entry, FormatProbe, Reader
from polytag.data_processing.readers.listing import files_in
from polytag.data_processing.readers.split_names import split_meant
from polytag.data_processing.records.labels import UNKNOWN
from polytag.support.errors import UserError, quoted

_VALUES = {1: 1.0, -1: 0.0, 0: UNKNOWN}
_LINE = re.compile(r'"?(.*?[^\s,;"])[\s,;"]+([-+]?[01])(?:\.0)?[\s,;"]*')


def _main_folder(path: Path) -> Path:
    return path / "Main" if (path / "Main").is_dir() else path


def _class_and_part(path: Path) -> tuple[str, str]:
    name, _, part = path.stem.rpartition("_")
    return (name, part.lower()) if name and split_meant(part) else (path.stem, "")


class ImageSetsReader(Reader):
    @classmethod
    def claims(cls, probe: FormatProbe) -> bool:
        """A class index is never -1."""
        if (folder := _main_folder(probe.path)) != probe.path:
            probe = FormatProbe(folder, probe.options)
        files = [each for each in probe.inside_ending(".txt") if each.path.parent == folder]
        files += [probe] if folder.suffix == ".txt" and _class_and_part(folder)[1] else []
        texts = [each.start.splitlines()[:50] for each in files]
        found = [[_LINE.fullmatch(line) for line in lines if line.strip()] for lines in texts]
        return any(all(lines) and any(m and m[2] == "-1" for m in lines) for lines in found)

    @functools.cached_property
    def _files(self) -> list[tuple[Path, str, str]]:
        """With their class and part. trainval repeats train and val."""
        folder = _main_folder(self.path)
        paths = files_in(folder, (".txt",)) if folder.is_dir() else [folder]
        found = [(path, *_class_and_part(path)) for path in paths if not split_meant(path.stem)]
        parts = {part for _, _, part in found}
        if self.options.split == "trainval" and "trainval" in parts:
            parts = {"trainval"}
        elif {"train", "val"} <= parts:
            parts.discard("trainval")
        if len(parts) > 1:
            parts.discard("")
        return [each for each in found if each[2] in parts]

    def keeps_splits(self) -> bool:
        parts = {part for _, _, part in self._files}
        return len(parts) > 1 and self.options.split_column != "none"

    def entries(self) -> Iterator[Entry]:
        stated, keeps = self.options.cell_values.labels, self.keeps_splits()
        for path, tag, part in self._files:
            file, split = self.text(path), split_meant(part) * keeps
            for line, text in file.lines():
                if match := _LINE.fullmatch(text):
                    value = stated.get(int(match[2]), _VALUES[int(match[2])])
                    yield Entry(
                        match[1], [(tag, value)], f"{path}, line {line}", UNKNOWN, split=split
                    )
                elif text.strip(",;"):
                    raise UserError(
                        f"{path}, line {line}: {quoted(text)} is not a name and 1, -1 or 0"
                    )
