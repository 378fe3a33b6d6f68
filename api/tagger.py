"""The tagger that `polytag.load` returns."""

import numbers
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from PIL import Image

from polytag.data_processing.images.decoding import decode_photo, from_array, from_pillow
from polytag.data_processing.images.files import read_file
from polytag.data_processing.images.formats import BadImage
from polytag.data_processing.images.pixel_range import Doubt, warn_of_doubts
from polytag.data_processing.images.preprocessing import Photo, preprocess
from polytag.support.errors import UserError
from polytag.support.parallel import in_batches, parallel_map
from polytag.support.process import cores
from polytag.tagger.inference.runtime import Runtime
from polytag.tagger.model.description import Description

Tags = dict[str, float]
_BYTES = bytes, bytearray, memoryview


def _is_one_image(images: Any) -> bool:
    if isinstance(images, (str, os.PathLike, *_BYTES, Image.Image)) or hasattr(images, "read"):
        return True
    if hasattr(images, "shape"):  # One dimension holds paths, and four a batch.
        return len(images.shape) not in (1, 4)
    return not isinstance(images, Iterable)


class LoadedTagger:
    """Tags images. Any number of threads may share it.

    An image is a path, a file's bytes, an open binary file, a PIL image or an RGB array. Each
    method takes one, or any iterable of them, and raises UserError for one that it cannot use.
    """

    def __init__(self, description: Description, network: Runtime) -> None:
        self._description, self._network = description, network

    def __repr__(self) -> str:
        return f"<polytag tagger of {len(self._description.classes)} classes>"

    @property
    def classes(self) -> list[str]:
        """The names, in the order of `scores`."""
        return list(self._description.classes)

    def _photo(self, image: Any) -> Photo:
        settings, pixel_range = self._description.preprocessing, self._description.pixel_range
        if isinstance(image, Image.Image):
            return from_pillow(image, settings, pixel_range)
        if isinstance(image, str | os.PathLike):
            image = read_file(os.path.expanduser(image))
        elif hasattr(image, "read"):
            image = image.read()
        if isinstance(image, _BYTES):
            return decode_photo(bytes(image), settings, pixel_range)
        if hasattr(image, "__array__"):
            return from_array(np.asarray(image), pixel_range)
        raise BadImage(f"a {type(image).__name__}; give a path, bytes, a PIL image or an array")

    def _batches(self, images: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Scores and features. Only a few batches' squares are in memory at a time."""
        alone, network = _is_one_image(images), self._network
        doubts: list[Doubt] = []

        def prepare(entry: tuple[int, Any]) -> np.ndarray:
            place, image = entry
            name = "the image" if alone else f"image {place}"
            name = os.fsdecode(image) if isinstance(image, str | os.PathLike) else name
            try:
                photo = self._photo(image)
            except BadImage as error:
                raise UserError(f"{name[:1000]}: {error}") from None
            if photo.doubt:
                doubts.append((name, 1, *photo.doubt))
            return preprocess(photo, self._description.preprocessing)

        if alone:
            yield network(prepare((0, images))[None])
        else:
            squares = parallel_map(prepare, enumerate(images), cores(), ahead=network.batch_size)
            batches = in_batches(squares, network.batch_size)
            yield from parallel_map(network, map(np.stack, batches), network.concurrency, ahead=1)
        warn_of_doubts(doubts, self._description.pixel_range)

    def _rows(self, images: Any, output: int, width: int) -> np.ndarray:
        parts = [batch[output] for batch in self._batches(images)]
        rows = np.concatenate([np.empty((0, width), np.float32), *parts])
        return rows[0] if _is_one_image(images) else rows

    def scores(self, images: Any) -> np.ndarray:
        """float32 in 0..1: [images, classes], or [classes] for one image."""
        return self._rows(images, 0, len(self._description.classes))

    def features(self, images: Any) -> np.ndarray:
        """The backbone's pooled feature: [images, width], or [width] for one image."""
        return self._rows(images, 1, self._description.feature_width)

    def tag(
        self, images: Any, *, top_k: int | None = None, threshold: float | None = None
    ) -> Tags | list[Tags]:
        """{class: score}, best first, or a list of them for several images.

        These are the tags that `predict` lists: those that reach their tuned thresholds, or else
        the top five. With `top_k` or `threshold` they are the best so many, or those that score so
        much.
        """
        if top_k is not None and not (isinstance(top_k, numbers.Integral) and top_k > 0):
            raise UserError(f"top_k must be a whole number from 1, not {top_k!r}")
        if threshold is not None and not (
            isinstance(threshold, numbers.Real) and 0 <= threshold <= 1
        ):
            raise UserError(f"threshold must be from 0 to 1, not {threshold!r}")
        found = [
            tags
            for scores, _ in self._batches(images)
            for tags in self._description.tags(scores, top_k, threshold)
        ]
        return found[0] if _is_one_image(images) else found
