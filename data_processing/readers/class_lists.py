"""Class lists and hierarchies."""

import collections
import functools
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from polytag.data_processing.records.examples import UNKNOWN


def canonical(name: str) -> str:
    """One spelling for text that looks the same: macOS decomposes accents, most editors do not."""
    return name if name.isascii() else unicodedata.normalize("NFC", name)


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


@dataclass
class ClassList:
    names: list[str]
    ids: list[str] = field(default_factory=list)  # Such as WordNet's; annotations may use them.
    parents: list[int] = field(default_factory=list)  # -1 for a root.
    named: bool = True

    @classmethod
    def of_size(cls, count: int) -> "ClassList":
        return cls([str(index) for index in range(count)], named=False)

    @functools.cached_property
    def _places(self) -> dict[str, int]:
        folded = collections.Counter(name.casefold() for name in self.names)
        places = {n.casefold(): i for i, n in enumerate(self.names) if folded[n.casefold()] == 1}
        for keys in (self.ids, self.names):
            places |= {key: index for index, key in enumerate(keys)}
        return places

    def find(self, tag: str | int) -> int | None:
        """Text is tried as a name or an id, then as a name in any case, then as an index."""
        if isinstance(tag, str):
            found = self._places.get(tag, self._places.get(tag.casefold()))
            if (
                found is not None
                or not tag.isdecimal()
                or any(n.isdecimal() for n in self.names[:50])
            ):
                return found
        return int(tag) if 0 <= int(tag) < len(self.names) else None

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
