"""The model that a student learns from: its photos, those that it is kept from, and its outputs."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from polytag.data_processing.records.fingerprints import shared
from polytag.data_processing.records.split import Split
from polytag.data_processing.records.statistics import lacks_negatives
from polytag.data_processing.sources.labelled_photos import pictures_in
from polytag.evaluation.estimate import FEWEST_GROUPS
from polytag.models.heads.base import FittedHead
from polytag.models.heads.kernel import Kernel
from polytag.support.arrays import as_folds, evenly
from polytag.support.console import log, quietly
from polytag.support.errors import UserError
from polytag.support.vector_cache import VectorCache
from polytag.tagger.evaluate.tensorflow_scoring import from_means
from polytag.tagger.fit.budget import Budget, in_words
from polytag.tagger.fit.stored_fit import StoredFit
from polytag.tagger.fit.trained_heads import UNSEEN
from polytag.tagger.inference.batches import Batches
from polytag.tagger.inference.frozen_features import FrozenFeatures, Sharing
from polytag.tagger.inference.opening import export_folder, open_model
from polytag.tagger.inference.tensorflow_runtime import TensorFlowRuntime
from polytag.tagger.inference.votes import Ballot
from polytag.tagger.model.export_format import FILES, KERAS_FILE
from polytag.tagger.model.folder import TaggerFolder
from polytag.tagger.model.own_records import own_splits
from polytag.training.engines.devices import Devices
from polytag.training.engines.failures import explained_failures
from polytag.training.team import Team

TIME_SHARE = 0.5  # Of `--minutes`, the most that the teacher's work may take.
# So many photos are held out: the first share up to a usual test set, and then the second.
_HELD_OUT_SHARES, _USUAL_HELD_OUT, _MOST_HELD_OUT = (0.15, 0.05), 500, 10_000
_FOLD = 0  # They are of this fold, so that one member of each attention head has not seen them.
_ROWS_AT_A_TIME = 256
IsLate = Callable[[], bool]


class TeacherOutputs(NamedTuple):
    """The teacher's outputs for these rows of a split: all, unless the time ran out."""

    rows: np.ndarray
    logits: np.ndarray
    features: np.ndarray


class HeldOut(NamedTuple):
    """Labelled photos that neither the student nor the teacher that it learns from has seen."""

    split: Split
    groups: np.ndarray


def held_out_rows(groups: np.ndarray, is_unseen: np.ndarray) -> np.ndarray:
    """Returns the rows of whole groups that are all unseen, or none if too few groups are."""
    first, second = (share * len(groups) for share in _HELD_OUT_SHARES)
    wanted = min(first, max(second, _USUAL_HELD_OUT), _MOST_HELD_OUT)
    usable, sizes = np.unique(groups[~np.isin(groups, groups[~is_unseen])], return_counts=True)
    small = sizes <= wanted / 2  # One clip is not to take the place of all other scenes.
    chosen = usable[small][np.cumsum(sizes[small]) <= wanted]
    return np.flatnonzero(np.isin(groups, chosen) & (len(chosen) >= FEWEST_GROUPS))


