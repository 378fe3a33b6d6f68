"""XML within the limits, without entities."""

from collections.abc import Iterator
from typing import Any

from defusedxml import DefusedXmlException, ElementTree

from polytag.data_processing.readers.text import TextFile
from polytag.support.errors import UserError
from polytag.support.limits import MAX_DOCUMENT_BYTES, MAX_NESTING


def elements(file: TextFile) -> Iterator[tuple[int, Any]]:
    """Each element as it ends, with its depth, and its tag in lower case. The root comes last.

    The text layer decodes, since editors re-save files without changing their declaration.
    """
    if file.path.stat().st_size > MAX_DOCUMENT_BYTES:
        raise UserError(f"{file.path} is above the limit of {MAX_DOCUMENT_BYTES:,} bytes for XML")
    depth = 0
    try:
        with file.open() as stream:
            start = stream.read(4096)
            stream.seek(0)
            stream.read(len(start) - len(start.lstrip()))
            for event, element in ElementTree.iterparse(stream, ("start", "end")):
                depth += 1 if event == "start" else -1
                if depth > MAX_NESTING:
                    raise UserError(f"{file.path} is nested deeper than the limit of {MAX_NESTING}")
                if event == "end":
                    element.tag = element.tag.rpartition("}")[2].lower()
                    yield depth, element
    except (ElementTree.ParseError, DefusedXmlException, UnicodeError) as error:
        raise UserError(f"{file.path} is not usable XML: {error}") from None
