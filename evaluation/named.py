"""Metrics of one output of a user's model, by name or as a function."""

from typing import Any

import numpy as np

from polytag.evaluation.metrics import Evaluator
from polytag.evaluation.names import ABOUT_MAP, METRIC_NAMES
from polytag.support.errors import UserError

_TAG_METRICS = [name for name in METRIC_NAMES if name != "loss"] + list(ABOUT_MAP)


def _accuracy(labels: np.ndarray, output: np.ndarray) -> float:
    if output.ndim == 1 or output.shape[-1] == 1:
        return float(np.mean((output.ravel() > 0) == (labels.ravel() >= 0.5)))
    best = output.argmax(-1)
    if labels.shape == output.shape:
        return float(np.mean(np.take_along_axis(labels, best[..., None], -1) >= 0.5))
    return float(np.mean(best == labels.reshape(best.shape)))


_PLAIN = {
    "accuracy": _accuracy,
    "mse": lambda labels, output: np.mean(np.square(output - labels.reshape(output.shape))),
    "mae": lambda labels, output: np.mean(np.abs(output - labels.reshape(output.shape))),
}


def check_metric(metric: Any) -> None:
    if not callable(metric) and metric not in (*_PLAIN, *_TAG_METRICS):
        raise UserError(
            f"metrics: {metric!r} is no function and none of {[*_PLAIN, *_TAG_METRICS]}"
        )


def _tag_metrics(labels: np.ndarray, logits: np.ndarray) -> dict[str, float]:
    if labels.shape != logits.shape:
        labels = labels.reshape(-1, 1) == np.arange(logits.shape[1])
    evaluator = Evaluator(logits.shape[1])
    evaluator.add(np.exp(-np.logaddexp(0, -logits)), labels.astype(np.float32), logits)
    return evaluator.result()


def compute_metrics(metrics: list[Any], labels: np.ndarray, output: np.ndarray) -> dict[str, float]:
    """Named metrics take `output` as logits. Functions and Keras metrics get it as it is."""
    results, of_tags = {}, None
    for metric in metrics:
        check_metric(metric)
        if hasattr(metric, "update_state"):
            metric.reset_state()
            metric.update_state(labels, output)
            results[metric.name] = float(metric.result())
        elif callable(metric):
            results[getattr(metric, "__name__", "metric")] = float(np.mean(metric(labels, output)))
        elif metric in _PLAIN:
            results[metric] = float(_PLAIN[metric](labels, output))
        else:
            of_tags = of_tags or _tag_metrics(labels, output)
            results[metric] = of_tags[metric]
    return results
