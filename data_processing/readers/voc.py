"""Pascal VOC XML files. A class that is seen only as `difficult` is unknown."""

from collections.abc import Iterator
from pathlib import Path

from polytag.data_processing.readers.base import Entry, FormatProbe, Reader
from polytag.data_processing.readers.class_lists import Tag
from polytag.data_processing.readers.cvat import CvatReader
from polytag.data_processing.readers.per_image import PerImageFiles
from polytag.data_processing.readers.xml_files import elements
from polytag.data_processing.records.labels import UNKNOWN
from polytag.support.errors import UserError, quoted

_DIFFICULT = {"": False, "0": False, "0.0": False, "false": False, "unspecified": False}
_DIFFICULT |= {"1": True, "1.0": True, "true": True}


class VocReader(Reader):
    @classmethod
    def claims(cls, probe: FormatProbe) -> bool:
        first = next(iter(probe.inside_ending(".xml")), None)
        return not CvatReader.claims(first) if first else probe.start.startswith("<")

    def _read(self, path: Path) -> tuple[str, dict[Tag, float]]:
        *_, (_, root) = elements(self.text(path))
        if root.tag != "annotation":
            raise UserError(f"{path} is not Pascal VOC: it lacks <annotation>")
        labels: dict[Tag, float] = {}
        for item in root.findall("object"):
            name = item.findtext("name", "").strip()
            flag = item.findtext("difficult", "").strip().lower()
            if not name:
                raise UserError(f"{path}: an <object> has no <name>")
            if flag not in _DIFFICULT:
                raise UserError(f"{path}: <difficult> must be 0 or 1, not {quoted(flag)}")
            if item.findtext("deleted", "").strip() != "1":  # As LabelMe's website marks them.
                value = UNKNOWN if _DIFFICULT[flag] else 1.0
                labels[name] = max(labels.get(name, UNKNOWN), value)
        return root.findtext("filename", "").strip(), labels

    def entries(self) -> Iterator[Entry]:
        files = PerImageFiles(self.path, (".xml",), self.options)
        for path, stem in files:
            stated, labels = self._read(path)
            yield Entry(files.choose(stem, stated), [*labels.items()], str(path), near=files.near)
