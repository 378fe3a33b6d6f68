"""A small network that imitates a kernel regression, and so needs no row for each training image.

It learns the regression's outputs on made-up features, each a noisy blend of two neighbouring
support vectors. That takes no image or label, and it is over too soon to need the trainer's folder
and checkpoints.
"""

from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

from polytag.support.arrays import Arrays
from polytag.support.console import progress
from polytag.support.neighbours import nearest
from polytag.support.vectors import principal_axes, rbf_kernel, unit_length

# A regression's weights have these names after its prefix: the first two, or else the other three.
SUPPORT_VECTORS, COEFFICIENTS = "points", "coefficients"
HIDDEN_KERNEL, HIDDEN_BIAS, OUTPUT_KERNEL = "hidden/kernel", "hidden/bias", "output/kernel"
_NEIGHBOURS, _NOISE = 32, (0.3, 0.9)
_BATCH, _LESSON, _STEPS_PER_LESSON = 256, 4096, 64
_UNITS, _STEPS = (256, 1024), (640, 2048)  # Between these limits, both grow with the vectors.
_WIDEST, _AXES = 3072, 1024  # Wider vectors are learned along so many principal axes.
_RATE, _WARM_UP, _MOMENTUM, _SQUARE_MOMENTUM = 2e-3, 50, 0.9, 0.99


def hidden_units(weights: Arrays, prefix: str) -> int:
    return len(weights.get(prefix + HIDDEN_BIAS, ()))


def network(
    vectors: tf.Tensor, saved: Callable[..., tf.Tensor], prefix: str, units: int, classes: int
) -> tf.Tensor:
    """Returns what the regression would estimate for these unit vectors."""
    hidden = tf.matmul(vectors, saved(prefix + HIDDEN_KERNEL, [vectors.shape[1], units]))
    hidden = tf.nn.relu(hidden + saved(prefix + HIDDEN_BIAS, [units]))
    return tf.matmul(hidden, saved(prefix + OUTPUT_KERNEL, [units, classes]))


def _principal_axes(vectors: np.ndarray) -> np.ndarray:
    start = np.random.default_rng(0).standard_normal((len(vectors), min(len(vectors), _AXES)), "f")
    return principal_axes(vectors, np.linalg.qr(vectors.T @ start)[0], rounds=1)


def _lengths_of_new(vectors: np.ndarray) -> np.ndarray:
    """Returns how much of a unit vector lies along the principal axes of other ones."""
    is_new = np.arange(len(vectors)) % 10 == 0
    axes = _principal_axes(vectors[~is_new] if len(vectors) > 1 else vectors)
    return np.linalg.norm(vectors[is_new] @ axes, axis=1)


def _made_up(vectors: np.ndarray, random: np.random.Generator) -> Iterator[np.ndarray]:
    """Yields unit vectors that lie about as far from the given ones as a new image's does."""
    count, size = len(vectors), _LESSON
    neighbours = np.zeros((count, max(1, min(_NEIGHBOURS, count - 1))), int)
    for own, found, _ in nearest(vectors.__getitem__, count, _NEIGHBOURS):
        neighbours[own] = found
    variances, axes = np.linalg.eigh(vectors.T @ vectors / count)
    spread = (axes * np.sqrt(variances.clip(0))).T[-count:]  # The noise varies as the vectors do.
    while True:
        own, share = random.integers(count, size=size), random.uniform(0.2, 0.8, (size, 1))
        other = neighbours[own, random.integers(neighbours.shape[1], size=size)]
        blends = unit_length(vectors[other] + share.astype("f") * (vectors[own] - vectors[other]))
        noise = random.standard_normal((size, len(spread)), np.float32) @ spread
        yield unit_length(blends + random.uniform(*_NOISE, (size, 1)).astype("f") * noise)


def _learned(start: Arrays, lessons: Iterator[tuple[np.ndarray, np.ndarray]], steps: int) -> Arrays:
    """Lowers the squared error with Adam. Each lesson has inputs and targets for several steps."""
    weights, means, squares = ({n: tf.Variable(v * f) for n, v in start.items()} for f in (1, 0, 0))
    sizes = start[OUTPUT_KERNEL].shape

    @tf.function(autograph=False)
    def update(inputs: tf.Tensor, targets: tf.Tensor, step: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            outputs = network(inputs, lambda name, _: weights[name], "", *sizes)
            loss = tf.nn.l2_loss(outputs - targets) / _BATCH
        rate = _RATE * tf.minimum(1.0, step / _WARM_UP) * (1 - step / (steps + 1))
        for name, gradient in tape.gradient(loss, weights).items():
            tf.raw_ops.ResourceApplyAdam(
                var=weights[name].handle, m=means[name].handle, v=squares[name].handle,
                beta1_power=_MOMENTUM**step, beta2_power=_SQUARE_MOMENTUM**step, lr=rate,
                beta1=_MOMENTUM, beta2=_SQUARE_MOMENTUM, epsilon=1e-8, grad=gradient,
            )  # fmt: skip

    for step in progress(range(steps), desc="distilling the head", unit="step"):
        if step % _STEPS_PER_LESSON == 0:
            inputs, targets = next(lessons)
        rows = np.random.default_rng(step).integers(len(inputs), size=_BATCH)
        update(inputs[rows], targets[rows], np.array(step + 1, np.float32))
    return {name: variable.numpy() for name, variable in weights.items()}


def distil(weights: Arrays, prefix: str) -> Arrays:
    """Returns the weights with a network in place of the regression of that prefix."""
    rest, random = dict(weights), np.random.default_rng(0)
    vectors, coefficients = (rest.pop(prefix + name) for name in (SUPPORT_VECTORS, COEFFICIENTS))
    axes, lengths = None, np.ones(1, np.float32)
    if vectors.shape[1] > _WIDEST:
        axes, lengths = _principal_axes(vectors), _lengths_of_new(vectors)
        vectors = vectors @ axes
    (count, width), units = vectors.shape, int(np.clip(2 ** len(vectors).bit_length(), *_UNITS))
    points = _made_up(vectors, random)
    if axes is not None:
        points = (each * random.choice(lengths, (len(each), 1)) for each in points)
    # Rare tags vary less, and count for as much in mAP, so their errors weigh more.
    deviations = (rbf_kernel(next(points), vectors) @ coefficients).std(0)
    scales, stretch = np.sqrt(deviations * deviations.mean()) + 1e-12, width**0.5
    lessons = (
        (stretch * each, rbf_kernel(each, vectors) @ coefficients / scales) for each in points
    )
    start = {
        HIDDEN_KERNEL: random.standard_normal((width, units), np.float32) / (2 * stretch),
        HIDDEN_BIAS: np.zeros(units, np.float32),
        OUTPUT_KERNEL: np.zeros((units, len(scales)), np.float32),
    }
    found = _learned(start, lessons, int(np.clip(count, *_STEPS)))
    found[HIDDEN_KERNEL] *= stretch
    if axes is not None:
        found[HIDDEN_KERNEL] = axes @ found[HIDDEN_KERNEL]
    found[OUTPUT_KERNEL] *= scales
    return rest | {prefix + name: value for name, value in found.items()}
