import numpy as np
import pytest
import tensorflow as tf

from polytag.models import cpu_convolutions
from polytag.models.cpu_convolutions import convolve
from tests.helpers import small_batches, trial

pytestmark = [pytest.mark.engines, pytest.mark.usefixtures("optimised")]


def padded_convolution(x, kernel, stride):
    margin = [kernel.shape[0] // 2] * 2
    return tf.nn.conv2d(tf.pad(x, [[0, 0], margin, margin, [0, 0]]), kernel, stride, "VALID")


def value_and_gradients(function, x, kernel, stride):
    with tf.GradientTape() as tape:
        tape.watch([x, kernel])
        y = function(x, kernel, stride)
    upstream = tf.random.stateless_normal(y.shape, [0, 0])
    return [y, *tape.gradient(y, [x, kernel], upstream)]


@pytest.mark.parametrize(("size", "stride"), [(3, 1), (3, 2), (1, 1), (1, 2)])
@pytest.mark.parametrize("sides", [(1, 1), (2, 2), (3, 9), (4, 4), (7, 7), (5, 14), (12, 6)])
def test_values_and_gradients_are_the_librarys(size, stride, sides):
    x = tf.random.stateless_normal([3, *sides, 16], [1, 0])
    kernel = tf.random.stateless_normal([size, size, 16, 5], [2, 0])
    found = value_and_gradients(convolve, x, kernel, stride)
    expected = value_and_gradients(padded_convolution, x, kernel, stride)
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, atol=1e-4 * np.std(theirs))


def test_half_precision_is_left_to_the_library():
    x, kernel = tf.ones([1, 8, 8, 16], tf.bfloat16), tf.ones([3, 3, 16, 4], tf.bfloat16)
    assert convolve(x, kernel, 1) is None


@pytest.mark.usefixtures("four_stages")
def test_a_step_uses_them_where_it_learns_and_ends_as_with_the_librarys(engine, monkeypatch):
    widths = set()

    def noted(x, kernel, stride):
        widths.add(kernel.shape[3])
        return convolve(x, kernel, stride)

    monkeypatch.setattr(cpu_convolutions, "convolve", noted)
    ours = trial(engine, small_batches(1), freeze_stages=2).variables
    assert widths == {64, 128}  # Those of the last two stages.
    widths.clear()
    monkeypatch.setattr(cpu_convolutions, "has_no_gpu", lambda: False)
    theirs = trial(engine, small_batches(1), freeze_stages=2).variables
    assert not widths
    for name, value in theirs.items():
        np.testing.assert_allclose(ours[name], value, rtol=1e-3, atol=1e-4, err_msg=name)
