"""Which unlabelled images would teach a model the most.

The least certain images alone are worse than a random draw: they resemble each other, or nothing.
So an image is chosen for the uncertainty of all the images that it stands for, being more like
them than any image chosen before it.
"""

import heapq

import numpy as np
from scipy import special

from polytag.support.console import progress
from polytag.support.vectors import Scaling, rbf_kernel

AT_A_TIME = 5000  # Images that are compared with each other.


def uncertainty(scores: np.ndarray) -> np.ndarray:
    """The entropy of each image's tags."""
    return (special.entr(scores) + special.entr(1 - scores)).sum(1)


def _covering(points: np.ndarray, weights: np.ndarray, count: int) -> list[int]:
    """Greedy. Gains only shrink, so an earlier gain bounds the present one."""
    alike = rbf_kernel(points, points)
    covered, chosen = np.zeros(len(points), np.float32), list[int]()
    waiting = sorted(zip((-(alike @ weights)).tolist(), range(len(points)), strict=True))
    while len(chosen) < count:
        _, image = heapq.heappop(waiting)
        gain = float(np.maximum(alike[image] - covered, 0) @ weights)
        if waiting and gain < -waiting[0][0]:
            heapq.heappush(waiting, (-gain, image))
        else:
            chosen.append(image)
            np.maximum(covered, alike[image], out=covered)
    return chosen


def most_instructive(features: np.ndarray, weights: np.ndarray, count: int) -> np.ndarray:
    """The rows of `count` images, the most instructive first. `weights` are their uncertainties."""
    count, blocks = min(count, len(features)), -(-len(features) // AT_A_TIME)
    scaling = Scaling.of(features[::blocks].astype(np.float32))
    order = np.empty(count, int)
    for block in progress(range(min(blocks, count)), desc="choosing", unit="block"):
        points = scaling.unit_vectors(features[block::blocks])
        own = _covering(points, weights[block::blocks], len(order[block::blocks]))
        order[block::blocks] = block + blocks * np.array(own)
    return order
