"""Runs a trained tagger over pictures, streaming and in batches."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from polytag.data_processing.image_files import CleanImage
from polytag.data_processing.image_formats import BadImage
from polytag.data_processing.pipeline.preprocessing import evaluation_view, ten_views
from polytag.data_processing.pixel_range import Doubt, joined_doubts, warn_of_doubts
from polytag.data_processing.prediction_inputs import Picture
from polytag.support.parallel import parallel_map
from polytag.support.process import cores
from polytag.tagger.trained_model import TrainedModel
from polytag.training.engines.devices import Devices
from polytag.training.engines.predictor import Predictor

Rows = dict[str, np.ndarray]  # "logits", "scores" and "features", a row per view or box.


class Failure(NamedTuple):
    part: int
    name: str
    reason: str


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

    def _readable(self, pictures: Iterable[Picture]) -> Iterator[tuple[Picture, CleanImage]]:
        def load(picture: Picture) -> tuple[Picture, CleanImage | str]:
            try:
                image = picture.load(self._model.pixel_range)
            except BadImage as error:
                return picture, str(error)
            for x0, y0, x1, y1 in picture.boxes:
                if x0 >= image.width or y0 >= image.height or x1 <= 0 or y1 <= 0:
                    return picture, f"a box lies outside its {image.width} x {image.height} pixels"
            return picture, image

        doubts: list[Doubt] = []
        for picture, image in parallel_map(load, pictures, self._readers):
            if isinstance(image, str):
                self.failures.append(Failure(picture.part, picture.name, image))
                continue
            if image.doubt:
                doubts = [joined_doubts([*doubts, (picture.name, 1, *image.doubt)])]
            yield picture, image
        warn_of_doubts(doubts, self._model.pixel_range)

    def _batches(self, pictures: Iterable[Picture], view: Any, size: int) -> Iterator[Any]:
        """Yields lists of (picture, image) with their views, prepared while the network runs."""
        traced = tf.function(view, input_signature=[tf.TensorSpec([], tf.string)], autograph=False)
        decode = traced.get_concrete_function()

        def prepare(loaded: tuple[Picture, CleanImage]) -> Any:
            try:
                with tf.device("/device:CPU:0"):
                    return loaded, decode(tf.constant(loaded[1].data)).numpy()
            except tf.errors.InvalidArgumentError:
                return loaded, None

        def decoded() -> Iterator[Any]:
            for loaded, pixels in parallel_map(
                prepare, self._readable(pictures), cores(), ahead=size
            ):
                if pixels is None:
                    picture = loaded[0]
                    self.failures.append(
                        Failure(picture.part, picture.name, "TensorFlow cannot decode it")
                    )
                else:
                    yield loaded, pixels

        for _, part in itertools.groupby(decoded(), lambda each: each[0][0].part):
            while batch := list(itertools.islice(part, size)):
                yield [loaded for loaded, _ in batch], np.concatenate([view for _, view in batch])

    def run(
        self, pictures: Iterable[Picture], ten_crop: bool = False, regions: bool = False
    ) -> Iterator[tuple[list[Picture], Rows]]:
        """Yields batches: a row per picture (the mean of its crops), or with `regions` per box."""
        settings = self._model.preprocessing
        if regions and settings.resize != "pad":  # Boxes need the whole picture.
            settings = dataclasses.replace(settings, resize="squash")

        def view(data: tf.Tensor) -> tf.Tensor:
            return ten_views(data, settings) if ten_crop else evaluation_view(data, settings)[None]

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
            for loaded, pixels in self._batches(pictures, view, size):
                waiting.append([picture for picture, _ in loaded])
                extra = _region_inputs(loaded, settings.resize == "pad") if regions else {}
                yield ({"image": pixels} | extra,)

        for outputs in self._predictor.run(self._model.weights, inputs(), (specs,)):
            rows = outputs["predictions"]
            if ten_crop:
                rows = {name: v.reshape(-1, 10, v.shape[1]).mean(1) for name, v in rows.items()}
            yield waiting.popleft(), rows


def _region_inputs(loaded: list[tuple[Picture, CleanImage]], padded: bool) -> Rows:
    boxes, sizes = [], []
    for owner, (picture, image) in enumerate(loaded):
        height, width = (
            (max(image.height, image.width),) * 2 if padded else (image.height, image.width)
        )
        shift = np.tile([(width - image.width) / 2, (height - image.height) / 2], 2)
        boxes += [(owner, *(shift + box)) for box in picture.boxes]
        sizes.append((height, width))
    return {"boxes": np.array(boxes, np.float32), "sizes": np.array(sizes, np.float32)}
