"""One run of `polytag label`: it opens the folder, starts the long work, and tells its state."""

import contextlib
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from polytag.data_processing.sources.annotations import Annotations
from polytag.evaluation.tag_quality import FEWEST_OF_EACH, Quality
from polytag.settings.commands import LabelOptions
from polytag.settings.config import Config
from polytag.support.errors import UserError
from polytag.support.files import make_folder
from polytag.tagger.label.actions import Action, Actions, in_words, present_memory, tag_name
from polytag.tagger.label.background import Background
from polytag.tagger.label.collection import Collection
from polytag.tagger.label.label_matrix import check_tag_count
from polytag.tagger.label.learner import Snapshot
from polytag.tagger.label.scanning import Scanner
from polytag.tagger.label.views import Views
from polytag.tagger.model.decisions import ADD
from polytag.tagger.model.folder import TaggerFolder
from polytag.tagger.model.label_store import STORE_FILE, Change, LabelStore
from polytag.tagger.model.label_table import export_labels
from polytag.tagger.model.memory import Memory
from polytag.tagger.model.small_copies import Packs

_GRADES = ((0.9, "Very good"), (0.75, "Good"), (0.5, "Fair"), (0.0, "Weak"))
_PROBLEMS_SHOWN, _SECONDS_TO_STOP = 50, 3


def _verdict(quality: Quality | None, yes: int, no: int, is_complete: bool) -> dict[str, Any]:
    """Returns a tag's quality, if it is known well enough, and advice in a sentence."""
    if not (quality and quality.is_clear):
        lacking = "with" if yes < FEWEST_OF_EACH else "without" if no < FEWEST_OF_EACH else ""
        needs = (
            f"It takes {FEWEST_OF_EACH} photos {lacking} the tag"
            if lacking
            else "It takes more labels"
        )
        return {"quality": None, "advice": f"{needs} to tell how good the model is."}
    grade = next(words for lowest, words in _GRADES if round(quality.value, 2) >= lowest)
    if is_complete:
        advice = "Every photo has a label for it."
    elif quality.still_gains:
        advice = "More labels still help."
    elif quality.may_stop:
        advice = "More labels have hardly helped of late, so you can stop here."
    else:
        advice = "One more grid or two will tell whether more labels help."
    low, high = quality.interval
    figures = {"value": quality.value, "low": low, "high": high, "grade": grade}
    return {"quality": figures | {"may_stop": quality.may_stop}, "advice": advice}


def _undoing(change: Change) -> dict[str, Any]:
    tags = change.details.get("tags") or [""]
    return {"change": change.id, "what": in_words(change), "tag": tags[0]}


def _check_folder(folder: TaggerFolder) -> None:
    folder.check_ground()
    fit, version = folder.read_fit(), folder.read_version()
    if fit and fit["images"] and not (version and version.memory.has_photos):
        remedy = f"run `polytag fit --model_dir {folder.path}` once" if folder.has_records() else ""
        raise UserError(
            f"{folder.path} was fitted on records, and has no label store; "
            f"{remedy or 'use a new --model_dir'}"
        )


def _listed_tags(folder: TaggerFolder, classes: str) -> list[str]:
    """Returns those of `--classes`, or else those of a model that was made from names alone."""
    if listed := Annotations(classes=classes).class_list():
        if listed.parents:
            raise UserError(f"{classes} has parents, which only `polytag fit --classes` takes")
        check_tag_count(len(listed.names), 0)
        return list(map(tag_name, listed.names))
    is_from_names = (fit := folder.read_fit()) and not fit["images"]
    return folder.read_description()["classes"]["names"] if is_from_names else []


