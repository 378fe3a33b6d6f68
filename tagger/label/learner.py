"""Keeps each tag's model up to date with the labels, and knows how well texts fit the photos."""

import contextlib
import threading
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from polytag.models.heads.gaussian_process import name_contrasts
from polytag.models.heads.other_tags import OtherTags
from polytag.tagger.label.actions import Actions
from polytag.tagger.label.background import PAUSE_SECONDS, Background
from polytag.tagger.label.collection import Collection
from polytag.tagger.label.feature_space import Space
from polytag.tagger.label.label_matrix import NO, YES
from polytag.tagger.label.tag_models import TagInputs, TagModel


class Snapshot(NamedTuple):
    """The labels and the photos at one moment. Nothing in it changes."""

    tags: list[str]
    are_named: bool
    cells: np.ndarray
    shown: np.ndarray
    usable: np.ndarray  # Those of the shown rows that have their features.
    space: Space | None
    stamp: tuple[int, ...]
    yes: np.ndarray  # For each tag, the shown photos that have it.
    no: np.ndarray

    def inputs(self, tag: int) -> TagInputs:
        assert self.space
        return TagInputs(self.space, self.usable, self.cells[:, tag].copy())


class Learner:
    def __init__(self, collection: Collection, actions: Actions, background: Background) -> None:
        self._collection, self._actions, self._background = collection, actions, background
        self._models: dict[str, TagModel] = {}
        self.reviewed: dict[str, TagModel] = {}  # Each has its quality and its errors.
        self._latest: Snapshot | None = None
        self._reviewed_at: tuple[int, ...] = ()
        self._contrasts: tuple[Space, list[str], tuple[np.ndarray, np.ndarray]] | None = None
        self._asking: set[int] = set()  # The threads of requests, which go before any review.

    def snapshot(self) -> Snapshot:
        """Most requests find nothing changed, and get the one before."""
        with self._actions.lock:
            matrix, network = self._actions.matrix(), self._background.network
            count, space = len(matrix.cells), network.features.space if network else None
            shown, keys = self._collection.shown[:count], self._collection.keys[:count]
            usable = shown & space.has(keys) if space else np.zeros_like(shown)
            stamp = self._actions.revision, id(space), count, int(shown.sum()), int(usable.sum())
            if not (self._latest and self._latest.stamp == stamp):
                cells = matrix.cells[:count].copy()
                counts = (np.count_nonzero(cells[shown] == value, 0) for value in (YES, NO))
                parts = cells, shown, usable, space, stamp
                self._latest = Snapshot(matrix.tags, matrix.are_named, *parts, *counts)
            return self._latest

    def fit_of_text(self, now: Snapshot, text: str) -> np.ndarray | None:
        """Returns how well it fits each photo, in deviations, or None if that is not known yet."""
        searcher = self._background.searcher
        if not (searcher and (space := searcher.features.space)):
            return None
        texts = now.tags if text in now.tags else [*now.tags, text]
        known = self._contrasts
        if not (known and known[0] is space and known[1] == texts):
            sample = space.summaries[space.sample]
            known = self._contrasts = space, texts, name_contrasts(searcher.words(texts), sample)
        (kernel, bias), at, count = known[2], texts.index(text), len(now.shown)
        found = space.summaries[:count] @ kernel[:, at].copy() + bias[at]
        return np.where(space.keys[:count] != 0, found, 0).astype(np.float32)

    def model(self, now: Snapshot, tag: int, roughly: bool = False) -> TagModel:
        """Its name counts only if the backbone reads, as it will for a saved version."""
        name, inputs = now.tags[tag], now.inputs(tag)
        if not ((model := self._models.get(name)) and model.is_for(inputs, roughly)):
            reads = now.are_named and self._background.searcher is self._background.network
            by_name = self.fit_of_text(now, name) if reads else None
            by_name = np.zeros(len(now.shown), np.float32) if by_name is None else by_name
            model = self._models[name] = TagModel(inputs, by_name)
        return model

    def other_tags(self, now: Snapshot) -> OtherTags:
        """It goes by the reviews so far, which may lack the latest grid."""
        found = (model.errors for name in now.tags if (model := self.reviewed.get(name)))
        return OtherTags([errors for errors in found if errors], len(self._collection))

    @contextlib.contextmanager
    def first(self) -> Iterator[None]:
        """Meanwhile, no review of a further tag begins."""
        self._asking.add(thread := threading.get_ident())
        try:
            yield
        finally:
            self._asking.discard(thread)
            self._background.wake.set()

    def is_reviewed(self, now: Snapshot) -> bool:
        return now.stamp == self._reviewed_at or not now.space

    def _review(self, now: Snapshot) -> bool:
        """Begins with the tags that have no figures yet. Returns False if it has to give way."""
        is_growing = now.usable.sum() < now.shown.sum()
        for tag in sorted(range(len(now.tags)), key=lambda at: now.tags[at] not in self.reviewed):
            if self._asking or self._background.stopping.is_set():
                return False
            (model := self.model(now, tag, roughly=is_growing)).review()
            self.reviewed[now.tags[tag]] = model
        for models in (self._models, self.reviewed):
            for gone in set(models).difference(now.tags):
                models.pop(gone, None)
        return True

    def keep_reviewing(self) -> None:
        while not self._background.stopping.is_set():
            self._background.wake.wait(10 * PAUSE_SECONDS)
            self._background.wake.clear()
            if not self.is_reviewed(now := self.snapshot()) and self._review(now):
                self._reviewed_at = now.stamp
