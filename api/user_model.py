"""Wraps a user's model function: matches labels, losses and metrics to its outputs."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from polytag.data_processing.pipeline.parsing import dense_labels
from polytag.evaluation.named import check_metric
from polytag.losses import LOSSES
from polytag.support.errors import UserError
from polytag.training.step.model_fn import PREDICT, ModelFn, Params, Spec, StepSpec

UserFunction = Callable[[Any, Any, str, Params], Spec]
_TAG_LOSSES = ("bce", "focal", "asl", "softmax")  # Those that need no state and no special head.
_DISTANCES = {"mse": tf.square, "mae": tf.abs}


def named_outputs(predictions: Any) -> dict[str, Any]:
    if isinstance(predictions, Mapping):
        return dict(predictions)
    if isinstance(predictions, list | tuple):
        return {f"output_{number}": value for number, value in enumerate(predictions)}
    return {"output": predictions}


def by_output(values: Any, names: list[str], what: str) -> dict[str, Any]:
    """A dict goes by name and a list by place; anything else is for every output."""
    if isinstance(values, Mapping):
        if unknown := [name for name in values if name not in names]:
            raise UserError(f"{what}: no output is named {unknown[0]!r}; the outputs are {names}")
        found = dict(values)
    elif isinstance(values, list | tuple):
        if len(values) != len(names):
            raise UserError(f"{what}: a list of {len(values)} for the {len(names)} outputs {names}")
        found = dict(zip(names, values, strict=True))
    else:
        found = dict.fromkeys(names, values)
    return {name: value for name, value in found.items() if value is not None}


def labels_of(name: str, labels: Any, names: list[str]) -> Any:
    if isinstance(labels, Mapping):
        if name not in labels:
            raise UserError(f"labels: the output {name!r} has none; there are {list(labels)}")
        return labels[name]
    return by_output(labels, names, "labels")[name]


def metrics_by_output(metrics: Any, names: list[str]) -> dict[str, list[Any]]:
    if len(names) == 1 and isinstance(metrics, list | tuple):
        metrics = [tf.nest.flatten(metrics)]
    found = by_output(metrics, names, "metrics")
    return {name: list(m) if isinstance(m, list | tuple) else [m] for name, m in found.items()}


def _named_loss(name: str, labels: tf.Tensor, output: tf.Tensor) -> tf.Tensor:
    if name not in _TAG_LOSSES and name not in _DISTANCES:
        raise UserError(f"loss: {name!r} is none of {[*_TAG_LOSSES, *_DISTANCES]}")
    if name == "softmax" and labels.dtype.is_integer and labels.shape[1:] != output.shape[1:]:
        labels = tf.one_hot(tf.reshape(tf.cast(labels, tf.int32), [-1]), output.shape[-1])
    labels = tf.cast(labels, tf.float32)
    if labels.shape.rank == output.shape.rank - 1 and output.shape[-1] == 1:
        labels = labels[..., None]
    if not labels.shape.is_compatible_with(output.shape):
        raise UserError(
            f"loss {name!r}: labels of shape {labels.shape} for an output of {output.shape}"
        )
    if name in _DISTANCES:
        return _DISTANCES[name](output - labels)
    return tf.reduce_sum(LOSSES.create(name, {})(output, labels), -1)


def _share_of_batch(loss: tf.Tensor, rows: tf.Tensor, params: Params) -> tf.Tensor:
    """A scalar is the mean over this device's examples; any other has a row for each."""
    loss = tf.cast(loss, tf.float32)
    if loss.shape.rank == 0:
        share = loss * tf.cast(rows, tf.float32) / params.batch_size
        if params.valid is None:
            return share
        # Repeats that fill a batch cannot be taken out of it, so only the logged value is scaled.
        return share - tf.stop_gradient(share * tf.reduce_mean(tf.cast(~params.valid, tf.float32)))
    per_example = tf.reduce_mean(tf.reshape(loss, [rows, -1]), 1)
    if params.valid is not None:
        per_example = tf.where(params.valid, per_example, 0.0)
    return tf.reduce_sum(per_example) / params.batch_size


def _as_lists(nest: Any) -> Any:
    return [_as_lists(item) for item in nest] if isinstance(nest, tuple) else nest


@dataclass
class UserModelFn(ModelFn):
    function: UserFunction
    class_num: int = 0  # Set when the batches come from records.

    def prepare(self, labels: Any, valid: Any) -> tuple[Any, dict[str, tf.Tensor]]:
        return (dense_labels(labels, self.class_num) if self.class_num else labels), {}

    def _losses(self, spec: Spec, outputs: dict[str, Any], labels: Any, params: Params) -> Any:
        """Returns the weighted total, and each output's own loss."""
        names = list(outputs)
        rows = tf.shape(outputs[names[0]])[0]
        weights = by_output(spec.loss_weights, names, "loss_weights")
        if tf.is_tensor(spec.loss) and (len(names) > 1 or not weights):
            if weights:
                raise UserError("loss_weights needs a loss for each output, not one tensor")
            return _share_of_batch(spec.loss, rows, params), {}
        parts = {}
        for name, loss in by_output(spec.loss, names, "loss").items():
            if isinstance(loss, str):
                output = tf.cast(outputs[name], tf.float32)
                loss = _named_loss(loss, labels_of(name, labels, names), output)
            elif callable(loss):  # A Keras loss's `call` gives a value per example.
                loss = getattr(loss, "call", loss)(labels_of(name, labels, names), outputs[name])
            if not tf.is_tensor(loss):
                raise UserError(
                    f"loss: {name!r} needs a name, a function or a tensor, not {loss!r}"
                )
            parts[name] = _share_of_batch(loss, rows, params)
        if not parts:
            raise UserError("model_fn must return a Spec with a loss, except when predicting")
        total = tf.add_n([weights.get(name, 1.0) * part for name, part in parts.items()])
        return total, {f"{name}/loss": part for name, part in parts.items() if len(names) > 1}

    def build(self, features: Any, labels: Any, mode: str, params: Params) -> StepSpec:
        if "inputs" in features:
            inputs = _as_lists(features["inputs"])
        else:
            inputs = tf.cast(features["image"], tf.float32) / 127.5 - 1
        spec = self.function(inputs, _as_lists(labels), mode, params)
        if not isinstance(spec, Spec):
            raise UserError(f"model_fn must return a polytag.Spec, not {type(spec).__name__}")
        outputs = named_outputs(spec.predictions)
        if not outputs or not all(tf.is_tensor(v) and v.shape.rank for v in outputs.values()):
            raise UserError(
                "predictions must be a tensor with a row per example, or a list or dict of such"
            )
        for metrics in metrics_by_output(spec.metrics, list(outputs)).values():
            for metric in metrics:
                check_metric(metric)
        step = StepSpec(
            **{field.name: getattr(spec, field.name) for field in dataclasses.fields(Spec)}
        )
        if mode != PREDICT:
            step.loss, step.tallies = self._losses(spec, outputs, labels, params)
            of_parts = [loss for part in params.store.outer_parts() for loss in part.losses]
            step.regularization = [*spec.regularization, *of_parts]
        return step
