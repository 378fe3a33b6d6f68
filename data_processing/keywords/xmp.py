"""The lists of text in an XMP document. Changing one keeps everything else in the document."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from lxml import etree

from polytag.support.limits import MAX_DOCUMENT_BYTES

_RDF = "{http://www.w3.org/1999/02/22-rdf-syntax-ns#}"
_TOOLKIT, _OURS = "{adobe:ns:meta/}xmptk", "polytag"
_EMPTY = f"""<x:xmpmeta xmlns:x="adobe:ns:meta/" x:xmptk="{_OURS}">
 <rdf:RDF xmlns:rdf="{_RDF[1:-1]}">
  <rdf:Description rdf:about="">
  </rdf:Description>
 </rdf:RDF>
</x:xmpmeta>
""".encode()


class BadXmp(ValueError):
    """The reason why a document cannot be used."""


class Property(NamedTuple):
    prefix: str
    namespace: str
    name: str
    container: str = "Bag"

    @property
    def tag(self) -> str:
        return f"{{{self.namespace}}}{self.name}"


def _append(parent: Any, tag: str, namespaces: dict[str, str] | None = None) -> Any:
    """Adds an element on a line of its own."""
    indent = "\n" + " " * sum(1 for _ in parent.iterancestors())
    if len(parent):
        parent[-1].tail = indent + " "
    else:
        parent.text = indent + " "
    (element := etree.SubElement(parent, tag, nsmap=namespaces)).tail = indent
    return element


def _remove(element: Any) -> None:
    parent, before = element.getparent(), element.getprevious()
    if before is None:
        parent.text = element.tail
    else:
        before.tail = element.tail
    parent.remove(element)


def _text(item: Any) -> str:
    """A value with qualifiers lies one level further down."""
    value = item.findtext(f".//{_RDF}value") if len(item) else None
    return (value or item.text or "").strip()


class Xmp:
    """Without `data`, it is a new and empty document. Raises BadXmp."""

    def __init__(self, data: bytes = _EMPTY) -> None:
        if len(data) > MAX_DOCUMENT_BYTES:
            raise BadXmp(f"it is above the limit of {MAX_DOCUMENT_BYTES:,} bytes for XML")
        # Programs pad a packet with spaces or zeros, which in UTF-16 also belong to its last sign.
        data = data if b"\0" in data[:4] else data.strip(b"\0 \t\r\n")
        parser = etree.XMLParser(resolve_entities=False, no_network=True, strip_cdata=False)
        try:
            self._tree = etree.fromstring(data, parser).getroottree()
        except etree.XMLSyntaxError as error:
            raise BadXmp(f"it is not XML ({error.msg})") from None
        if self._tree.docinfo.doctype:
            raise BadXmp("it declares a document type, which XMP does not allow")
        if (rdf := next(self._tree.iter(f"{_RDF}RDF"), None)) is None:
            raise BadXmp("it is not XMP")
        self._rdf, self._is_declared = rdf, b"<?xml" in data[:8]

    def _items(self, wanted: Property) -> Iterator[Any]:
        for element in self._rdf.iterfind(f"*/{wanted.tag}"):
            yield from element.iter(f"{_RDF}li") if len(element) else [element]

    def values(self, wanted: Property) -> list[str]:
        """Some programs write a single value without a list, or as an attribute."""
        found = [each.get(wanted.tag, "").strip() for each in self._rdf.iterfind("*")]
        return [text for text in (*found, *map(_text, self._items(wanted))) if text]

    def _list(self, wanted: Property) -> Any:
        """Returns the property's list, which takes the place of any single value."""
        if (found := self._rdf.find(f"*/{wanted.tag}/{_RDF}*")) is not None:
            return found
        self._clear(wanted)
        if (about := self._rdf.find(f"{_RDF}Description")) is None:
            (about := _append(self._rdf, f"{_RDF}Description")).set(f"{_RDF}about", "")
        is_known = wanted.namespace in about.nsmap.values()
        element = _append(
            about, wanted.tag, None if is_known else {wanted.prefix: wanted.namespace}
        )
        return _append(element, _RDF + wanted.container)

    def _clear(self, wanted: Property) -> None:
        for element in self._rdf.findall(f"*/{wanted.tag}"):
            _remove(element)
        for about in self._rdf.iterfind("*"):
            about.attrib.pop(wanted.tag, None)

    def set_values(self, wanted: Property, values: Sequence[str]) -> None:
        """Items that stay keep their place and their attributes."""
        if sorted(self.values(wanted)) == sorted(values):
            return
        if not values:
            self._clear(wanted)
            return
        items, waiting = self._list(wanted), list(values)
        for item in list(self._items(wanted)):
            if (text := _text(item)) in waiting:
                waiting.remove(text)
            else:
                _remove(item)
        for text in waiting:
            _append(items, f"{_RDF}li").text = text

    def is_ours_and_empty(self) -> bool:
        """Says whether polytag made it, and it has nothing in it."""
        has_content = any(len(each) or len(each.attrib) > 1 for each in self._rdf)
        return self._tree.getroot().get(_TOOLKIT) == _OURS and not has_content

    def encoded(self) -> bytes:
        data = etree.tostring(self._tree, encoding="UTF-8", xml_declaration=self._is_declared)
        return data + b"\n"
