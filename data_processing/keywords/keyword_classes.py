"""From a library's keywords to classes, and from a model's classes back to keywords."""

import collections
from collections.abc import Iterable, Sequence

from polytag.data_processing.keywords.fields import folded, plain_name
from polytag.data_processing.readers.class_lists import (
    ClassList,
    TagPath,
    ancestors,
    names_of_paths,
    plain_classes,
)


class KeywordClasses:
    """Each keyword is a class, and so is each above it. A flat one joins its only namesake."""

    def __init__(self, keywords: Iterable[TagPath]) -> None:
        counts = collections.Counter(p[:end] for p in keywords for end in range(1, len(p) + 1))
        spelt: dict[TagPath, TagPath] = {(): ()}  # In the letter case that most photos have.
        for path in sorted(counts, key=lambda path: (len(path), -counts[path], path)):
            spelt.setdefault(folded(path), (*spelt[folded(path[:-1])], path[-1]))
        del spelt[()]
        below, roots = collections.defaultdict(list), {path[0] for path in spelt if path[1:]}
        for path in (path for path in spelt if path[1:] and path[-1] not in roots):
            below[path[-1:]].append(path)
        self._joins = {name: paths[0] for name, paths in below.items() if len(paths) == 1}
        kept = sorted(path for path in spelt if path not in self._joins)
        names = list(names_of_paths([spelt[path] for path in kept]).values())
        self._places = {path: place for place, path in enumerate(kept)}
        parents = [self._places.get(path[:-1], -1) for path in kept] if roots else []
        self.classes = ClassList(plain_classes(names).names, parents=parents)

    def names(self, keyword: TagPath) -> list[str]:
        """Returns its class and then those above it, or nothing if no photo has the keyword."""
        path = folded(keyword)
        place = self._places.get(self._joins.get(path, path), self._places.get(path[-1:]))
        places = [] if place is None else [place, *ancestors(self.classes.parents, place)]
        return [self.classes.names[each] for each in places]


def as_keywords(names: Sequence[str], parents: Sequence[int]) -> dict[str, TagPath]:
    """Returns each class's keyword. It undoes `names_of_paths`."""
    found = {}
    for index, name in enumerate(names):
        path: list[str] = []
        for each in reversed([index, *ancestors(parents, index)]):
            own = names[each].removeprefix("/".join([*path, ""]))
            path += filter(None, [plain_name(own)])
        found[name] = tuple(path)
    return found
