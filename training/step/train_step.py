"""One optimizer step on one replica. Both engines run exactly this."""

import dataclasses
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from polytag.data_processing.pipeline.augmentation import finish_views
from polytag.settings.clock import Clock
from polytag.settings.config import TrainingConfig
from polytag.support.errors import UserError
from polytag.training.step.host import HOST, Packing, read_request
from polytag.training.step.model_fn import TRAIN, ModelFn, Params, StepSpec
from polytag.training.step.optimizers import Optimizer, averages, update_averages
from polytag.training.step.replica import Replica
from polytag.training.step.schedules import learning_rate
from polytag.training.step.variable_store import VariableStore, tensorflow_variable
from polytag.training.variable_names import OPTIMIZER, RATE_SCALE, STEP

_FIRST_LOSS_SCALE, _STEPS_TO_DOUBLE = 2.0**10, 1000


def _trainable(spec: StepSpec, params: Params) -> list[str]:
    store = params.store
    if spec.trainable is None:
        names = list(store.trainable)
    else:
        by_identity = {id(variable): name for name, variable in store.variables.items()}
        by_identity |= {id(params.replica.local(v)): n for n, v in store.variables.items()}
        names = [by_identity.get(id(tensorflow_variable(v)), "") for v in spec.trainable]
    if not names or "" in names:
        raise UserError("model_fn must get what it trains from params.part or params.variable")
    return names


def _averaged_names(store: VariableStore, trained: list[str], statistics: Any) -> list[str]:
    of_parts = [
        name
        for name, variable in store.variables.items()
        if name.startswith("parts/") and variable.dtype == tf.float32
    ]
    return sorted({*trained, *statistics, *of_parts})


def _scalar(params: Params, name: str, start: float, dtype: str = "float32") -> tf.Variable:
    return params.variable(name, [], start, trainable=False, dtype=dtype)


def _loss_scale(params: Params) -> tuple[tf.Variable, tf.Variable]:
    return (
        _scalar(params, OPTIMIZER + "loss_scale", _FIRST_LOSS_SCALE),
        _scalar(params, OPTIMIZER + "finite_steps", 0),
    )


def _apply_unless_overflowed(params: Params, gradients: Any, apply: Callable[[], Any]) -> Any:
    """float16: an overflow skips the update and halves the scale; a calm stretch doubles it."""
    scale, calm = _loss_scale(params)
    finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(g)) for g in gradients.values()])
    streak = tf.where(finite, calm + 1, 0.0)
    factor = tf.where(finite, tf.where(streak >= _STEPS_TO_DOUBLE, 2.0, 1.0), 0.5)
    return tf.group(
        tf.cond(finite, apply, tf.no_op),
        scale.assign(tf.clip_by_value(scale * factor, 2.0**-14, 2.0**24)),
        calm.assign(streak % _STEPS_TO_DOUBLE),
    )


