"""How fast this machine is, measured in a few seconds and before anything is downloaded."""

import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from polytag.data_processing.images.preprocessing import Preprocessing
from polytag.data_processing.pipeline.input_fn import RecordInput
from polytag.data_processing.records.split import Split
from polytag.models.backbones.dinov2 import DINOv2
from polytag.models.context import Context
from polytag.support.errors import UserError
from polytag.tagger.inference.frozen_features import INT8, Describer, images_at_a_time
from polytag.training.engines.devices import Devices
from polytag.training.step.model_fn import PREDICT, Params
from polytag.training.step.variable_store import VariableStore

_PROBE, _PROBE_SIZE = DINOv2(hidden_size=384, blocks=6, attention_heads=6, mlp_size=1536), 168
# bfloat16 and int8 round the features, so they are taken only where they are this much faster.
_WORTH_ROUNDING = 1.25
# int8 gains more on the candidates than on the probe, which is narrower and has fewer blocks.
_INT8_LEAD = 1.15
_EMULATION_SLOWDOWN = 10
_DECODED = 64


class Machine(NamedTuple):
    precision: str
    network_rate: float  # A transformer's multiply-adds per second, in that precision.
    solver_rate: float  # Those of NumPy's matrix products.
    decoding_seconds: float  # Per image.
    float_rate: float = 0.0  # As `network_rate`, in float32. 0 if that was not measured.


def _seconds(work: Callable[[], Any], repeats: int = 5) -> float:
    """Returns the median, after a first run that is not counted. Slow work is repeated less."""
    work()
    times: list[float] = []
    while len(times) < repeats and sum(times) < 1.0:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def is_emulated(precision: str) -> bool:
    """Such a precision is so slow that measuring the network in it would take minutes."""

    def seconds(kind: str) -> float:
        matrix = tf.ones([128, 128], kind)
        return _seconds(lambda: tf.matmul(matrix, matrix).numpy())

    return seconds(precision) > _EMULATION_SLOWDOWN * seconds("float32")


def _network_rate(devices: Devices, precision: str) -> float:
    """Returns 0 if the device lacks that precision."""
    count, params = images_at_a_time(devices), Params(store := VariableStore(0, {}))
    pixels = np.random.RandomState(0).randint(0, 256, (count, _PROBE_SIZE, _PROBE_SIZE, 3), "u1")
    describer = Describer(_PROBE, precision)
    describe = tf.function(
        lambda images: describer({"image": images}, None, PREDICT, params).predictions,
        autograph=False,
    )
    try:
        with tf.device(devices.names[0]):
            if precision == INT8:
                _PROBE(tf.constant(pixels[:1]), Context(store.get))
                weights = {name: each.numpy() for name, each in store.variables.items()}
                describer.integer_blocks = _PROBE.integer_blocks(weights)
            elif precision != "float32" and is_emulated(precision):
                return 0.0
            seconds = _seconds(lambda: describe(pixels).numpy())
    except tf.errors.OpError:
        if precision == "float32":
            raise
        return 0.0
    return max(1, len(devices.gpus)) * count * _PROBE.multiply_adds(_PROBE_SIZE) / seconds


def _decoding_seconds(split: Split) -> float:
    count = min(len(split), _DECODED)
    source = RecordInput(split, Preprocessing(224, 3, "squash", "bicubic"))
    batches = source.evaluation(count, np.arange(count))
    return _seconds(lambda: list(batches), 1) / count


def measure_machine(devices: Devices, split: Split, precisions: Iterable[str]) -> Machine:
    """It takes the first of `precisions`, unless another is clearly faster."""
    rates = {precision: _network_rate(devices, precision) for precision in precisions}
    first = next(iter(rates))
    best = max(rates, key=lambda name: rates[name] * (_WORTH_ROUNDING if name == first else 1))
    if best != first and _INT8_LEAD * rates.get(INT8, 0) > rates[best]:
        best = INT8
    if not rates[best]:
        raise UserError(f"--precision={best} is not built into this machine; leave it unset")
    matrix = np.ones((1024, 1024), np.float32)
    solver_rate = len(matrix) ** 3 / _seconds(lambda: matrix @ (matrix + 1))
    return Machine(
        best, rates[best], solver_rate, _decoding_seconds(split), rates.get("float32", 0.0)
    )
