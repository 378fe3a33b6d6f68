"""Logistic regression on a few inputs, with a normal prior."""

import numpy as np
from scipy import special

_STEPS, _DAMPING = 16, 0.7


def fit_logistic(
    inputs: np.ndarray, labels: np.ndarray, usual: np.ndarray, pull: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the likeliest weights and their covariance. `pull` is each one's prior precision."""
    weights = usual.astype(float)
    for _ in range(_STEPS):
        chances = special.expit(inputs @ weights)
        curvature = (inputs.T * chances * (1 - chances)) @ inputs + np.diag(pull)
        slopes = inputs.T @ (chances - labels) + pull * (weights - usual)
        weights = weights - _DAMPING * np.linalg.solve(curvature, slopes)
    return weights, np.linalg.inv(curvature)