@dataclass
class TrainStep:
    model_fn: ModelFn
    config: TrainingConfig
    clock: Clock

    def _begin(
        self, store: VariableStore, replica: Replica, batch: Any, step: tf.Tensor
    ) -> tuple[Params, Any]:
        features, labels = batch
        params = Params(store, replica, batch_size=self.config.batch_size, valid=features["valid"])
        _scalar(params, STEP, 0, "int64")
        labels, pooled = self.model_fn.prepare(labels, params.valid)
        return dataclasses.replace(params, step=step, pooled=replica.sum(pooled)), labels

    def create_variables(self, store: VariableStore, batch: Any) -> None:
        """Traced once by the native engine, so that no variable is created inside a replica."""
        params, labels = self._begin(store, Replica(), batch, tf.constant(0, tf.int64))
        spec = self.model_fn(batch[0], labels, TRAIN, params)
        names = _trainable(spec, params)
        Optimizer(self.config, params, names)
        _scalar(params, RATE_SCALE, 1.0)
        if self.config.ema_decay:
            averages(params, _averaged_names(store, names, spec.statistics))
        if self.model_fn.scales_loss:
            _loss_scale(params)

    def _forward_backward(self, params: Params, features: Any, labels: Any) -> dict[str, Any]:
        """Results in "summed" add up over replicas and accumulation steps."""
        parts = params.replica.count * self.config.grad_accum_steps
        scale = _loss_scale(params)[0].read_value() if self.model_fn.scales_loss else None
        with tf.GradientTape() as tape:
            spec = self.model_fn(features, labels, TRAIN, params)
            extra = tf.add_n([0.0, *(tf.cast(x, tf.float32) for x in spec.regularization)]) / parts
            objective = spec.loss + extra
            if scale is not None:
                objective *= scale
        names = _trainable(spec, params)
        # Keras reads the mirrored variable; `params.variable` hands out this device's copy.
        sources = [params.store.variables[name] for name in names]
        sources = [
            source if name.startswith("parts/") else params.replica.local(source)
            for name, source in zip(names, sources, strict=True)
        ]
        found = zip(names, tape.gradient(objective, sources), strict=True)
        gradients = {name: tf.convert_to_tensor(g) for name, g in found if g is not None}
        if not gradients:
            raise UserError("the loss does not depend on any trainable variable")
        if scale is not None:
            gradients = {name: gradient / scale for name, gradient in gradients.items()}
        return {
            "summed": {
                "gradients": gradients,
                "statistics": {
                    k: v / parts if parts > 1 else v for k, v in spec.statistics.items()
                },
                "scalars": {"cross_entropy": spec.loss, "regularization": extra} | spec.tallies,
            },
            "updates": spec.updates,
            "per_image": spec.per_image,
            "summaries": {name: tf.convert_to_tensor(v) for name, v in spec.summaries.items()},
        }

    def _accumulate(self, params: Params, features: Any, labels: Any) -> dict[str, Any]:
        count = self.config.grad_accum_steps
        if count == 1 and not self.config.xla:
            return self._forward_backward(params, features, labels)

        # XLA takes only this part: it cannot compile the exchange of gradients.
        @tf.function(jit_compile=self.config.xla or None, autograph=False)
        def micro_batch(features: Any, labels: Any, step: Any, pooled: Any) -> Any:
            own = dataclasses.replace(params, step=step, pooled=pooled, valid=features["valid"])
            return self._forward_backward(own, features, labels)

        rows = params.valid.shape[0] // count
        total: dict[str, Any] = {}
        for start in range(0, rows * count, rows):
            # Slices, since a GPU cannot split booleans or int64.
            part = operator.itemgetter(slice(start, start + rows))
            batch = tf.nest.map_structure(part, (features, labels))
            # One micro-batch at a time, so that only one set of activations is alive.
            with tf.control_dependencies(tf.nest.flatten(total.get("summed", []))):
                result = micro_batch(*batch, params.step, params.pooled)
            if total:
                result["summed"] = tf.nest.map_structure(tf.add, total["summed"], result["summed"])
                result["per_image"] = {
                    name: tf.concat([total["per_image"][name], rows], 0)
                    for name, rows in result["per_image"].items()
                }
            total = result
        return total

    def __call__(
        self, store: VariableStore, batch: Any, request: tf.Tensor
    ) -> tuple[dict[str, Any], Any]:
        """Returns the step's outputs, for `to_fetch`, and the op that updates the variables.

        `request` is a `Request`'s vector, on the host.
        """
        config, replica = self.config, Replica.current()
        step, votes = read_request(request)
        batch = finish_views(batch[0]), batch[1]
        params, labels = self._begin(store, replica, batch, step)
        result = self._accumulate(params, batch[0], labels)
        result["summed"]["control"] = {
            "requests": tf.identity(votes),
            "images": tf.reduce_sum(tf.cast(params.valid, tf.float32)),
        }
        summed = replica.sum(result["summed"])
        late_updates, reported = self.model_fn.finish(result["per_image"], labels, params)

        optimizer = Optimizer(config, params, summed["gradients"])
        gradients = optimizer.complete(summed["gradients"])
        with tf.device(HOST):
            scheduled = learning_rate(config, self.clock, step)
        rate = scheduled * _scalar(params, RATE_SCALE, 1.0)
        factors = {name: self.model_fn.relative_rate(name) for name in gradients}
        rates = {name: rate if factor == 1 else rate * factor for name, factor in factors.items()}
        scalars = summed["scalars"] | {"learning_rate": rate}
        # An epoch's last batch is filled with repeats, which add nothing to the losses' sums.
        real = self.model_fn.share_in_loss(summed["control"]["images"] / config.batch_size)
        scalars |= {
            n: v / real for n, v in scalars.items() if n.endswith(("cross_entropy", "/loss"))
        }
        scalars["regularization"] += optimizer.penalty()
        scalars["loss"] = scalars["cross_entropy"] + scalars["regularization"]
        values = summed["statistics"] | result["updates"] | late_updates
        outputs = (scalars["loss"], scalars, summed["control"], reported)
        self._packing = Packing(outputs)
        packed = self._packing.pack(outputs)

        # A graph has no order of its own: nothing may change before everything has been read.
        before = tf.nest.flatten([gradients, values, packed])
        with tf.control_dependencies([tf.group(before)]):
            changes = [
                replica.local(store.variables[name]).assign(value, read_value=False)
                for name, value in (values | {STEP: params.step + 1}).items()
            ]

            def apply() -> Any:
                return optimizer.apply(gradients, rates, params.step)

            scaled = self.model_fn.scales_loss
            changes.append(
                _apply_unless_overflowed(params, gradients, apply) if scaled else apply()
            )
        if not tf.compat.v1.executing_eagerly_outside_functions():
            changes += [update for part in store.parts.values() for update in part.updates]
        done = tf.group(changes)
        if config.ema_decay:
            names = _averaged_names(store, list(gradients), summed["statistics"])
            with tf.control_dependencies([done]):
                done = update_averages(config, params, names)
        self._packing_with_summaries = Packing((packed, result["summaries"]))
        return {"packed": packed, "summaries": result["summaries"]}, done

    def to_fetch(self, outputs: dict[str, Any], summarise: bool) -> dict[str, list[tf.Tensor]]:
        """What the host copies. The first value of "packed" is the loss, for the Estimator."""
        if not summarise:
            return {"packed": outputs["packed"]}
        both = outputs["packed"], outputs["summaries"]
        return {"with_summaries": self._packing_with_summaries.pack(both)}

    def unpacked(self, fetched: dict[str, Any]) -> dict[str, Any]:
        packed, summaries = fetched.get("packed"), {}
        if packed is None:
            packed, summaries = self._packing_with_summaries.unpack(fetched["with_summaries"])
        _, scalars, control, reported = self._packing.unpack(packed)
        found = {"scalars": scalars, "control": control, "reported": reported}
        return found | {"summaries": summaries}
