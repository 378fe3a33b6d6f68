"""Classes with their ids and parents, and how a tag finds its class."""

import collections
import functools
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from polytag.data_processing.records.labels import UNKNOWN

Tag = str | int  # A class by name or by index.
TagPath = tuple[str, ...]  # The names in a hierarchy, from its root down to a tag.
# Joiners are invisible too, but within a word they change emoji, and Persian and Indic script.
_INVISIBLE = re.compile("[\u00ad\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff]")


def _visible(name: str) -> str:
    if name.isascii():
        return name
    return unicodedata.normalize("NFC", _INVISIBLE.sub("", name)).strip("\u200c\u200d ")


def canonical(name: str) -> str:
    """One spelling for text that looks the same: accents composed, and spaces plain and single."""
    return " ".join(_visible(name).split())


def distinct(names: Sequence[str], tags: Sequence[str]) -> list[str]:
    """Repeated names get their tag (an id or an index) in brackets."""
    counts, taken, result = collections.Counter(names), set(names), []
    for name, tag in zip(names, tags, strict=True):
        if counts[name] > 1:
            while name in taken:
                name = f"{name} ({tag})"
            taken.add(name)
        result.append(name)
    return result


def ancestors(parents: Sequence[int], index: int) -> list[int]:
    """Returns those of a class, from its parent up. `parents` may be empty."""
    found = []
    while parents and (index := parents[index]) >= 0:
        found.append(index)
    return found


@dataclass
class ClassList:
    names: list[str]
    ids: list[str] = field(default_factory=list)  # Such as WordNet's; annotations may use them.
    parents: list[int] = field(default_factory=list)  # -1 for a root.
    named: bool = True
    renumbered: bool = False  # Classes were merged or dropped, so annotations' indices do not fit.
    one_of: list[list[int]] = field(default_factory=list)  # Groups that exclude each other.

    @classmethod
    def of_size(cls, count: int) -> "ClassList":
        return cls([str(index) for index in range(count)], named=False)

    @functools.cached_property
    def is_numbered(self) -> bool:
        """Whether numbers in annotations mean the ids, which start above 0 or have gaps."""
        return bool(self.ids) and not self.parents and all(map(str.isdecimal, self.ids))

    @functools.cached_property
    def _places(self) -> dict[str, int]:
        folded = [canonical(name).casefold() for name in self.names]
        counts = collections.Counter(folded)
        places = {name: index for index, name in enumerate(folded) if counts[name] == 1}
        for keys in (self.ids, map(canonical, self.names), self.names):
            places |= {key: index for index, key in enumerate(keys)}
        return places

    @functools.cached_property
    def _numbers(self) -> dict[int, int]:
        return {int(key): index for index, key in enumerate(self.ids)}

    def find(self, tag: Tag) -> int | None:
        """Text is tried as a name or an id, then as a name in any case, then as a number."""
        if isinstance(tag, str):
            found = self._places.get(tag, self._places.get(tag.casefold()))
            tag = re.sub(r"\.0+$", "", tag) if found is None and tag.endswith("0") else tag
            is_number = tag.isdecimal() and len(tag) < 19
            if found is not None or not is_number or any(n.isdecimal() for n in self.names[:50]):
                return found
        if self.is_numbered:
            return self._numbers.get(int(tag))
        if self.renumbered:
            return self._places.get(str(tag))
        return int(tag) if 0 <= int(tag) < len(self.names) else None

    def extended(self, added: list[str]) -> "ClassList":
        """Returns it with these further classes, which have no parents."""
        if not added:
            return self
        ids, parents = (
            self.ids and self.ids + added,
            self.parents and self.parents + [-1] * len(added),
        )
        return replace(self, names=self.names + added, ids=ids, parents=parents)

    def tag_at(self, index: int) -> Tag:
        """What an annotation would call the class at this place."""
        return self.names[index] if self.is_numbered else index

    def with_ancestors(self, labels: Mapping[int, float]) -> dict[int, float]:
        """A tag implies its ancestors with the same confidence; an unknown one leaves them open."""
        expanded = dict(labels)
        for index, value in labels.items():
            while value and (index := self.parents[index]) >= 0:
                if value != UNKNOWN:
                    expanded[index] = max(expanded.get(index, 0), value)
                else:
                    expanded.setdefault(index, UNKNOWN)
        return expanded


def plain_classes(names: Sequence[str], ids: Sequence[str] = ()) -> ClassList:
    tags = ids or [str(index) for index in range(len(names))]
    return ClassList(distinct([_visible(name) for name in names], tags), list(ids))


def numbered_classes(names: Mapping[int, str]) -> ClassList:
    """In the order of the numbers. Those below 0 mark what is to be ignored, and are no classes."""
    numbers = sorted(number for number in names if number >= 0)
    ids = [] if numbers == list(range(len(numbers))) else [str(number) for number in numbers]
    return plain_classes([names[number] for number in numbers], ids)


def names_of_paths(paths: Collection[TagPath]) -> dict[TagPath, str]:
    """A tag in a hierarchy has its own last name. Where several share that, each has its path."""
    counts = collections.Counter(path[-1].casefold() for path in paths)
    return {path: "/".join(path) if counts[path[-1].casefold()] > 1 else path[-1] for path in paths}
