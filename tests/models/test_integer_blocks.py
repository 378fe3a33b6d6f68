import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from polytag.models.context import Context
from polytag.models.eight_bits import quantized_in_pairs
from polytag.tagger.model.loading import load_pretrained
from tests.helpers import TRANSFORMERS


@given(st.integers(0, 10**6), st.sampled_from([0.0, 0.5, 5.0]))
def test_no_pair_of_products_overflows_sixteen_bits(seed, mean):
    kernel = np.float32(np.random.RandomState(seed).randn(16, 5) + mean)
    values, scales = quantized_in_pairs(kernel)
    sums = np.stack([values[::2], values[1::2], values[::2].astype(int) + values[1::2]])
    assert 255 * abs(sums.astype(int)).max() < 2**15
    assert (abs(values * scales - kernel) <= 0.5001 * scales).all()


@pytest.mark.parametrize("names", [["dinov2"], ["siglip"], ["vit"], ["siglip", "dinov2_swiglu"]])
def test_int8_gives_nearly_the_features_of_floats_whatever_the_batch(names):
    model = load_pretrained("+".join(str(TRANSFORMERS / name) for name in names))
    pixels = tf.constant(np.random.RandomState(0).randint(0, 256, (4, 16, 16, 3), np.uint8))

    def features(images, blocks):
        context = Context(
            lambda name, *_, **__: tf.constant(model.weights[name]), integer_blocks=blocks
        )
        found = model.backbone(images, context)
        return np.hstack([np.reshape(x, [len(images), -1]) for x in (found.pooled, *found.stages)])

    blocks = model.backbone.integer_blocks(model.weights)
    exact, rounded = features(pixels, {}), features(pixels, blocks)
    assert 1e-4 < np.linalg.norm(rounded - exact) / np.linalg.norm(exact) < 0.05
    np.testing.assert_allclose(features(pixels[2:3], blocks)[0], rounded[2], atol=1e-4)
