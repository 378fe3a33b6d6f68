"""The interface of whatever runs a network."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from polytag.support.batch_limit import BatchLimit

_LARGEST_SMALL = 20_000_000  # In bytes.


class Outputs(NamedTuple):
    """Each has a row per image, or per box."""

    scores: np.ndarray
    features: np.ndarray
    logits: np.ndarray | None = None  # An export has none.


class Runtime(Protocol):
    batch_size: int  # A larger batch would only cost memory.
    concurrency: int  # The number of batches that it gains from being given at a time.

    def __call__(self, pixels: np.ndarray, **regions: np.ndarray) -> Outputs:
        """Takes preprocessed uint8 images. Any thread may call it at any time."""


def is_small(network: Path) -> bool:
    """Its ops are too short to share out, so it is quickest with an image on each core."""
    return sum(p.stat().st_size for p in network.parent.glob(f"{network.name}*")) <= _LARGEST_SMALL


def within_memory(
    limit: BatchLimit, run: Callable[..., Outputs], pixels: np.ndarray, **regions: np.ndarray
) -> Outputs:
    """Calls `run` as a runtime is called, on as many images at a time as fit the device."""

    def on_rows(rows: slice | None) -> Outputs:
        if not (rows and regions):
            return run(pixels[rows or slice(None)], **regions)
        owners = regions["boxes"][:, 0]
        boxes = regions["boxes"][(owners >= rows.start) & (owners < rows.stop)]
        boxes[:, 0] -= rows.start
        return run(pixels[rows], boxes=boxes, sizes=regions["sizes"][rows])

    first, *rest = limit.in_parts(len(pixels), on_rows)
    if not rest:
        return first
    given = (each for each in zip(first, *rest, strict=True) if each[0] is not None)
    return Outputs(*map(np.concatenate, given))
