"""The tags that the annotations use, and the classes that they make or mean."""

import collections
from collections.abc import Iterable

from polytag.data_processing.readers.base import Entry
from polytag.data_processing.readers.class_lists import ClassList, Tag, canonical
from polytag.data_processing.records.labels import POSITIVE_FROM
from polytag.support.console import log
from polytag.support.errors import UserError, quoted
from polytag.support.limits import MAX_CLASSES


def in_order(names: Iterable[str]) -> list[str]:
    """Sorts the names of classes. Numbers come first, by their value."""
    return sorted(
        names, key=lambda name: (0, len(name), name) if name.isdecimal() else (1, 0, name)
    )


class TagCensus:
    def __init__(self) -> None:
        self.first_uses: dict[Tag, str] = {}  # Each tag, and its place.
        self.positives: dict[Tag, int] = collections.defaultdict(int)

    def count(self, labels: list[tuple[Tag, float]]) -> None:
        for tag in {tag for tag, value in labels if value >= POSITIVE_FROM}:
            self.positives[tag] += 1

    def spelt(self, entry: Entry) -> list[tuple[Tag, float]]:
        """Its labels with each tag in its one spelling. A tag of invisible characters is none."""
        tags = self.first_uses
        for tag, _ in entry.labels:
            if tag not in tags:
                break
        else:
            return entry.labels
        spelt = ((canonical(t) if isinstance(t, str) else t, value) for t, value in entry.labels)
        labels = [(tag, value) for tag, value in spelt if tag != ""]
        tags |= {tag: entry.where for tag, _ in labels if tag not in tags}
        if len(tags) > MAX_CLASSES:
            raise UserError(f"{entry.where}: above the limit of {MAX_CLASSES:,} classes")
        return labels

    def own_classes(self) -> ClassList:
        """The classes that the tags make, when nothing else lists them."""
        names = sorted(tag for tag in self.first_uses if isinstance(tag, str))
        if not names:
            highest = max((int(tag) for tag in self.first_uses), default=-1)
            if highest >= MAX_CLASSES:
                raise UserError(
                    f"{self.first_uses[highest]}: above the limit of {MAX_CLASSES:,} classes"
                )
            return ClassList.of_size(highest + 1)
        if len(names) < len(self.first_uses):
            index = next(tag for tag in self.first_uses if isinstance(tag, int))
            raise UserError(
                f"{self.first_uses[index]}: class indices beside class names need --classes"
            )
        spellings: dict[str, str] = {}
        for name in names:
            if (other := spellings.setdefault(name.casefold(), name)) != name:
                log.warning(
                    "%s: %r and %r are kept as two classes", self.first_uses[name], name, other
                )
        return ClassList(in_order(names))

    def indices(self, classes: ClassList, origin: str) -> dict[Tag, int]:
        found = {}
        for tag, where in self.first_uses.items():
            index = classes.find(tag)
            if index is None:
                ids = f", whose ids begin at {classes.ids[0]}" if classes.is_numbered else ""
                raise UserError(
                    f"{where}: class {quoted(tag)} is not among the {len(classes.names)} "
                    f"classes of {origin}{ids}"
                )
            found[tag] = index
        return found
