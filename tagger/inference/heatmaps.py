"""Finds where in a picture each tag is. This module needs no TensorFlow for an export."""

import dataclasses
import itertools
import math

import numpy as np

from polytag.data_processing.images.formats import BadImage
from polytag.data_processing.images.preprocessing import Preprocessing, preprocess
from polytag.data_processing.sources.picture import Picture
from polytag.support.parallel import in_batches
from polytag.tagger.inference.batches import refuse
from polytag.tagger.inference.opening import OpenedModel

_ROUNDING = 1e-3  # What float32 alone can leave in a map, in logits for all its cells together.
_CELLS, _COVERED = 8, 2  # Per side: of an export's maps, and of the square that is covered.


def whole_view(settings: Preprocessing) -> Preprocessing:
    """A model that crops would leave the picture's edges without a map."""
    return settings if settings.resize == "pad" else dataclasses.replace(settings, resize="squash")


def without_padding(
    maps: np.ndarray, settings: Preprocessing, height: int, width: int
) -> np.ndarray:
    """Takes [classes, rows, columns] over a model input, and stretches the picture's part of it."""
    for axis, side in ((1, height), (2, width)) if settings.resize == "pad" else ():
        count = maps.shape[axis]
        places = 0.5 + ((np.arange(count) + 0.5) / count - 0.5) * side / max(height, width)
        maps = maps.take((places * count).astype(int), axis)
    return np.ascontiguousarray(maps, np.float32)


def _by_occlusion(model: OpenedModel, pixels: np.ndarray) -> np.ndarray:
    """Measures how far each logit falls when a part is covered, which takes only scores."""
    edges, colour = np.arange(_CELLS + 1) * len(pixels) // _CELLS, pixels.mean((0, 1))
    corners = list(itertools.product(range(_CELLS - _COVERED + 1), repeat=2))

    def covered(top: int, left: int) -> np.ndarray:
        rows, columns = (slice(edges[at], edges[at + _COVERED]) for at in (top, left))
        (copy := pixels.copy())[rows, columns] = colour
        return copy

    inputs = itertools.chain([pixels], itertools.starmap(covered, corners))
    batches = map(np.stack, in_batches(inputs, model.runtime.batch_size))
    scores = np.concatenate([model.runtime(batch).scores for batch in batches])
    whole, *others = model.description.as_logits(scores)
    sums, counts = np.zeros((_CELLS, _CELLS, len(whole))), np.zeros((_CELLS, _CELLS, 1))
    for (top, left), logits in zip(corners, others, strict=True):
        square = slice(top, top + _COVERED), slice(left, left + _COVERED)
        sums[square] += whole - logits
        counts[square] += 1
    return sums / counts


def heatmaps_of(model: OpenedModel, picture: Picture) -> np.ndarray:
    """Returns float32 [classes, rows, columns] over the whole upright picture."""
    settings = whole_view(model.description.preprocessing)
    try:
        photo = picture.load(settings, model.description.pixel_range)
    except BadImage as error:
        refuse(picture, str(error))
    pixels = preprocess(photo, settings)
    maps = run(pixels) if (run := model.heatmap_runtime) else _by_occlusion(model, pixels)
    # A tag that is scored by its name, or by the class token alone, depends on no single patch.
    if run and (is_flat := np.ptp(maps, (0, 1)) <= _ROUNDING / math.prod(maps.shape[:2])).any():
        cells = (np.arange(count) * _CELLS // count for count in maps.shape[:2])
        maps = np.where(is_flat, _by_occlusion(model, pixels)[np.ix_(*cells)], maps)
    return without_padding(maps.transpose(2, 0, 1), settings, photo.height, photo.width)
