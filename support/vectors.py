"""Standardises feature vectors, and finds their principal axes."""

from typing import NamedTuple

import numpy as np

_SAMPLE = 16_000  # From twice as many vectors on, a sample gives the centre and the scale.


class Scaling(NamedTuple):
    centre: np.ndarray
    scale: np.ndarray

    @classmethod
    def of(cls, features: np.ndarray) -> "Scaling":
        sample = features[:: max(1, len(features) // _SAMPLE)]
        return cls(sample.mean(0), 1 / (sample.std(0) + 1e-3))

    def unit_vectors(self, features: np.ndarray) -> np.ndarray:
        scaled = (features - self.centre) * self.scale
        return scaled / np.maximum(np.linalg.norm(scaled, axis=1, keepdims=True), 1e-6)
