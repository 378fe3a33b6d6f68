"""What the page shows: the next grid, likely wrong labels, found photos, and one photo's tags."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xxhash
from scipy import special

from polytag.data_processing.readers.class_lists import canonical
from polytag.evaluation.next_grid import GRID, best_fitting, next_grid
from polytag.support.errors import UserError
from polytag.tagger.label.actions import Actions
from polytag.tagger.label.background import Background
from polytag.tagger.label.collection import Collection, Unknown
from polytag.tagger.label.label_matrix import UNKNOWN, YES
from polytag.tagger.label.learner import Learner, Snapshot

PAGE = 2 * GRID
_BEST_BY_NAME = 3  # In a tag's first grid.
_EFFORT_OF_A_YES = 0.15  # In grids. Common tags cost more flips, and so get fewer turns.
_SUSPECT_MARGIN, _FEWEST_TO_SUSPECT = 1.5, 5  # A logit, and the photos with the tag.


class Tile(NamedTuple):
    id: str
    name: str
    tag: str = ""
    marked: bool = False
    is_label: bool = False  # Otherwise the mark is a guess.


class Tiles(NamedTuple):
    tiles: list[Tile]
    total: int  # Of all pages, or of the photos that the tag is still unknown for.
    tag: str = ""
    is_early: bool = False  # Features or the search are not ready, so it is worth asking again.


class Query(NamedTuple):
    """At most one of these is given."""

    name: str = ""
    phrase: str = ""
    like: str = ""  # A photo's id.
    tag: str = ""


class PhotoTag(NamedTuple):
    name: str
    label: int
    logit: float | None
    has_heatmap: bool


def _folded(name: str) -> str:
    return canonical(name).casefold()


def _next_tag(now: Snapshot, is_open: np.ndarray) -> int | None:
    """Returns the tag that has had the least work, of those in the mask `is_open`."""
    effort = (now.yes + now.no) / GRID + _EFFORT_OF_A_YES * now.yes
    return int(np.where(is_open, effort, np.inf).argmin()) if is_open.any() else None


class Views:
    def __init__(
        self, collection: Collection, actions: Actions, background: Background, seed: int
    ) -> None:
        self._collection, self._actions, self._background = collection, actions, background
        self.learner, self._seed = Learner(collection, actions, background), seed

    def _place(self, now: Snapshot, tag: str) -> int:
        with self._actions.lock:
            name = (matrix := self._actions.matrix()).tags[matrix.place_of(tag)]
        if name not in now.tags:
            raise Unknown("the tags have just changed; try again")
        return now.tags.index(name)

    def _tile(self, row: int, tag: str = "", marked: bool = False, is_label: bool = False) -> Tile:
        photo = self._collection.photos[row]
        return Tile(photo.id, photo.name, tag, bool(marked), bool(is_label))

    def _relevance(self, now: Snapshot, query: Query) -> np.ndarray | None:
        """Returns each row's for a phrase or an example, or None if that cannot be told yet."""
        if query.phrase:
            if not self._background.will_search:
                raise UserError("nothing here reads text, so find photos by an example instead")
            return self.learner.fit_of_text(now, query.phrase)
        row = self._collection.row_of(query.like)
        if not (now.space and row < len(now.usable) and now.usable[row]):
            return None
        return now.space.vectors[: len(now.usable)] @ now.space.vectors[row]

    def _asked_about(self, now: Snapshot, at: int, rows: np.ndarray, query: Query) -> Tiles:
        """Chooses among the `rows`, which have their features."""
        tag, jobs, classifier = (
            now.tags[at],
            self._background,
            self.learner.model(now, at).classifier,
        )
        logits = self.learner.other_tags(now).corrected(classifier.logits)
        photos, is_first = (
            (classifier.vectors, rows, classifier.support),
            not len(classifier.support),
        )
        if is_first and jobs.will_search and jobs.searcher is not jobs.network and not any(query):
            query = Query(phrase=tag)  # The backbone itself cannot read the name.
        state = ascii((tag, int(now.yes[at] + now.no[at]))).encode()
        random = np.random.RandomState(xxhash.xxh32_intdigest(state, self._seed))
        if (relevance := self._relevance(now, query) if any(query) else None) is not None:
            chosen = best_fitting(relevance, *photos, random)
        else:
            chosen = next_grid(special.expit(logits), *photos, random, _BEST_BY_NAME * is_first)
        tiles = [self._tile(row, tag, logits[row] > 0) for row in chosen.tolist()]
        return Tiles(tiles, len(rows), tag, is_early=any(query) and relevance is None)

    def grid(self, tag: str, query: Query, skipped: Sequence[tuple[str, str]]) -> Tiles:
        """Without a `tag` it chooses one. A `query` brings the photos that fit it.

        `skipped` has the photos, each with a tag, that are not to be asked about.
        """
        with self.learner.first():
            now = self.learner.snapshot()
            is_open = (now.cells == UNKNOWN) & now.shown[:, None]
            for photo, name in skipped:
                if (row := self._collection.find(photo)) is not None and name in now.tags:
                    is_open[row : row + 1, now.tags.index(name)] = False
            if (at := self._place(now, tag) if tag else _next_tag(now, is_open.any(0))) is None:
                return Tiles([], 0, is_early=bool(self._background.progress()))
            tag, rows = now.tags[at], np.flatnonzero(is_open[:, at])
            rows = rows[np.argsort(self._collection.keys[rows])]  # The same after a restart.
            if not now.usable[rows].any():
                tiles = [self._tile(row, tag) for row in rows[:GRID].tolist()]
                return Tiles(tiles, len(rows), tag, bool(self._background.progress()))
            return self._asked_about(now, at, rows[now.usable[rows]], query)

    def suspects(self) -> Tiles:
        """Returns the labels that those of other photos contradict most, unless checked before."""
        now, found = self.learner.snapshot(), list[tuple[float, int, int]]()
        with self._actions.lock:
            checked = set(self._actions.matrix().checked)
        for at, tag in enumerate(now.tags):
            model = self.learner.reviewed.get(tag)
            if model and model.errors and now.yes[at] >= _FEWEST_TO_SUSPECT:
                rows, logits, labels, _ = model.errors
                margins = np.where(labels == YES, -logits, logits)
                for place in np.flatnonzero(margins > _SUSPECT_MARGIN):
                    row = int(rows[place])
                    is_current = row < len(now.shown) and now.cells[row, at] == labels[place]
                    if is_current and now.shown[row] and (row, at) not in checked:
                        found.append((-margins[place], row, at))
        tiles = [
            self._tile(row, now.tags[at], now.cells[row, at] == YES, is_label=True)
            for _, row, at in sorted(found)[:GRID]
        ]
        return Tiles(tiles, len(found), is_early=not self.learner.is_reviewed(now))

    def _with_tag(self, now: Snapshot, tag: str) -> list[Tile]:
        """Returns the photos that are labelled with it, and then those that the model gives it."""
        labels = now.cells[:, at := self._place(now, tag)]
        rows = np.flatnonzero(now.shown & (labels == YES))
        if now.space:
            own = self.learner.model(now, at).classifier.logits
            logits = self.learner.other_tags(now).corrected(own)
            guessed = np.flatnonzero(now.usable & (labels == UNKNOWN) & (logits > 0))
            rows = np.append(rows, guessed[np.argsort(-logits[guessed], kind="stable")])
        return [self._tile(row, now.tags[at], True, labels[row] == YES) for row in rows.tolist()]

    def find(self, query: Query, start: int) -> Tiles:
        with self.learner.first():
            now, photos = self.learner.snapshot(), self._collection.photos
            rows = np.flatnonzero(now.shown)
            if query.tag:
                tiles = self._with_tag(now, query.tag)
                return Tiles(tiles[start : start + PAGE], len(tiles))
            if query.phrase or query.like:
                if (relevance := self._relevance(now, query)) is None:
                    return Tiles([], 0, is_early=True)
                rows = np.flatnonzero(now.usable)
                rows = rows[np.argsort(-relevance[rows], kind="stable")]
            elif query.name:
                wanted = _folded(query.name)
                named = (row for row in rows.tolist() if wanted in _folded(photos[row].name))
                rows = np.array(sorted(named, key=lambda row: photos[row].name), int)
            tiles = [self._tile(row) for row in rows[start : start + PAGE]]
            return Tiles(tiles, len(rows), is_early=bool(self._background.progress()))

    def photo(self, photo: str) -> list[PhotoTag]:
        """Returns all tags: first its own, and then the others from the likeliest on."""
        row, found = self._collection.row_of(photo), []
        others = self.learner.other_tags(now := self.learner.snapshot())
        for at, tag in enumerate(now.tags):
            model = self.learner.reviewed.get(tag)
            logit, has_heatmap = None, False
            if model and row < len(model.inputs.usable) and model.inputs.usable[row]:
                logit = others.corrected(model.classifier.logits[row : row + 1], row).item()
                has_heatmap = len(model.classifier.support) > 0
            found.append(PhotoTag(tag, int(now.cells[row, at]), logit, has_heatmap))
        return sorted(found, key=lambda each: (each.label != YES, -(each.logit or 0)))

    def heatmap(self, photo: str, tag: str) -> np.ndarray:
        """Returns [rows, columns] from 0 to 1, where 1 speaks most for the tag."""
        now, network = self.learner.snapshot(), self._background.network
        row, at = self._collection.row_of(photo), self._place(now, tag)
        classifier = self.learner.model(now, at).classifier if now.space else None
        if not (network and now.space and classifier and len(classifier.support)):
            raise UserError("a tag has a heat map once it has labels, and the features are ready")
        heat = network.heatmap(row, classifier, now.space.projection).clip(0)
        return heat / max(heat.max(), 1e-12)
