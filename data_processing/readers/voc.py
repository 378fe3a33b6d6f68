"""Pascal VOC XML files. A class that is seen only as `difficult` is unknown."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from defusedxml import DefusedXmlException, ElementTree

from polytag.data_processing.readers.base import Entry, Glimpse, Reader, Tag
from polytag.data_processing.readers.listing import walk_files
from polytag.data_processing.readers.text import TextFile
from polytag.data_processing.records.examples import UNKNOWN
from polytag.support.errors import UserError, quoted
from polytag.support.limits import MAX_DOCUMENT_BYTES, MAX_NESTING

_DIFFICULT = {"": False, "0": False, "0.0": False, "false": False, "unspecified": False}
_DIFFICULT |= {"1": True, "1.0": True, "true": True}


def _parse(file: TextFile) -> Any:
    """The text layer decodes, since editors re-save files without changing their declaration."""
    if file.path.stat().st_size > MAX_DOCUMENT_BYTES:
        raise UserError(f"{file.path} is above the limit of {MAX_DOCUMENT_BYTES:,} bytes for XML")
    depth, element = 0, None
    try:
        with file.open() as stream:
            start = stream.read(4096)
            stream.seek(0)
            stream.read(len(start) - len(start.lstrip()))
            for event, element in ElementTree.iterparse(stream, ("start", "end")):
                depth += 1 if event == "start" else -1
                element.tag = element.tag.rpartition("}")[2].lower()
                if depth > MAX_NESTING:
                    raise UserError(f"{file.path} is nested deeper than the limit of {MAX_NESTING}")
    except (ElementTree.ParseError, DefusedXmlException, UnicodeError) as error:
        raise UserError(f"{file.path} is not usable XML: {error}") from None
    if element is None or element.tag != "annotation":
        raise UserError(f"{file.path} is not Pascal VOC: it lacks <annotation>")
    return element


class VocReader(Reader):
    @classmethod
    def claims(cls, glimpse: Glimpse) -> bool:
        if glimpse.path.is_dir():
            return any(walk_files(glimpse.path, [".xml"]))
        return glimpse.start.startswith("<")

    def _entry(self, path: Path) -> Entry:
        root = _parse(self.text(path))
        labels: dict[Tag, float] = {}
        for item in root.findall("object"):
            name = item.findtext("name", "").strip()
            flag = item.findtext("difficult", "").strip().lower()
            if not name:
                raise UserError(f"{path}: an <object> has no <name>")
            if flag not in _DIFFICULT:
                raise UserError(f"{path}: <difficult> must be 0 or 1, not {quoted(flag)}")
            labels[name] = max(labels.get(name, UNKNOWN), UNKNOWN if _DIFFICULT[flag] else 1.0)
        return Entry(
            root.findtext("filename", "").strip() or path.stem, [*labels.items()], str(path)
        )

    def entries(self) -> Iterator[Entry]:
        if not self.path.is_dir():
            yield self._entry(self.path)
            return
        for name in walk_files(self.path, [".xml"]):
            yield self._entry(self.path / name)
