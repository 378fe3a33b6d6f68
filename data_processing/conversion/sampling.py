"""Cuts a conversion down to the images that there is time for."""

import contextlib
import itertools
import time
from collections.abc import Iterable

import numpy as np

from polytag.data_processing.conversion.catalog import Item
from polytag.data_processing.conversion.settings import Conversion
from polytag.data_processing.conversion.shard_writer import as_record
from polytag.data_processing.images.formats import BadImage
from polytag.data_processing.images.near_duplicates import perceptual_hash
from polytag.support.process import cores

_MOST_TIMED, _SECONDS_OF_TIMING, _FEWEST_HELD_OUT = 16, 1.0, 500


def _seconds_per_image(settings: Conversion, items: Iterable[Item]) -> float:
    """That includes an image's perceptual hash, which its user will need."""
    start, times = time.monotonic(), list[float]()
    for item in itertools.islice(items, _MOST_TIMED):
        with contextlib.suppress(BadImage):
            how = str(settings.images), settings.max_side, settings.pixel_range
            perceptual_hash(as_record(item, 0, *how)[0].image)
        times.append(time.monotonic() - start)
        if times[-1] > _SECONDS_OF_TIMING:
            break
    each = np.diff(times) if times[1:] else times  # The first also loads the decoders.
    return float(np.mean(each)) / (settings.workers or cores())


def sampled(
    settings: Conversion, items: Iterable[Item], masks: list[np.ndarray], classes: int
) -> list[np.ndarray]:
    """Keeps the same share of each split: its first items, which are in a random order."""
    if not settings.limit:
        return masks
    images = int(masks[0].sum())
    share = settings.limit(images, classes, _seconds_per_image(settings, items)) / images
    return [
        mask & (mask.cumsum() <= max(_FEWEST_HELD_OUT, round(share * mask.sum()))) for mask in masks
    ]
