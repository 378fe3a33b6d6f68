"""LabelMe's JSON files: the labels of the shapes, and the flags that are ticked."""

from collections.abc import Iterator
from pathlib import Path

from polytag.data_processing.readers.base import Entry, FormatProbe, Reader
from polytag.data_processing.readers.class_lists import Tag
from polytag.data_processing.readers.json_files import load_json
from polytag.data_processing.readers.per_image import PerImageFiles
from polytag.data_processing.readers.tables.table import as_text
from polytag.support.errors import UserError

_NO_CLASSES = ("__ignore__", "_background_")


class LabelMeReader(Reader):
    @classmethod
    def claims(cls, probe: FormatProbe) -> bool:
        first = next(iter(probe.inside_ending(".json")), probe)
        return '"shapes"' in first.start and first.document_keys.get("shapes") in (
            "list",
            "objects",
        )

    def _read(self, path: Path) -> tuple[str, dict[Tag, float]]:
        content = load_json(self.text(path))
        if not (isinstance(content, dict) and isinstance(content.get("shapes"), list)):
            raise UserError(f"{path} is not from LabelMe: it has no list of `shapes`")
        flags = content["flags"] if isinstance(content.get("flags"), dict) else {}
        labels: dict[Tag, float] = {name: float(on is True) for name, on in flags.items()}
        for shape in content["shapes"]:
            if not (isinstance(shape, dict) and (label := as_text(shape.get("label")))):
                raise UserError(f"{path}: a shape has no `label`")
            labels[label] = 1.0
        kept = {tag: value for tag, value in labels.items() if tag not in _NO_CLASSES}
        return as_text(content.get("imagePath")), kept

    def entries(self) -> Iterator[Entry]:
        files, renamed = PerImageFiles(self.path, (".json",), self.options), False
        for path, stem in files:
            stated, labels = self._read(path)
            name = files.choose(stem, stated)
            renamed |= Path(stem).name not in name
            yield Entry(name, [*labels.items()], str(path), near=files.near)
        for name in () if renamed else files.without_tags(usually=False):
            yield Entry(name, [], str(self.path), near=files.near)
