import numpy as np
import pytest

from polytag.losses.adaptive import NEG_COUNT, POS_COUNT
from polytag.models.heads.base import BIAS, KERNEL
from polytag.training.variable_names import model_weights
from tests.helpers import feature_batches, small_batches, trial, without_backbone

pytestmark = [pytest.mark.usefixtures("optimised", "tiny")]


@pytest.mark.engines
def test_two_devices_equal_one(engine):
    one, two = (
        trial(
            engine, small_batches(), n, sync_batch_norm=True, lr=1e-3, ema_decay=0.9, clip_norm=20
        )
        for n in (1, 2)
    )
    np.testing.assert_allclose(two.losses, one.losses, rtol=1e-4)
    for name, value in one.variables.items():
        exact = name in (POS_COUNT, NEG_COUNT)
        np.testing.assert_allclose(
            two.variables[name],
            value,
            atol=0 if exact else 2e-4 * max(1, np.abs(value).max()),
            err_msg=name,
        )


@pytest.fixture(scope="module")
def plain_losses():
    return {}


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({"xla": True}, 1e-3),
        ({"grad_accum_steps": 2}, 1e-3),
        ({"precision": "bfloat16"}, 0.03),
        ({"precision": "float16"}, 0.03),
    ],
    ids=str,
)
def test_speed_options_agree_with_plain_float32(settings, tolerance, devices, plain_losses):
    frozen = "grad_accum_steps" in settings
    common = {"lr": 1e-3, "warmup": 0, "freeze_batch_norm": frozen}
    if (frozen, devices) not in plain_losses:
        plain_losses[frozen, devices] = trial("native", small_batches(3, 32), devices, **common)
    plain, done = (
        plain_losses[frozen, devices],
        trial("native", small_batches(3, 32), devices, **common | settings),
    )
    np.testing.assert_allclose(done.losses, plain.losses, rtol=tolerance)
    assert done.variables[POS_COUNT].tolist() == plain.variables[POS_COUNT].tolist()
    np.testing.assert_allclose(
        done.variables[BIAS], plain.variables[BIAS], atol=0.1 * np.abs(plain.variables[BIAS]).max()
    )


def test_float16_overflow_skips_the_update_and_halves_the_scale():
    done = trial(
        "native",
        small_batches(1),
        values={"optimizer/loss_scale": np.float32(2**24)},
        precision="float16",
    )
    assert done.variables["optimizer/loss_scale"] == 2**23 and not done.variables[BIAS].any()


@pytest.mark.engines
@pytest.mark.parametrize("name", ["sgd", "mom", "sgdw", "adam", "adamw"])
def test_optimizers_against_numpy(engine, name):
    batches, decay, clip = feature_batches(4), 0.1, 0.5
    kernel = np.random.RandomState(1).randn(6, 3)
    settings = {"lr": 0.1, "head_lr": 0.2, "warmup": 0, "lr_decay_step": 1, "lr_decay_factor": 0.5}
    done = trial(
        engine,
        batches,
        values={KERNEL: np.float32(kernel)},
        change=without_backbone,
        loss="bce",
        pos_weight=1,
        optimizer=name,
        weight_decay=decay,
        clip_norm=clip,
        ema_decay=0.15,
        **settings,
    )
    weights, first, second, average = np.vstack([kernel, np.zeros(3)]), 0, 0, 0
    for step, ((features, labels), rate) in enumerate(
        zip(batches, [0.2, 0.2, 0.1, 0.05], strict=True)
    ):
        inputs = np.hstack([features[:, 0, 0], np.ones((4, 1))])
        gradient = inputs.T @ (1 / (1 + np.exp(-inputs @ weights)) - labels) / 4
        if name.endswith("w"):
            weights = weights * (1 - rate * decay)
        else:
            gradient += decay * weights
        gradient *= min(1, clip / np.linalg.norm(gradient))
        if name.startswith("adam"):
            first, second = 0.9 * first + 0.1 * gradient, 0.999 * second + 0.001 * gradient**2
            change = first / (1 - 0.9 ** (step + 1)) / np.sqrt(second / (1 - 0.999 ** (step + 1)))
        else:
            change = first = gradient + (0 if name == "sgd" else 0.9 * first)
        weights = weights - rate * change
        kept = min(0.15, step / (step + 9))
        average = kept * average + (1 - kept) * weights
    np.testing.assert_allclose(
        np.vstack([done.variables[KERNEL], done.variables[BIAS]]), weights, atol=1e-4
    )
    np.testing.assert_allclose(
        done.variables[model_weights(done.variables)[KERNEL]], average[:6], atol=1e-4
    )
