"""An XMP sidecar with polytag's guesses in it.

A guess stands in all three lists, below the keyword `polytag`. Lists of polytag's own remember what
it wrote. So a guess that is missing from any of the three has been deleted, by whichever program.

A list in a sidecar hides the photo's own keywords from some programs. So where the guesses start a
list, it also gets copies of those, which go again with the guesses.
"""

import contextlib
import os
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from polytag.data_processing.keywords.fields import (
    FIELDS,
    FLAT,
    GUESS_ROOT,
    LIGHTROOM,
    Field,
    folded,
    is_a_guess,
    lists_in,
    names_in,
    own_keywords,
)
from polytag.data_processing.keywords.xmp import BadXmp, Property, Xmp
from polytag.data_processing.readers.class_lists import TagPath
from polytag.support.files import atomic_open
from polytag.support.limits import MAX_DOCUMENT_BYTES

_NAMESPACE = "urn:polytag:xmp:1/"
_GUESSED, _DELETED = (Property("polytag", _NAMESPACE, name) for name in ("Guessed", "Deleted"))
_OF_DARKTABLE = Property("darktable", "http://darktable.sf.net/", "xmp_version")
_COPIED = {
    field: Property("polytag", _NAMESPACE, f"CopiedTo{field.xmp.prefix.title()}")
    for field in FIELDS
}


def _read(path: Path) -> bytes | None:
    if not path.exists():
        return None
    if not path.is_file():
        raise BadXmp("it is not a regular file")
    with path.open("rb") as stream:
        return stream.read(MAX_DOCUMENT_BYTES + 1)


class Sidecar:
    """The file need not exist. Raises BadXmp and OSError."""

    def __init__(self, path: Path) -> None:
        self.path, self._data = path, _read(path)
        self._xmp = Xmp() if self._data is None else Xmp(self._data)
        self._lists, self.guessed = lists_in(self._xmp), self._paths(_GUESSED)
        self._listed = {f: {folded(f.path(text)) for text in self._lists[f]} for f in FIELDS}
        gone = [path for path in self.guessed if not self._is_listed(path)]
        gone = [] if self._is_stale() else gone
        self.deleted = list(dict.fromkeys(self._paths(_DELETED) + gone))
        self._own = self._without_guesses()
        for field in FIELDS:  # Once the user has added to a list, the copies in it are theirs too.
            if set(self._own[field]) <= set(self._xmp.values(_COPIED[field])):
                self._own[field] = []
        self.keywords = own_keywords(self._own)

    def _paths(self, kind: Property) -> list[TagPath]:
        return list(filter(None, map(LIGHTROOM.path, self._xmp.values(kind))))

    def _is_listed(self, guess: TagPath) -> bool:
        texts = ((field, field.text((GUESS_ROOT, *guess))) for field in FIELDS)
        return all(folded(field.path(text)) in self._listed[field] for field, text in texts)

    def _is_stale(self) -> bool:
        """darktable writes its own list over the guesses, even if it has not read them.

        That list then lacks the keyword `polytag` itself, or has an earlier run's guesses.
        """
        expected = {folded((GUESS_ROOT, *path)) for path in self.guessed}
        found = set(filter(is_a_guess, self._listed[LIGHTROOM]))
        return bool(self._xmp.values(_OF_DARKTABLE)) and found - expected != {(GUESS_ROOT,)}

    def _without_guesses(self) -> dict[Field, list[str]]:
        """In the flat list, a guess is its last name, and some programs add those above it."""
        lists, guesses, others = {}, list(self.guessed), list[TagPath]()
        for field in (field for field in self._lists if field.separator):
            paths = {text: field.path(text) for text in self._lists[field]}
            lists[field] = [text for text in self._lists[field] if not is_a_guess(paths[text])]
            guesses += [path[1:] for path in paths.values() if is_a_guess(path)]
            others += [paths[text] for text in lists[field]]
        has_all_names = bool(guesses) and (GUESS_ROOT,) in self._listed[FLAT]
        ours = names_in((GUESS_ROOT, *path) if has_all_names else path[-1:] for path in guesses)
        ours -= names_in(others)
        lists[FLAT] = []
        for text in self._lists[FLAT]:
            if (name := "".join(folded(FLAT.path(text)))) in ours:
                ours.remove(name)  # A second one is the user's.
            else:
                lists[FLAT].append(text)
        return lists

    def _fill(self, field: Field, guesses: Sequence[TagPath], keywords: Iterable[TagPath]) -> None:
        own, earlier = self._own[field], self._xmp.values(_COPIED[field])
        copies = list(dict.fromkeys(map(field.text, keywords))) if guesses and not own else []
        # A copy that the user has deleted is remembered, and not made again.
        values = own + [
            text for text in copies if text in self._lists[field] or text not in earlier
        ]
        for text in (field.text((GUESS_ROOT, *path)) for path in guesses):
            values += [text] * (text.casefold() not in map(str.casefold, values))
        values += [GUESS_ROOT] if guesses and field == LIGHTROOM else []
        self._xmp.set_values(field.xmp, values)
        self._xmp.set_values(_COPIED[field], copies)

    def _save(self, data: bytes | None) -> None:
        """A link stays a link, and a file keeps its permissions and its owner."""
        target = Path(os.path.realpath(self.path))
        if self._data is not None and not target.stat().st_mode & 0o222:
            raise BadXmp("it is write-protected")
        with contextlib.ExitStack() as stack:
            if data is not None:
                stream = stack.enter_context(atomic_open(target, "wb"))
                stream.write(data)
                with contextlib.suppress(OSError):  # It is new, or the disk has no permissions.
                    shutil.copymode(target, stream.name)
                    if hasattr(os, "chown"):
                        os.chown(stream.name, target.stat().st_uid, target.stat().st_gid)
            if _read(target) != self._data:
                raise BadXmp("another program has just changed it")
            if data is None:
                target.unlink()

    def update(
        self, guesses: Sequence[TagPath], deleted: Sequence[TagPath], keywords: Sequence[TagPath]
    ) -> bool:
        """Replaces the guesses, and says whether the file changed. `keywords` are the user's."""
        before = self._xmp.encoded()
        for field in FIELDS:
            self._fill(field, guesses, keywords)
        self._xmp.set_values(_GUESSED, list(map(LIGHTROOM.text, guesses)))
        if guesses or self._data is not None:
            self._xmp.set_values(_DELETED, list(map(LIGHTROOM.text, deleted)))
        if (after := self._xmp.encoded()) != before:
            self._save(None if self._xmp.is_ours_and_empty() else after)
        return after != before
