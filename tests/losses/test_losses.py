import numpy as np
import pytest
import tensorflow as tf

from polytag.losses.arcface import ArcFace
from polytag.losses.asl import Asl
from polytag.losses.bce import Bce
from polytag.losses.focal import Focal
from polytag.losses.softmax import Softmax

RANDOM = np.random.RandomState(0)
LOGITS = RANDOM.randn(6, 7) * 3
SOFT = RANDOM.choice([0, 0, 1, 0.8, 0.3, -1], (6, 7))
SINGLE = np.where((RANDOM.rand(6, 7) < 0.2) & (np.eye(6, 7) == 0), -1, np.eye(6, 7) * 0.9)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def plain_bce(x, y, weight=1):
    return -(weight * y * np.log(sigmoid(x)) + (1 - y) * np.log(1 - sigmoid(x)))


def plain_focal(x, y):
    return (1 - y * sigmoid(x) - (1 - y) * (1 - sigmoid(x))) ** 2 * plain_bce(x, y)


def plain_asl(x, y):
    fixed = sigmoid(LOGITS)  # The focusing factors get no gradient.
    positive = -(1 - fixed) * np.log(sigmoid(x))
    negative = -(np.maximum(fixed - 0.05, 0) ** 4) * np.log(1 - np.maximum(sigmoid(x) - 0.05, 0))
    return y * positive + (1 - y) * negative


def plain_softmax(x, y):
    return -y * (x - np.log((np.exp(x) * (y >= 0)).sum(1, keepdims=True)))


def plain_arcface(x, y):
    angle = np.arccos(x / 8)
    moved = np.where(angle < np.pi - 0.5, np.cos(angle + 0.5), x / 8 - 0.5 * np.sin(0.5))
    return plain_softmax(np.where(y > 0, 8 * moved, x), y)


CASES = {
    "bce": (Bce(12), lambda x, y: plain_bce(x, y, 12), SOFT),
    "focal": (Focal(), plain_focal, SOFT),
    "asl": (Asl(1.0), plain_asl, SOFT),
    "asl without focus": (Asl(0.0, 0.0, 0.0), plain_bce, SOFT),
    "softmax": (Softmax(), plain_softmax, SINGLE),
    "arcface": (ArcFace(8), plain_arcface, SINGLE),
}


def value_and_gradient(loss, logits, labels):
    x = tf.Variable(np.float32(logits))
    with tf.GradientTape() as tape:
        cells = loss(x, tf.constant(np.float32(labels)))
    return cells.numpy(), tape.gradient(cells, x).numpy()


@pytest.mark.parametrize("name", CASES)
def test_value_and_gradient_against_numpy(name):
    loss, plain, labels = CASES[name]

    def expected(x):
        return np.where(labels >= 0, plain(x, labels), 0)

    cells, gradient = value_and_gradient(loss, LOGITS, labels)
    np.testing.assert_allclose(cells, expected(LOGITS), rtol=1e-4, atol=1e-5)
    nudges = 1e-6 * np.eye(LOGITS.size).reshape(-1, *LOGITS.shape)
    slopes = [(expected(LOGITS + d).sum() - expected(LOGITS - d).sum()) / 2e-6 for d in nudges]
    np.testing.assert_allclose(gradient.ravel(), slopes, rtol=1e-3, atol=1e-5)
    assert not gradient[labels < 0].any()


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("size", [80, -80, 8])
def test_extreme_logits_stay_finite(name, size):
    loss, _, labels = CASES[name]
    assert np.isfinite(value_and_gradient(loss, size * np.sign(LOGITS), labels)).all()


def test_arcface_is_monotonic_in_the_angle():
    cosines = np.float32(np.cos(np.linspace(0, np.pi, 200)))
    logits = 4 * np.stack([cosines, np.zeros_like(cosines)], 1)
    assert (
        np.diff(ArcFace(4.0)(tf.constant(logits), tf.constant([[1.0, 0.0]] * 200))[:, 0]) > 0
    ).all()
