"""The three lists in which photo managers keep keywords, and how each spells one."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from polytag.data_processing.keywords.xmp import Property, Xmp
from polytag.data_processing.readers.class_lists import TagPath, canonical

GUESS_ROOT = "polytag"  # Guesses are keywords below this one, which no program loses sight of.
# Below these, programs keep notes of their own.
_NOT_THE_USERS = (GUESS_ROOT, "darktable", "_digikam_internal_tags_")
# Neither hierarchy can escape its separator, so within a name a sign like it stands in.
_STAND_INS = {"|": "\u00a6", "/": "\u2215"}
_PLAIN = str.maketrans({stand_in: mark for mark, stand_in in _STAND_INS.items()})
_NOT_IN_XML = re.compile("[\0-\x1f\ud800-\udfff\ufffe\uffff]")


def plain_name(name: str) -> str:
    return canonical(_NOT_IN_XML.sub(" ", name).translate(_PLAIN))


def folded(path: TagPath) -> TagPath:
    """Photo managers take `Dog` and `dog` for one keyword."""
    return tuple(map(str.casefold, path))


@dataclass(frozen=True)
class Field:
    xmp: Property
    separator: str = ""  # A flat list has none.

    def path(self, text: str) -> TagPath:
        names = text.split(self.separator) if self.separator else [text]
        return tuple(filter(None, map(plain_name, names)))

    def text(self, path: TagPath) -> str:
        if not (mark := self.separator):
            return path[-1]
        return mark.join(name.replace(mark, _STAND_INS[mark]) for name in path)


FLAT = Field(Property("dc", "http://purl.org/dc/elements/1.1/", "subject"))
LIGHTROOM = Field(Property("lr", "http://ns.adobe.com/lightroom/1.0/", "hierarchicalSubject"), "|")
DIGIKAM = Field(Property("digiKam", "http://www.digikam.org/ns/1.0/", "TagsList", "Seq"), "/")
FIELDS = (FLAT, LIGHTROOM, DIGIKAM)
# Windows has spelt its namespace in both ways.
_OF_WINDOWS = [
    Field(
        Property("MicrosoftPhoto", f"http://ns.microsoft.com/photo/1.0{end}", "LastKeywordXMP"), "/"
    )
    for end in ("/", "")
]
Lists = Mapping[Field, list[str]]


def lists_in(xmp: Xmp) -> dict[Field, list[str]]:
    return {field: xmp.values(field.xmp) for field in (*FIELDS, *_OF_WINDOWS)}


def is_a_guess(path: TagPath) -> bool:
    return folded(path[:1]) == (GUESS_ROOT,)


def names_in(paths: Iterable[TagPath]) -> set[str]:
    return {name for path in paths for name in folded(path)}


def own_keywords(lists: Lists) -> list[TagPath]:
    """Returns the user's keywords in one file. Its flat list repeats the names of its paths."""
    flat = [path for text in lists.get(FLAT, ()) if (path := FLAT.path(text))]
    known = {*flat, *(LIGHTROOM.path(text)[-1:] for text in lists.get(LIGHTROOM, ()))}
    paths = []
    for field, texts in lists.items():
        for text in texts if field.separator else ():
            # Written without a stand-in, "AC/DC" is one name only if the other lists say so.
            whole, steps = FLAT.path(text), field.path(text)
            paths.append(whole if whole in known and steps[-1:] not in known else steps)
    repeated = names_in(paths)
    paths += [path for path in flat if path[0].casefold() not in repeated]
    return list(dict.fromkeys(p for p in paths if p and p[0].casefold() not in _NOT_THE_USERS))
