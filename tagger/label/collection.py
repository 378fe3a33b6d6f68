"""The photos that the labelling page shows. Each has a row, which it keeps while the page runs."""

import contextlib
import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from polytag.data_processing.images.files import read_file
from polytag.data_processing.images.formats import BadImage
from polytag.data_processing.images.small_copy import CopySettings, small_copy
from polytag.data_processing.records.split import Split
from polytag.support.errors import UserError
from polytag.tagger.model.folder import TaggerFolder
from polytag.tagger.model.small_copies import StoredPicture, as_split

MOST_PHOTOS = 200_000
_LARGE_SIDE = 1400  # The shorter one.


class Unknown(UserError):
    """A request names a photo or a tag that the page does not have, or has no more."""


class Photo(NamedTuple):
    id: str  # As the label store knows it.
    name: str
    picture: StoredPicture


class Collection:
    """It has those that have labels, and those in the folder of `--images`, but none held out."""

    def __init__(self, folder: TaggerFolder) -> None:
        self._copies, self._lock = folder.copies, threading.Lock()
        self.photos: list[Photo] = []
        self._rows: dict[str, int] = {}
        self.keys = np.zeros(MOST_PHOTOS, np.uint64)  # Of their features.
        self._in_folder, self._labelled, self._held_out = np.zeros((3, MOST_PHOTOS), bool)
        self._files: dict[str, str] = {}  # The path of each photo that is in the folder.

    def __len__(self) -> int:
        return len(self.photos)

    @property
    def shown(self) -> np.ndarray:
        """Returns a mask of the rows."""
        return ((self._in_folder | self._labelled) & ~self._held_out)[: len(self)]

    def _row_for(self, photo: Photo, replaces: bool) -> int:
        if (row := self._rows.get(photo.id)) is None:
            check_count((row := len(self.photos)) + 1)
            self.photos.append(photo)
            self._rows[photo.id] = row
        elif replaces:
            self.photos[row] = photo
        self.keys[row] = int(self.photos[row].picture.key, 16)
        return row

    def set_labelled(self, photos: Sequence[Photo], held_out: Sequence[Photo]) -> list[int]:
        """Returns the rows of `photos`."""
        with self._lock:
            rows = [self._row_for(each, each.id not in self._files) for each in photos]
            apart = [self._row_for(each, replaces=False) for each in held_out]
            every = np.arange(MOST_PHOTOS)
            self._labelled, self._held_out = np.isin(every, rows), np.isin(every, apart)
        return rows

    def add_files(self, root: Path, photos: Sequence[Photo]) -> None:
        with self._lock:
            for photo in photos:
                self._in_folder[self._row_for(photo, replaces=True)] = True
                self._files[photo.id] = os.path.join(root, photo.name)

    def keep_files(self, ids: set[str]) -> None:
        with self._lock:
            for gone in self._files.keys() - ids:
                self._in_folder[self._rows[gone]] = False
                del self._files[gone]

    def row_of(self, photo: str) -> int:
        row = self._rows.get(photo)
        if row is None or self._held_out[row] or not (self._in_folder[row] or self._labelled[row]):
            raise Unknown("that photo is not in the collection, or no longer")
        return row

    def find(self, photo: str) -> int | None:
        """Returns its row, even if it is no longer shown."""
        return self._rows.get(photo)

    def split(self, rows: Sequence[int] | np.ndarray) -> Split:
        return as_split(self._copies, [self.photos[row].picture for row in rows])

    def small(self, photo: str) -> bytes:
        """Returns an upright JPEG or PNG."""
        return next(self.split([self.row_of(photo)]).read()).image

    def large(self, photo: str, settings: CopySettings) -> bytes:
        """Does the same from the photo's file, if that is still the one that was read."""
        picture = self.photos[self.row_of(photo)].picture.picture
        with contextlib.suppress(BadImage, KeyError):
            data = read_file(self._files[photo])
            if picture.startswith(xxhash.xxh3_128_hexdigest(data)):
                return small_copy(data, settings._replace(side=_LARGE_SIDE)).data
        return self.small(photo)


def check_count(photos: int) -> None:
    if photos > MOST_PHOTOS:
        raise UserError(
            f"the page takes at most {MOST_PHOTOS:,} photos; label a part of them with a new "
            "--model_dir, and tag the rest with `polytag predict`"
        )
