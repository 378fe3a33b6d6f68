"""Batches that run at the same time do not get each other's values.

oneDNN mixes them up where a shortcut is still in use when it is added, about once in thousands of
a ResNet's batches. This network consists of such places.
"""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

from polytag.data_processing.records.examples import png_bytes
from polytag.models.backbones.base import Features
from polytag.models.backbones.standard_resnet import StandardResNet
from polytag.models.ops import ConvLayers
from polytag.tagger.export.saved_model import write_saved_model
from polytag.tagger.inference.tensorflow_runtime import TensorFlowRuntime
from polytag.training.engines.devices import Devices
from polytag.training.engines.predictor import Predictor
from tests.helpers import ruled_weights, untrained

pytestmark = [pytest.mark.engines, pytest.mark.slow, pytest.mark.usefixtures("optimised")]
SQUARES = np.random.RandomState(0).randint(0, 256, (2, 2, 8, 8, 3), np.uint8)


@pytest.fixture
def model(monkeypatch):
    def build(self, pixels, context):
        layers = ConvLayers(context, 1e-5)
        maps = [layers.conv(pixels, "stem", 16, 1)]
        for number in range(30):
            branch = layers.conv_norm(maps[-1] / 4, f"conv{number}", f"norm{number}", 16, 1)
            maps.append(layers.relu(layers.add(branch, maps[-1])))
        return Features.of([tf.add_n(maps)])

    monkeypatch.setattr(StandardResNet, "build", build)
    monkeypatch.setattr("polytag.tagger.export.saved_model.KERAS_HEADS", ())
    model = untrained("standard", 18, image_size=8, class_num=5, head="linear", resize="squash")
    shapes = {name: shape for name, (shape, _) in model.trace()[0].items()}
    return dataclasses.replace(model, weights=ruled_weights(shapes))


def in_a_feature_pass(model, runs, _):
    predictor = Predictor(model.model_fn, Devices(), paired=True)
    batches = tf.data.Dataset.from_tensor_slices(({"image": SQUARES},)).repeat(runs)
    return [each["predictions"]["features"] for each in predictor.run(model.weights, batches)]


def in_load(model, runs, _):
    with ThreadPoolExecutor(4) as threads:
        return [found[1] for found in threads.map(TensorFlowRuntime(model, ""), [*SQUARES] * runs)]


def in_a_saved_model(model, runs, folder):
    write_saved_model(model, folder)
    loaded = tf.saved_model.load(str(folder))
    files = [tf.constant(list(map(png_bytes, batch))) for batch in SQUARES]
    with ThreadPoolExecutor(4) as threads:
        return [found["features"] for found in threads.map(loaded.serve, files * runs)]


@pytest.mark.parametrize(
    ("run", "runs"), [(in_a_feature_pass, 600), (in_load, 1200), (in_a_saved_model, 200)]
)
def test_each_batch_gets_its_own_features(model, run, runs, tmp_path):
    expected = TensorFlowRuntime(model, "")(np.concatenate(SQUARES))[1]
    np.testing.assert_allclose(
        np.concatenate(run(model, runs, tmp_path)),
        np.tile(expected, (runs, 1)),
        rtol=1e-4,
        atol=1e-4,
    )
