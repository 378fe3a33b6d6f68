"""Full memory and TF32, with a CPU that plays the GPU."""

import types

import numpy as np
import pytest
import tensorflow as tf

import polytag
from polytag.support.batch_limit import BatchLimit
from polytag.tagger.doctor import fitting_batch, speeds
from polytag.tagger.inference import onnx_runtime
from polytag.tagger.inference.runtime import Outputs, within_memory
from polytag.tagger.inference.tensorflow_runtime import TensorFlowRuntime
from polytag.tagger.train.validation import Validator
from polytag.training.cluster import Cluster
from polytag.training.engines import make_engine
from polytag.training.engines.devices import Devices
from polytag.training.step.model_fn import ModelFn, StepSpec
from tests.helpers import coloured_images, train, untrained

uses_tf32 = tf.config.experimental.tensor_float_32_execution_enabled


class Doubler(ModelFn):
    """It runs out of memory on more than three images."""

    def build(self, features, labels, mode, params):
        def double(values):
            if len(values) > 3:
                raise MemoryError
            return 2 * values

        return StepSpec(tf.ensure_shape(tf.numpy_function(double, [features], tf.int64), [None]))


@pytest.mark.engines
def test_prediction_goes_on_with_smaller_batches(engine, capsys):
    def batches():
        numbers = (
            tf.data.Dataset.range(2).batch(2).concatenate(tf.data.Dataset.range(2, 30).batch(12))
        )
        return numbers.map(lambda each: (each,))

    found = make_engine(engine, Devices(), Cluster()).predict(Doubler(), {}, batches)
    assert np.concatenate([each["predictions"] for each in found]).tolist() == [*range(0, 60, 2)]
    assert capsys.readouterr().err.count("out of memory") == 2


def test_boxes_stay_with_their_images_in_a_smaller_batch():
    def run(pixels, boxes, sizes):
        if len(pixels) > 2:
            raise MemoryError
        owners = boxes[:, 0].astype(int)
        return Outputs(pixels[owners], sizes[owners] + boxes[:, 1])

    boxes, five = np.float32([[0, 10], [2, 20], [2, 30], [3, 40], [4, 50]]), np.arange(5)
    limit = BatchLimit(lambda error: isinstance(error, MemoryError))
    scores, features, logits = within_memory(limit, run, five, boxes=boxes, sizes=five)
    assert (scores.tolist(), features.tolist(), logits) == (
        [0, 2, 2, 3, 4],
        [10, 22, 32, 43, 54],
        None,
    )


def test_one_image_that_does_not_fit_is_an_error():
    with pytest.raises(ZeroDivisionError):
        BatchLimit(lambda _: True).in_parts(4, lambda _: 1 / 0)


@pytest.mark.parametrize(
    ("most", "advice"),
    [
        (20, "--batch_size=24 fits. Give that, or keep the batch with --grad_accum_steps=4"),
        (0, "one"),
    ],
)
def test_training_names_a_batch_that_it_has_tried(monkeypatch, most, advice):
    monkeypatch.setattr(fitting_batch, "make_engine", lambda *_: None)
    monkeypatch.setattr(speeds, "step_rate", lambda _, config, model: config.batch_size <= most)
    model = untrained("mlimages", 18, 3, batch_size=96)
    assert advice in fitting_batch.advice_on_memory(model, replicas=2)


@pytest.mark.parametrize("flags", [{}, {"precision": "float32"}])
def test_only_steps_of_no_stated_precision_use_tf32(tiny, data, tmp_path, monkeypatch, flags):
    seen = {}

    class Watch(polytag.Hook):
        def after_step(self, run, result):
            seen["step"] = uses_tf32()
            if result.step == 2:
                run.stop(interrupted=True)

    monkeypatch.setattr(Validator, "validate", lambda *_: seen.update(validation=uses_tf32()) or {})
    train([Watch()], data_dir=data, model_dir=tmp_path, test_interval=1, **flags)
    assert seen == {"step": not flags, "validation": False}
    assert uses_tf32()


def test_scores_are_without_tf32_and_the_callers_setting_stays(shipped, monkeypatch):
    seen, run = [], TensorFlowRuntime._run
    monkeypatch.setattr(TensorFlowRuntime, "_run", lambda *a: seen.append(uses_tf32()) or run(*a))
    polytag.load(shipped / "model").scores(coloured_images(1)[0][0])
    assert (seen, uses_tf32()) == ([False], True)


@pytest.mark.parametrize(
    ("started", "message"),
    [
        (["CPUExecutionProvider"], "runs on the CPU, though"),
        (["CUDAExecutionProvider"], "on the GPU"),
    ],
)
def test_onnx_says_which_device_has_really_started(tmp_path, monkeypatch, capsys, started, message):
    asked = []

    def session(model, callers, providers):
        asked.append(providers[0])
        return types.SimpleNamespace(get_providers=lambda: started)

    build = types.SimpleNamespace(get_available_providers=lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnx_runtime, "onnx_module", lambda: build)
    monkeypatch.setattr(onnx_runtime, "_session", session)
    runtime = onnx_runtime.OnnxRuntime(tmp_path / "model.onnx")
    assert (runtime.batch_size == 32) == ("GPU" in message)
    assert asked[0] == ("CUDAExecutionProvider", {"use_tf32": "0"})
    assert message in capsys.readouterr().err
