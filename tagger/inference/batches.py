"""Runs a trained tagger over pictures, streaming and in batches."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from polytag.data_processing.images.formats import BadImage
from polytag.data_processing.images.pixel_range import (
    Doubt,
    PixelRange,
    joined_doubts,
    warn_of_doubts,
)
from polytag.data_processing.images.preprocessing import Preprocessing, preprocess, ten_crops
from polytag.data_processing.sources.pictures import Picture
from polytag.support.parallel import parallel_map
from polytag.support.process import cores
from polytag.tagger.model.trained_model import TrainedModel
from polytag.training.engines.devices import Devices
from polytag.training.engines.predictor import Predictor

Rows = dict[str, np.ndarray]  # "logits", "scores" and "features", a row per view or box.


class Failure(NamedTuple):
    part: int
    name: str
    reason: str


class _Viewed(NamedTuple):
    picture: Picture
    height: int
    width: int
    squares: np.ndarray
    doubt: PixelRange | None


class Prediction:
    """Unreadable pictures end up in `failures`, with the reason.

    A CPU works on two half batches at a time.
    """

    def __init__(
        self, model: TrainedModel, devices: Devices, batch_size: int, readers: int = 1
    ) -> None:
        self._model, self._readers = model, max(readers, cores())
        self._predictor = Predictor(model.model_fn, devices, fixed=True, paired=batch_size > 1)
        self._batch_size = batch_size // 2 if self._predictor.paired else batch_size
        self.failures: list[Failure] = []

    def _readable(
        self, pictures: Iterable[Picture], settings: Preprocessing, ten_crop: bool, ahead: int
    ) -> Iterator[_Viewed]:
        """They are prepared while the network runs."""
        decoding = dataclasses.replace(settings, resize="center") if ten_crop else settings

        def load(picture: Picture) -> _Viewed | Failure:
            try:
                photo = picture.load(decoding, self._model.pixel_range)
            except BadImage as error:
                return Failure(picture.part, picture.name, str(error))
            for x0, y0, x1, y1 in picture.boxes:
                if x0 >= photo.width or y0 >= photo.height or x1 <= 0 or y1 <= 0:
                    reason = f"a box lies outside its {photo.width} x {photo.height} pixels"
                    return Failure(picture.part, picture.name, reason)
            squares = ten_crops(photo, decoding) if ten_crop else preprocess(photo, decoding)[None]
            return _Viewed(picture, photo.height, photo.width, squares, photo.doubt)

        doubts: list[Doubt] = []
        for each in parallel_map(load, pictures, self._readers, ahead=ahead):
            if isinstance(each, Failure):
                self.failures.append(each)
                continue
            if each.doubt:
                doubts = [joined_doubts([*doubts, (each.picture.name, 1, *each.doubt)])]
            yield each
        warn_of_doubts(doubts, self._model.pixel_range)

    def run(
        self, pictures: Iterable[Picture], ten_crop: bool = False, regions: bool = False
    ) -> Iterator[tuple[list[Picture], Rows]]:
        """Yields batches: a row per picture (the mean of its crops), or with `regions` per box."""
        settings = self._model.preprocessing
        if regions and settings.resize != "pad":  # Boxes need the whole picture.
            settings = dataclasses.replace(settings, resize="squash")

        specs = {
            "image": tf.TensorSpec(
                [None, settings.size, settings.size, settings.channels], tf.uint8
            )
        }
        if regions:
            specs |= {"boxes": tf.TensorSpec([None, 5]), "sizes": tf.TensorSpec([None, 2])}
        waiting: collections.deque[list[Picture]] = collections.deque()

        def inputs() -> Iterator[Any]:
            size = max(1, self._batch_size // 10) if ten_crop else self._batch_size
            ahead = max(2, size * cores() // self._readers)
            viewed = self._readable(pictures, settings, ten_crop, ahead)
            for _, part in itertools.groupby(viewed, lambda each: each.picture.part):
                while batch := list(itertools.islice(part, size)):
                    waiting.append([each.picture for each in batch])
                    extra = _region_inputs(batch, settings.resize == "pad") if regions else {}
                    yield ({"image": np.concatenate([each.squares for each in batch])} | extra,)

        for outputs in self._predictor.run(self._model.weights, inputs(), (specs,)):
            rows = outputs["predictions"]
            if ten_crop:
                rows = {name: v.reshape(-1, 10, v.shape[1]).mean(1) for name, v in rows.items()}
            yield waiting.popleft(), rows


def _region_inputs(batch: list[_Viewed], padded: bool) -> Rows:
    boxes, sizes = [], []
    for owner, image in enumerate(batch):
        height, width = (
            (max(image.height, image.width),) * 2 if padded else (image.height, image.width)
        )
        shift = np.tile([(width - image.width) / 2, (height - image.height) / 2], 2)
        boxes += [(owner, *(shift + box)) for box in image.picture.boxes]
        sizes.append((height, width))
    return {"boxes": np.array(boxes, np.float32), "sizes": np.array(sizes, np.float32)}
