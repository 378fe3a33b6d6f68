"""Classes that are renamed, merged or dropped, and what that makes of an image's labels."""

import collections
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from polytag.data_processing.readers.class_lists import ClassList, ancestors
from polytag.data_processing.records.labels import UNKNOWN

DROPPED = -1


@dataclass(frozen=True)
class ClassChange:
    classes: ClassList  # The new ones.
    places: list[int]  # The new index of each old class, or DROPPED.

    @functools.cached_property
    def members(self) -> dict[int, list[int]]:
        """The old classes of each new one."""
        found = collections.defaultdict(list)
        for old, new in enumerate(self.places):
            found[new].append(old)
        return dict(found)

    def labels(self, old: Mapping[int, float], unlisted: float) -> dict[int, float]:
        """A merged tag is there if any part is, and absent only if all parts are known to be."""
        new = {}
        for place in {self.places[index] for index in old} - {DROPPED}:
            values = [old.get(member, unlisted) for member in self.members[place]]
            new[place] = max(values) if max(values) > 0 or UNKNOWN not in values else UNKNOWN
        return new


def with_names(old: ClassList, names: Sequence[str]) -> ClassChange:
    """`names` has the new name of each class, or "". A merged class stands at its first part."""
    index = {name: place for place, name in enumerate(dict.fromkeys(filter(None, names)))}
    places = [index.get(name, DROPPED) for name in names]
    if list(names) == old.names:
        return ClassChange(old, places)
    moved = old.renumbered or places != list(range(len(places)))
    change = ClassChange(new := ClassList(list(index), renumbered=moved), places)
    for members in (change.members[place] for place in range(len(index))):
        if old.ids:
            new.ids.append(old.ids[members[0]])
        if old.parents:  # Those of the part nearest to a root, or merging could close a cycle.
            above = min((ancestors(old.parents, member) for member in members), key=len)
            new.parents.append(next((places[at] for at in above if places[at] != DROPPED), -1))
    return change
