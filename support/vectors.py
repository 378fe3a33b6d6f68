"""Standardises feature vectors, compares them, and finds their principal axes."""

from typing import NamedTuple

import numpy as np

SHARPNESS = 2.0  # Of the RBF kernel. Saved models are scored with it, so it must not change.
NEAR_COPY = 0.9  # The cosine of standardised features from which two images count as one.
_SAMPLE = 16_000  # From twice as many vectors on, a sample gives the centre and the scale.


def unit_length(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-6)


def rbf_kernel(vectors: np.ndarray, others: np.ndarray) -> np.ndarray:
    found = (SHARPNESS * vectors) @ others.T
    found -= SHARPNESS
    return np.exp(found, out=found)


class Scaling(NamedTuple):
    centre: np.ndarray
    scale: np.ndarray

    @classmethod
    def of(cls, features: np.ndarray) -> "Scaling":
        sample = features[:: max(1, len(features) // _SAMPLE)]
        return cls(sample.mean(0), 1 / (sample.std(0) + 1e-3))

    def standardised(self, features: np.ndarray) -> np.ndarray:
        return (features - self.centre) * self.scale

    def unit_vectors(self, features: np.ndarray) -> np.ndarray:
        return unit_length(self.standardised(features))


def principal_axes(vectors: np.ndarray, start: np.ndarray, rounds: int) -> np.ndarray:
    """Turns the columns of `start` towards the leading axes, by subspace iteration."""
    for _ in range(rounds):
        start = np.linalg.qr(vectors.T @ (vectors @ start))[0]
    return start
