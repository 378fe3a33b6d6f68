"""Update rules, weight decay, clipping and the moving average, as ops on one device's variables."""

from collections.abc import Iterable, Mapping
from typing import Any

import tensorflow as tf

from polytag.settings.config import TrainingConfig
from polytag.training.step.model_fn import Params
from polytag.training.variable_names import AVERAGE, OPTIMIZER

_SLOTS = {
    "sgd": (),
    "mom": ("momentum",),
    "sgdw": ("momentum",),
    "adam": ("m", "v"),
    "adamw": ("m", "v"),
}
_BETA1, _BETA2, _EPSILON = 0.9, 0.999, 1e-8


def ramped_decay(limit: float, step: tf.Tensor, horizon: float) -> tf.Tensor:
    """A moving average's decay that starts at 0, so that it spans about 1 / horizon of the run."""
    done = tf.cast(step, tf.float32)
    return tf.minimum(limit, done / (done + horizon))


class Optimizer:
    """Its state is in the store, so making one again finds the same slots."""

    def __init__(self, config: TrainingConfig, params: Params, names: Iterable[str]) -> None:
        self._config = config
        store = params.store
        self._weights = {name: params.replica.local(store.variables[name]) for name in names}
        self._decayed = [name for name in self._weights if name in store.decayed]
        self._decoupled = config.optimizer in ("adamw", "sgdw")
        self._slots = {
            name: [
                params.variable(f"{OPTIMIZER}{slot}/{name}", weight.shape, trainable=False)
                for slot in _SLOTS[config.optimizer]
            ]
            for name, weight in self._weights.items()
        }

    def penalty(self) -> tf.Tensor:
        """The L2 term of the loss."""
        if self._decoupled or not self._config.weight_decay or not self._decayed:
            return tf.constant(0.0)
        squares = tf.add_n([tf.nn.l2_loss(self._weights[name]) for name in self._decayed])
        return self._config.weight_decay * squares

    def complete(self, gradients: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        """Adds the L2 term's gradient to the summed gradients, then clips them."""
        config, total = self._config, dict(gradients)
        if config.weight_decay and not self._decoupled:
            for name in self._decayed:
                total[name] += config.weight_decay * self._weights[name]
        if config.clip_norm:
            clipped, _ = tf.clip_by_global_norm(list(total.values()), config.clip_norm)
            total = dict(zip(total, clipped, strict=True))
        return total

    def _update(self, name: str, gradient: tf.Tensor, rate: tf.Tensor, powers: Any) -> Any:
        weight = self._weights[name].handle
        slots = [slot.handle for slot in self._slots[name]]
        if not slots:
            return tf.raw_ops.ResourceApplyGradientDescent(var=weight, alpha=rate, delta=gradient)
        if len(slots) == 1:  # Unlike Keras' SGD, this keeps the rate out of the velocity.
            return tf.raw_ops.ResourceApplyMomentum(
                var=weight,
                accum=slots[0],
                lr=rate,
                grad=gradient,
                momentum=self._config.opt_momentum,
            )
        return tf.raw_ops.ResourceApplyAdam(
            var=weight,
            m=slots[0],
            v=slots[1],
            beta1_power=powers[0],
            beta2_power=powers[1],
            lr=rate,
            beta1=_BETA1,
            beta2=_BETA2,
            epsilon=_EPSILON,
            grad=gradient,
        )

    def apply(self, gradients: Mapping[str, tf.Tensor], rates: Any, step: tf.Tensor) -> Any:
        """`rates` has the learning rate of each variable, by name."""
        config = self._config
        powers = [beta ** tf.cast(step + 1, tf.float32) for beta in (_BETA1, _BETA2)]
        updates = []
        for name, gradient in gradients.items():
            rate, shrunk = rates[name], []
            if self._decoupled and config.weight_decay and name in self._decayed:
                weight = self._weights[name]
                shrunk = [
                    weight.assign(weight * (1 - rate * config.weight_decay), read_value=False)
                ]
            with tf.control_dependencies(shrunk):
                updates.append(self._update(name, gradient, rate, powers))
        return tf.group(updates)


def averages(params: Params, names: Iterable[str]) -> list[tuple[tf.Variable, tf.Variable]]:
    """(moving average, variable) for each name."""
    pairs = []
    for name in names:
        variable = params.replica.local(params.store.variables[name])
        pairs.append((params.variable(AVERAGE + name, variable.shape, trainable=False), variable))
    return pairs


def update_averages(config: TrainingConfig, params: Params, names: Iterable[str]) -> Any:
    """The first step copies the weights, so their starting values never weigh on a short run."""
    share = 1 - ramped_decay(config.ema_decay, params.step, 9)
    return tf.group(
        [
            tf.raw_ops.ResourceApplyGradientDescent(
                var=average.handle, alpha=share, delta=average.read_value() - variable.read_value()
            )
            for average, variable in averages(params, names)
        ]
    )
