"""Reads the folder of `--images` into the label store, as small copies and a listing of them."""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator

from polytag.data_processing.conversion.catalog import RANGE_SAMPLE, shuffled_place
from polytag.data_processing.images.collection_range import collection_range, measure_range
from polytag.data_processing.images.files import read_file
from polytag.data_processing.images.formats import BadImage
from polytag.data_processing.images.pixel_range import PixelRange
from polytag.data_processing.images.small_copy import CopySettings
from polytag.data_processing.readers.photo_files import library_photos
from polytag.data_processing.records.labels import UNKNOWN
from polytag.data_processing.sources.annotations import Annotations
from polytag.support.console import log, progress
from polytag.support.errors import UserError
from polytag.support.files import existing_folder
from polytag.support.machine_limits import cores
from polytag.support.parallel import parallel_map
from polytag.tagger.fit.library import Library
from polytag.tagger.fit.remembered import is_gone
from polytag.tagger.fit.stored_data import collected_settings
from polytag.tagger.label.collection import MOST_PHOTOS, Collection, Photo, check_count
from polytag.tagger.model.label_store import ANNOTATIONS, COLLECTION, LabelStore, Listing
from polytag.tagger.model.memory import STORED, Memory, as_place, is_local, shown
from polytag.tagger.model.small_copies import Packs

_FIRST_BATCH, _LARGEST_BATCH = 8, 256  # The first photos show soon, and later packs are not tiny.


def _place(memory: Memory, images: str) -> str:
    """Without `--images`, it is the folder that the page last had, or else that of the fit."""
    if images:
        return as_place(images)
    places = [memory.flags.get("images", ""), *(s.path for s in memory.of_kind(COLLECTION))]
    if not (place := next(filter(is_local, reversed(places)), "")) or not is_gone(place):
        return place
    log.warning("%s is gone, so only the labelled photos are shown; see --images", shown(place))
    return ""


class Scanner:
    """It lists the files at once. `batches` then reads those that are new or have changed."""

    def __init__(self, memory: Memory, images: str) -> None:
        self._memory, self.place = memory, _place(memory, images)
        self.root, self._names = Annotations(self.place).images_root(), list[str]()
        if images and not (is_local(images) and self.root.is_dir()):
            existing_folder(self.root, "--images")
        if self.place and self.root.is_dir():
            photos = progress(library_photos(self.root), desc="listing photos")
            self._names = [each.pictures[0] for each in itertools.islice(photos, MOST_PHOTOS + 1)]
        check_count(len(self._names))
        if not self._names and (images or not memory.has_photos):
            raise UserError(f"{images} holds no photo" if images else "give --images, the photos")
        self._names.sort(
            key=lambda name: shuffled_place(name, 0)
        )  # Any beginning is a fair sample.
        self.settings = CopySettings()
        self.done, self.total = 0, len(self._names)
        self.problems: dict[str, str] = {}  # Why files cannot be shown, by name.
        self._listed: dict[str, Listing] = {}
        self._changes: list[int] = []

    def _photos(self, store: LabelStore, rows: Iterable[Listing]) -> list[Photo]:
        packs = Packs(store)
        found = ((row, packs.find(row.picture)) for row in rows)
        return [Photo(row.photo, row.name, picture) for row, picture in found if picture]

    def show_known(self, store: LabelStore, collection: Collection) -> None:
        """Shows the photos of the last run, before any file is looked at."""
        memory = self._memory
        if memory.has_photos:
            is_fitted = memory.changes(ANNOTATIONS)
            self.settings = memory.copies if is_fitted else collected_settings(store, memory)
        own = (s.changes for s in memory.of_kind(COLLECTION) if s.path == (self.place or STORED))
        self._changes = next(own, [])
        self._listed = {row.name: row for _, row in store.photos_listed(self._changes)}
        rows = filter(None, map(self._listed.get, self._names))
        collection.add_files(self.root, self._photos(store, rows))

    def _pixel_range(self) -> PixelRange | None:
        """As in a conversion, it reads all deep pictures if a sample fills little of their type."""

        def measured(name: str) -> bytes | None:
            with contextlib.suppress(BadImage):
                return measure_range(read_file(os.path.join(self.root, name)))
            return None

        def range_of(names: list[str]) -> PixelRange | None:
            return collection_range(list(filter(None, parallel_map(measured, names, cores()))))

        names = [name for name in self._names if not name.lower().endswith((".jpg", ".jpeg"))]
        return range_of(names[:RANGE_SAMPLE]) and range_of(names)

    def _record(self, store: LabelStore, library: str, rows: list[Listing]) -> None:
        news = [row for row in rows if row != self._listed.get(row.name)]
        if news or not self._changes:
            origin = (
                store.change(self._changes[0]).origin if self._changes else self.place or STORED
            )
            details = {"library": library, "copies": self.settings, "are_files": bool(self.place)}
            self._changes.append(store.add(COLLECTION, origin, details, news))

    def batches(self, store: LabelStore, collection: Collection) -> Iterator[int]:
        """Reads the files. After each batch it yields how many are done."""
        memory, size, ids = self._memory, _FIRST_BATCH, set[str]()
        if not memory.has_photos:
            self.settings = self.settings._replace(pixel_range=self._pixel_range())
        key = memory.library if self.place == memory.flags.get("images") else self.place
        library = Library(store, self.root, key, self.settings, cores())
        self.problems = library.problems
        while names := self._names[self.done : self.done + size]:
            library.read((name, None) for name in names)
            rows = [Listing(name, UNKNOWN, "", "train", *library.look_up(name)) for name in names]
            self._record(store, key, rows)
            collection.add_files(self.root, photos := self._photos(store, rows))
            ids.update(photo.id for photo in photos)
            self.done, size = self.done + len(names), min(2 * size, _LARGEST_BATCH)
            yield self.done
        library.mark_gone(gone := sorted(self._listed.keys() - set(self._names)))
        collection.keep_files(ids)
        self._record(store, key, [Listing(name, None) for name in gone])
