"""Joins the flags of a fit with those that its folder remembers."""

import copy
import dataclasses
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from polytag.data_processing.conversion.tag_groups import NO_COLUMNS, stated_tags
from polytag.data_processing.sources.annotations import Annotations
from polytag.evaluation.operating_point import Target
from polytag.settings.command_flags import Stated
from polytag.settings.commands import FitOptions
from polytag.settings.config import Config
from polytag.support.archives import into_archives
from polytag.support.errors import UserError
from polytag.tagger.model.folder import TaggerFolder
from polytag.tagger.model.label_store import ADDED, CORRECTIONS, RENAME
from polytag.tagger.model.memory import PLACE_FLAGS, STORED, Memory, Source, as_place, shown

_FILES = (ADDED, RENAME, CORRECTIONS)  # Their flags are named as their changes are.
_OF_ANNOTATIONS = [
    item.name
    for item in dataclasses.fields(Annotations)
    if item.metadata and item.name not in (*_FILES, "dry_run", "workers")
]
_OF_CONFIG, _TARGET_FLAGS = ("loss", "head"), {"precision_target", "recall_target"}
_MAIN_SOURCES = ("labels", "tfds_name")  # One takes the place of the other.


@dataclass
class Request:
    """What a fit is to do, by its flags and its folder's memory together."""

    config: Config
    annotations: Annotations  # It names no file of `_FILES`, which are among the memory's sources.
    memory: Memory  # It becomes the new version's.
    target: Target | None
    before: Memory  # The current version's.
    version: int = 0  # The current one's number, or 0.
    is_fresh: bool = False
    is_labelled: bool = False  # It learns from the labelling page's decisions, among others.
    only_solves: bool = False  # It trains no head and no backbone, and so is quick.
    stated: frozenset[str] = frozenset()  # The flags that were given.
    rejected: list[tuple[str, str, str]] = field(default_factory=list)  # As in rejected.tsv.
    given_files: list[Source] = field(default_factory=list)
    recalled: list[str] = field(default_factory=list)  # As flags.
    changed: list[str] = field(default_factory=list)  # For the history, in words.

    @property
    def has_stored_labels(self) -> bool:
        """Says whether its labels are those that Python gave to an earlier fit."""
        return self.memory.flags.get("labels") == STORED and "labels" not in self.stated

    def check_version(self, folder: TaggerFolder) -> None:
        """Call it once the folder is held."""
        version = None if self.is_fresh else folder.read_version()
        if version and version.number != self.version:
            raise UserError(f"another run has just changed {folder.path}; run this one again")

    def with_files(self) -> Annotations:
        """Returns annotations that name all remembered files which are still there."""
        paths = {
            kind: [s.path for s in self.memory.of_kind(kind) if not is_gone(s.path)]
            for kind in _FILES
        }
        named: dict[str, Any] = paths | {RENAME: "".join(paths[RENAME])}
        return dataclasses.replace(self.annotations, **named)


def is_gone(path: str) -> bool:
    return path == STORED or bool(
        path and "://" not in path and not into_archives(Path(path)).exists()
    )


def as_flags(name: str, value: Any) -> list[str]:
    if isinstance(value, bool):
        return [f"--{name}" if value else f"--no{name}"]
    if value == STORED:
        return [f"the stored {name}"]
    values = value if isinstance(value, list) else [value]
    texts = (shown(each) if name in (*PLACE_FLAGS, *_FILES) else str(each) for each in values)
    return [f"--{name}={shlex.quote(text)}" for text in texts]


def target_flags(target: Target) -> str:
    return f"--{target.measure}_target={target.value:g}" + (" --per_tag" if target.per_tag else "")