class Session:
    """Its methods may be called from any thread. They raise UserError for what they refuse."""

    def __init__(self, config: Config, options: LabelOptions, scanner: Scanner) -> None:
        self.folder, self._scanner = TaggerFolder(config.model_dir), scanner
        self.collection = Collection(self.folder)
        self._actions = Actions(self.folder, self.collection)
        parts = self.collection, self._actions
        self.background = Background(config, options.search_ckpt, scanner, *parts)
        self.views = Views(*parts, self.background, options.seed)
        with LabelStore.opened(self.folder.path) as store:
            scanner.show_known(store, self.collection)
            self.store_token = store.token

    def add_listed(self, tags: list[str]) -> None:
        """A tag that was renamed or deleted on the page does not come back with its list."""
        with self._actions.lock:
            matrix = self._actions.matrix()
            check_tag_count(len(matrix.tags), self._scanner.total)
            earlier = {tag for each in matrix.actions for tag in each.details.get("tags", ())}
            if new := [tag for tag in tags if tag not in earlier]:
                self.do(Action(uuid.uuid4().hex, ADD, tags=new))

    def do(self, action: Action) -> list[str]:
        """Returns once it is on the disk, with the names that its tags have then."""
        with self._actions.lock:
            return self._actions.do(action)

    def large_photo(self, photo: str) -> bytes:
        return self.collection.large(photo, self._scanner.settings)

    def label_table(self) -> bytes:
        """Returns what `export_labels` writes."""
        with tempfile.TemporaryDirectory() as place:
            export_labels(str(self.folder.path), str(path := Path(place, "labels.csv")))
            return path.read_bytes()

    def _tags(self, groups: list[list[int]], now: Snapshot) -> list[dict[str, Any]]:
        counts, photos = (now.yes.tolist(), now.no.tolist()), now.shown.sum()
        group_of, found = {at: n for n, group in enumerate(groups, 1) for at in group}, []
        for at, (name, yes, no) in enumerate(zip(now.tags, *counts, strict=True)):
            model = self.views.learner.reviewed.get(name)
            verdict = _verdict(model.quality if model else None, yes, no, yes + no == photos)
            found.append({"name": name, "yes": yes, "no": no, "group": group_of.get(at)} | verdict)
        return found

    def state(self) -> dict[str, Any]:
        """Returns all that the page shows beside photos."""
        progress = self.background.progress()  # First, so that a finished job's results are in.
        with self._actions.lock:
            matrix, now = self._actions.matrix(), self.views.learner.snapshot()
            last = matrix.actions[-1] if matrix.actions else None
            unsaved = self._actions.unsaved
        version, problems = self.folder.read_version(), list(self._scanner.problems.items())
        return {
            "unsaved": unsaved,
            "folder": str(self.folder.path),
            "store": self.store_token,
            "version": version.number if version else 0,
            "photos": int(now.shown.sum()),
            "tags": self._tags(matrix.groups, now),
            "undo": last and _undoing(last),
            "progress": [each._asdict() for each in progress],
            "is_reviewed": self.views.learner.is_reviewed(now),
            "can_search": self.background.will_search,
            "failures": dict(self.background.failures),
            "unreadable": {"count": len(problems), "some": problems[:_PROBLEMS_SHOWN]},
        }


@contextlib.contextmanager
def opened_session(config: Config, options: LabelOptions) -> Iterator[Session]:
    """Changes nothing until the flags are known to be sound. Its jobs run until the end."""
    _check_folder(folder := TaggerFolder(config.model_dir))
    memory = version.memory if (version := folder.read_version()) else Memory()
    if memory.changes() or (folder.path / STORE_FILE).exists():
        with LabelStore.opened(folder.path) as store:
            memory = present_memory(folder, store)[0]
            store.verify(memory.store or store.token, memory.changes())
    tags, scanner = _listed_tags(folder, options.classes), Scanner(memory, options.images)
    make_folder(folder.path)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(folder.page_lock())
        except filelock.Timeout:
            raise UserError(
                f"`polytag label` has {folder.path} open already; use its link"
            ) from None
        with LabelStore.opened(folder.path, create=True) as store:
            Packs(store).keep()
        (session := Session(config, options, scanner)).add_listed(tags)
        session.background.begin()
        session.background.start("Measuring the tags", session.views.learner.keep_reviewing)
        try:
            yield session
        finally:
            session.background.stop(_SECONDS_TO_STOP)
