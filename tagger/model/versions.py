"""A fit's versions: how a new one takes the current one's place, their list, and going back.

All files of a step are swapped in together, and the label store is only ever added to. So a kill
leaves the old version or the new one, each with its labels.
"""

import contextlib
import datetime
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from polytag.evaluation.operating_point import Target
from polytag.support.console import log
from polytag.support.errors import UserError
from polytag.support.files import existing_folder, link_or_copy, make_folder
from polytag.support.replacement import swap_in
from polytag.tagger.model.folder import BACKBONE, TaggerFolder
from polytag.tagger.model.label_store import LabelStore, now
from polytag.tagger.model.memory import Memory, VersionFile
from polytag.training.weights_file import read_notes

_EDITABLE = (".json", ".csv", ".tsv")  # An edit in place must not reach another version.


class Listed(NamedTuple):
    number: int
    path: Path
    time: datetime.datetime
    fit: dict[str, Any]  # The content of fit.json.
    tags: int
    target: Target | None
    changed: list[str]


def _carry(paths: Iterable[Path], source: Path, target: Path) -> None:
    for path in paths:
        make_folder((new := target / path.relative_to(source)).parent)
        (shutil.copy2 if path.suffix in _EDITABLE else link_or_copy)(path, new)


def _essence(folder: TaggerFolder, memory: Memory) -> tuple[object, ...] | None:
    """Two folders with the same essence hold the same model, and the same edits by hand."""
    try:
        editable = [p.exists() and p.read_bytes() for p in (folder.thresholds, folder.suspects)]
        digest = (folder.read_fit() or {})["digests"][folder.last.name]
        return digest, folder.read_description()["classes"], editable, memory.essence()
    except (UserError, OSError, KeyError):
        return None


def _remove_emptied(home: Path, gone: Iterable[Path]) -> None:
    """Removes the folders that held only these files. Any other is the user's."""
    inside = {folder for path in gone for folder in path.parents if home in folder.parents}
    for path in sorted(inside, reverse=True):
        with contextlib.suppress(OSError):
            path.rmdir()


def _swap(folder: TaggerFolder, new: TaggerFolder, changed: list[str], memory: Memory) -> None:
    """A version that differs in nothing takes the current one's number, and its place."""
    versions, going, own = folder.versions(), folder.files(), None
    with contextlib.suppress(UserError):
        own = folder.read_version()
    number, essence = max(versions, default=0) + 1, own and _essence(folder, own.memory)
    version = VersionFile(number, now(), changed, memory)
    if is_same := bool(own and essence and essence == _essence(new, memory)):
        assert own
        version = VersionFile(number - 1, own.time, own.changed, memory)
    elif folder.holds_a_fit():
        _carry(going, folder.path, new.previous)
        for older in (n for n, each in versions.items() if each.path == folder.previous):
            inside = [path for path in folder.previous.rglob("*") if not path.is_dir()]
            _carry(inside, folder.previous, new.path / f"{new.previous.name}-{older}")
            going += inside
    version.write(new.version, folder.path)
    try:
        swap_in([(folder.staging, going)], last=folder.description.name)
    finally:
        _remove_emptied(folder.path, going)
    if versions and not is_same:
        log.info("this is version %d; the one before it is in %s", number, folder.previous)


def _share_backbone(folder: TaggerFolder) -> None:
    """Copying a model folder parts the names of one file. This joins them again."""
    for other in folder.versions().values():
        with contextlib.suppress(OSError, UserError):
            digests = {read_notes(each.last).get(BACKBONE) for each in (folder, other)}
            if len(digests) == 1 and not other.backbone.samefile(folder.backbone):
                os.link(folder.backbone, aside := folder.work / folder.backbone.name)
                os.replace(aside, other.backbone)


@contextlib.contextmanager
def new_version(folder: TaggerFolder, changed: list[str], memory: Memory) -> Iterator[TaggerFolder]:
    """Gives an empty folder, whose files become the model. The old model goes to `previous`."""
    with folder.staging.held():
        yield (new := TaggerFolder(folder.staging.new))
        _swap(folder, new, changed, memory)
    _share_backbone(folder)


def _with_versions(model_dir: str) -> TaggerFolder:
    folder = TaggerFolder(existing_folder(model_dir, "the model folder"))
    if not folder.holds_a_fit():
        raise UserError(f"{model_dir} holds no model from `fit`, and only those have versions")
    return folder


def history(model_dir: str) -> list[Listed]:
    """Returns all versions, from the first to the current one."""
    found = []
    for number, each in TaggerFolder(_with_versions(model_dir).home).versions().items():
        time = datetime.datetime.fromtimestamp(each.fit.stat().st_mtime, datetime.timezone.utc)
        changed = ["an earlier release made it, which kept no record of changes"]
        if version := each.read_version():
            time, changed = datetime.datetime.fromisoformat(version.time), version.changed
        tags, fit = len(each.read_description()["classes"]["names"]), each.read_fit() or {}
        found.append(Listed(number, each.path, time, fit, tags, each.read_target(), changed))
    return found


def _wanted(versions: dict[int, TaggerFolder], number: int | None, path: Path) -> int:
    *earlier, current = versions
    if not earlier:
        raise UserError(f"{path} has only one version")
    if number == current:
        raise UserError(f"version {number} is the current one already")
    if number is not None and number not in versions:
        raise UserError(f"{path} has no version {number}, only {', '.join(map(str, versions))}")
    return number or earlier[-1]


def _memory_for(folder: TaggerFolder, wanted: TaggerFolder) -> Memory:
    """Returns what a version remembers, once its files and its labels are known to be sound."""
    wanted.read_description()
    wanted.load_weights()
    memory = version.memory if (version := wanted.read_version()) else Memory()
    if memory.changes():
        with LabelStore.opened(folder.path) as store:
            store.verify(memory.store, memory.changes())
    return memory


def revert(model_dir: str, number: int | None = None) -> tuple[int, int | None]:
    """Makes a copy of a version the current one: by default, of the one before it.

    Returns the numbers of that version and of its copy, which is None if nothing has changed.
    """
    with (folder := _with_versions(model_dir)).held():
        number = _wanted(versions := folder.versions(), number, folder.path)
        memory = _memory_for(folder, wanted := versions[number])
        with contextlib.suppress(UserError):
            if (current := folder.read_version()) and current.memory.store == memory.store:
                memory.leave_out(current.memory)
        with new_version(folder, [f"reverted to version {number}"], memory) as new:
            _carry(wanted.files(), wanted.path, new.path)
        latest = max(folder.versions())
        return number, None if latest in versions else latest