class Teacher:
    """Opens any model or export. `hold_out` must come before `outputs`."""

    def __init__(self, place: str, devices: Devices, team: Team) -> None:
        self.opened, self.folder = open_model(place), TaggerFolder(place)
        self.description, model = self.opened.description, self.opened.trained
        self.fit = self.folder.read_fit() or {}
        self.photos, self._validation = own_splits(model, place) if model else (None, {})
        self._all_photos = self.photos  # `hold_out` takes some out of `photos`.
        self._solved, self._member, self._frozen = model, slice(None), None
        if model:
            start = functools.partial(TensorFlowRuntime, model, place, devices.names)
            self.opened = dataclasses.replace(self.opened, start_runtime=start)
        if model and self.fit and isinstance(model.head, FittedHead):
            sharing = Sharing(self.folder.shared_features.absolute(), team.workers > 1, team)
            self._frozen = FrozenFeatures(model, devices, self.fit["choice"]["precision"], sharing)

    @property
    def size_in_bytes(self) -> int:
        if model := self.opened.trained:
            return sum(value.nbytes for value in model.weights.values())
        folder = export_folder(self.opened.path) or Path(self.opened.path)
        files = (
            folder / name for name in FILES[self.opened.origin["export"]] if name != KERAS_FILE
        )
        return sum(path.stat().st_size for path in files if path.exists())

    def known_photos(self) -> np.ndarray:
        """Returns the fingerprints of all its splits, of which none may come again unlabelled."""
        splits, model = [self._all_photos, *self._validation.values()], self.opened.trained
        with contextlib.suppress(UserError), quietly():
            splits += own_splits(model, self.opened.path, ("test",))[1].values() if model else ()
        return np.concatenate([np.zeros(0, np.uint64), *(s.fingerprints() for s in splits if s)])

    def _check_time(self, frozen: FrozenFeatures, photos: Split, budget: Budget) -> None:
        missing, choice = int((~frozen.cache.has(photos.feature_keys())).sum()), self.fit["choice"]
        seconds = missing * choice["seconds_per_image"]
        if seconds > max(TIME_SHARE * budget.seconds, 60):
            raise UserError(
                f"the cache lacks the teacher's features of {missing:,} of its photos, which take "
                f"about {in_words(seconds)}; give --minutes={math.ceil(seconds / 60 / TIME_SHARE)} "
                "or more"
            )

    def _refitted(self, frozen: FrozenFeatures, photos: Split, budget: Budget) -> HeldOut | str:
        self._check_time(frozen, photos, budget)
        with explained_failures(self.opened.path, [photos]):
            fit = StoredFit(self.opened, photos, frozen)
        groups, is_unseen = fit.labels.groups, fit.is_judged
        if fit.trained:
            members, is_fair = fit.trained.members(photos, groups)
            members = np.where(members == UNSEEN, as_folds(groups), members)
            is_unseen = is_unseen & is_fair & (members == _FOLD)
        if not len(rows := held_out_rows(groups, is_unseen)):
            return f"its photos are too few to hold out {FEWEST_GROUPS} scenes"
        rest = np.setdiff1d(np.arange(len(photos)), rows)
        log.info("the teacher's head is solved again, without %d held-out photos", len(rows))
        self._solved, self._member = fit.solved_on(rest), slice(_FOLD, _FOLD + 1)
        self.photos = photos.subset(rest)
        return HeldOut(photos.subset(rows), groups[rows])

    def hold_out(self, budget: Budget) -> HeldOut | str:
        """Takes labelled photos out of `photos` and of what it knows, or else says why not."""
        frozen, photos = self._frozen, self.photos
        if not photos:
            return "the teacher has no labelled photos at hand"
        if self.fit and not self.fit.get("estimate"):
            return self.fit.get("no_estimate") or "the teacher has no estimate either"
        if frozen and isinstance(frozen.model.head, Kernel):
            return self._refitted(frozen, photos, budget)
        split = next((each for name, each in self._validation.items() if name != "test"), None)
        if split:
            rows = np.flatnonzero(~shared(split.fingerprints(), photos.fingerprints()))
            split = split.subset(evenly(rows, _MOST_HELD_OUT))
        if not split or lacks_negatives(split):
            return "the teacher has no validation split to measure on"
        classes = self.description.classes
        split = split.with_classes(classes.names, classes.named, f"the model {self.opened.path}")
        return HeldOut(split, split.fingerprints())

    @functools.cached_property
    def _ballot(self) -> Ballot:
        assert self._frozen
        model = self._frozen.model
        return Ballot(self._frozen, list(model.head.voters), model.weights)

    def _of_a_fit(self, frozen: FrozenFeatures, split: Split, is_late: IsLate) -> TeacherOutputs:
        """It shares its caches with `fit`, so its own photos need no pass."""
        assert self._solved
        rows, names = np.arange(len(split)), [each.name for each in frozen.model.head.voters]
        votes = [each[:, self._member].mean(1) for each in self._ballot.of(split, rows, is_late)]
        for each in votes:
            rows = rows[~np.isnan(each[rows, 0])]
        means, is_done = frozen.of(split.subset(rows), lambda _: is_late())
        rows, means = rows[is_done], means[is_done]
        own = {name: each[rows] for name, each in zip(names, votes, strict=True)}
        parts = np.array_split(rows, -(-len(rows) // _ROWS_AT_A_TIME))
        logits = [b.logits for b in from_means(self._solved, means, frozen.widths, parts, own)]
        return TeacherOutputs(rows, np.concatenate(logits), frozen.pooled(means))

    @functools.cached_property
    def _cache(self) -> VectorCache:
        """Has each image's logits, and then its feature."""
        settings = self.description.preprocessing
        blank = self.opened.runtime(
            np.zeros((1, settings.size, settings.size, settings.channels), "u1")
        )
        recipe = "outputs", self.opened.digest, vars(settings), self.description.softmax
        return VectorCache(recipe, blank.scores.size + blank.features.size)

    def _of_any_model(self, split: Split, is_late: IsLate) -> TeacherOutputs:
        keys, classes = split.feature_keys(), len(self.description.classes.names)
        missing = np.flatnonzero(~self._cache.read(keys)[1])
        for batch in Batches(self.description).predict(
            self.opened.runtime, pictures_in(split, missing)
        ):
            done, missing = np.split(missing, [len(batch.pictures)])
            self._cache.add(keys[done], np.hstack([batch.logits, batch.features]))
            if is_late():
                break
        outputs, is_done = self._cache.read(keys)
        return TeacherOutputs(np.flatnonzero(is_done), *np.split(outputs[is_done], [classes], 1))

    def outputs(self, split: Split, is_late: IsLate = lambda: False) -> TeacherOutputs:
        """Takes what the cache has, and computes at least one batch of the rest."""
        with explained_failures(self.opened.path, [split]), quietly():
            if self._frozen:
                return self._of_a_fit(self._frozen, split, is_late)
            return self._of_any_model(split, is_late)

    def unload(self) -> None:
        """Frees the devices for the student."""
        vars(self.opened).pop("runtime", None)
        vars(self).pop("_ballot", None)
        if self._frozen:
            self._frozen.unload()
