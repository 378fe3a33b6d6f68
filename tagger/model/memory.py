"""version.json: a version's number, what changed in it, and what it remembers for the next fit."""

import dataclasses
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from polytag.data_processing.images.pixel_range import checked_range
from polytag.data_processing.images.small_copy import CopySettings
from polytag.support.errors import DamagedError
from polytag.support.json_formats import JsonFormat
from polytag.tagger.model.label_store import ANNOTATIONS, COLLECTION

# It stands for the path of labels or classes that Python gave, and that only the store has.
STORED = "<stored>"
PLACE_FLAGS = ("images", "labels", "classes", "tfds_data_dir")
_SOURCE = {"kind": str, "path": str, "changes": [int]}
_MEMORY = {
    "flags": dict,
    "sources": [_SOURCE],
    "left_out": [int],
    "store": str,
    "library": str,
    "copies": list,
    "expands": bool,
}
VERSION = JsonFormat(
    "a version's description",
    version=1,
    schema={"number": int, "time": str, "changed": [str], "folder": str, "memory": _MEMORY},
    editable=False,
)


def is_local(path: str) -> bool:
    return bool(path) and path != STORED and "://" not in path


def as_place(path: str) -> str:
    """Returns a path that does not depend on the working folder. A last link is not followed."""
    if not is_local(path):
        return path
    folder, name = os.path.split(os.path.abspath(os.path.expanduser(path)))
    return os.path.join(os.path.realpath(folder), name)


def shown(path: str) -> str:
    """Returns a place as short as the working folder allows."""
    is_below = is_local(path) and Path(path).is_relative_to(Path.cwd())
    return os.path.relpath(path) if is_below else path


@dataclass
class Source:
    kind: str  # That of its changes in the label store.
    path: str
    changes: list[int] = field(default_factory=list)


@dataclass
class Memory:
    flags: dict[str, Any] = field(default_factory=dict)  # Those that are not among the `sources`.
    sources: list[Source] = field(default_factory=list)
    left_out: list[int] = field(default_factory=list)  # Changes that were reverted or cleared.
    store: str = ""  # The label store's token.
    library: str = ""  # What the store calls `--images`, wherever it has moved since.
    copies: CopySettings = field(default_factory=CopySettings)
    expands: bool = False  # Each image gets the ancestors of its tags.
    lacks_tags: bool = False  # The annotations are of a kind that lists only some tags.
    takes_one_label: bool = False  # Its `--loss` is for one label an image.

    def of_kind(self, kind: str) -> list[Source]:
        return [source for source in self.sources if source.kind == kind]

    def changes(self, *kinds: str) -> list[int]:
        """Returns those of these kinds, or else all, from the earliest to the latest."""
        sources = (source for source in self.sources if source.kind in kinds or not kinds)
        return sorted(change for source in sources for change in source.changes)

    @property
    def missing_tags(self) -> bool:
        """Says whether a tag that a photo does not list may still apply."""
        return bool(self.flags.get("missing_tags", self.lacks_tags))

    @property
    def has_photos(self) -> bool:
        """Says whether the label store has them, and not only records or nothing."""
        return bool(self.changes(ANNOTATIONS, COLLECTION))

    def essence(self) -> object:
        """Returns what decides the labels, wherever the files lie."""
        return self.changes(), {k: v for k, v in self.flags.items() if k not in PLACE_FLAGS}

    def leave_out(self, other: "Memory") -> None:
        """Keeps those of the other's changes that it lacks from coming back unasked."""
        self.left_out = sorted({*self.left_out, *other.changes()} - set(self.changes()))

    def move(self, old: str, new: str) -> None:
        """Takes the model folder's places. A file that has moved along with it is followed."""

        def moved(path: str) -> str:
            if not is_local(path):
                return path
            along = os.path.normpath(os.path.join(new, os.path.relpath(path, old)))
            return along if os.path.exists(along) or not os.path.exists(path) else path

        self.flags |= {name: moved(self.flags[name]) for name in PLACE_FLAGS if name in self.flags}
        for source in self.sources:
            source.path = moved(source.path)


@dataclass
class VersionFile:
    number: int
    time: str
    changed: list[str]
    memory: Memory

    def write(self, path: Path, home: Path) -> None:
        VERSION.write(path, dataclasses.asdict(self) | {"folder": os.path.realpath(home)})

    @classmethod
    def read(cls, path: Path, home: Path) -> "VersionFile":
        content = VERSION.read(path, remedy := "restore it, or delete it and give all flags again")
        try:
            memory = Memory(**content["memory"])
            memory.sources = [Source(**each) for each in content["memory"]["sources"]]
            side, max_side, pixel_range = memory.copies
            memory.copies = CopySettings(side, max_side, checked_range(pixel_range))
        except (TypeError, ValueError) as error:
            raise DamagedError(path, error, remedy) from None
        if content["folder"] != (here := os.path.realpath(home)):
            memory.move(content["folder"], here)
        return cls(content["number"], content["time"], content["changed"], memory)