def _given_flags(
    config: Config, annotations: Annotations, options: FitOptions, stated: Stated
) -> dict[str, Any]:
    """Returns them as they are remembered. None clears one."""
    values = {name: getattr(annotations, name) for name in _OF_ANNOTATIONS}
    values |= {name: as_place(values[name]) for name in PLACE_FLAGS}
    usual = {name: None for name, value in values.items() if value == getattr(Annotations, name)}
    values |= usual | {name: config.explicit().get(name) for name in _OF_CONFIG}
    values["missing_tags"] = options.missing_tags if "missing_tags" in stated.given else None
    given = {name: v for name, v in values.items() if name in stated.given | stated.cleared}
    if annotations.in_memory:
        given["labels"] = STORED
    if annotations.listed_classes:
        given["classes"] = STORED
    if any(given.get(name) for name in _MAIN_SOURCES):
        given = dict.fromkeys(_MAIN_SOURCES) | given
    return given


def _flags(kept: dict[str, Any], given: dict[str, Any], stated: Stated) -> dict[str, Any]:
    if kept.get("labels") == STORED and "images" not in kept and given.get("images"):
        given = {"labels": None} | given  # The stored labels are for images that had no files.
    if groups := given.get("one_of"):
        for text in set(groups) - {NO_COLUMNS}:
            stated_tags(text)
        earlier = [] if "one_of" in stated.cleared else kept.get("one_of", [])
        given = given | {"one_of": list(dict.fromkeys([*earlier, *groups]))}
    return {name: value for name, value in (kept | given).items() if value is not None}


def _add_files(request: Request, annotations: Annotations, stated: Stated) -> None:
    sources = request.memory.sources
    for kind in _FILES:
        value = getattr(annotations, kind)
        paths = [as_place(path) for path in ([value] if kind == RENAME else value) if path]
        if kind in stated.cleared and (cleared := request.memory.of_kind(kind)):
            sources[:] = [source for source in sources if source not in cleared]
            request.changed.append(f"--{kind} cleared")
        for source in request.memory.of_kind(kind):
            if kind == RENAME and paths:
                source.path = paths[0]
            elif source.path not in paths:
                request.recalled += as_flags(kind, source.path)
        for path in dict.fromkeys(paths):
            if not (own := [each for each in request.memory.of_kind(kind) if each.path == path]):
                sources += (own := [Source(kind, path)])
            request.given_files += own


def _target(request: Request, kept: Target | None, options: FitOptions, stated: Stated) -> None:
    request.target = options.target
    if not _TARGET_FLAGS & (stated.given | stated.cleared) and kept:
        request.target = kept._replace(per_tag=False) if "per_tag" in stated.given else kept
        request.recalled.append(target_flags(request.target))


def recall(
    config: Config, annotations: Annotations, options: FitOptions, stated: Stated
) -> Request:
    """Reads the folder's memory, and changes nothing there."""
    folder = TaggerFolder(config.model_dir)
    version = folder.read_version()
    before = version.memory if version else Memory()
    kept = Memory() if options.fresh else copy.deepcopy(before)
    given = _given_flags(config, annotations, options, stated)
    memory = dataclasses.replace(kept, flags=(flags := _flags(kept.flags, given, stated)))
    own = {name: flags.get(name, getattr(Annotations, name)) for name in _OF_ANNOTATIONS}
    own |= {name: "" for name, value in own.items() if value == STORED}
    joined = dataclasses.replace(annotations, **own, add_labels=(), rename="", corrections=())
    remembered = {name: flags[name] for name in _OF_CONFIG if name in flags}
    config = dataclasses.replace(config, **remembered, given=config.given.union(remembered))
    request = Request(config, joined, memory, None, before, version.number if version else 0)
    request.is_fresh, request.stated = options.fresh, frozenset(given)
    request.is_labelled = not options.fresh and folder.is_labelled()
    for name in flags:
        if name not in given or (name == "one_of" and name not in stated.cleared):
            request.recalled += as_flags(name, kept.flags.get(name, []))
    if options.fresh and folder.holds_a_fit():
        request.changed.append("--fresh")
    for name in dict.fromkeys([*kept.flags, *flags]):
        if flags.get(name) != kept.flags.get(name) and flags.get(name) != STORED:
            request.changed += (
                as_flags(name, flags[name]) if name in flags else [f"--{name} cleared"]
            )
    _add_files(request, annotations, stated)
    _target(request, None if options.fresh else folder.read_target(), options, stated)
    if request.target != folder.read_target():
        request.changed.append(target_flags(request.target) if request.target else "no target")
    return request
