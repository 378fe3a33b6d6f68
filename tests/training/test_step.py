import numpy as np
import pytest

from polytag.models.heads.prototypes import MEMORY, WRITTEN
from polytag.models.network import BIAS, KERNEL
from polytag.training.variable_names import NEG_COUNT, POS_COUNT, model_weights
from tests.helpers import small_batches, trial
from tests.training.test_reference import Unchanged

pytestmark = pytest.mark.usefixtures("tiny")


def feature_batches(steps, size=4, seed=0):
    random = np.random.RandomState(seed)
    features = random.randn(steps, size, 1, 1, 6).astype(np.float32)
    return list(zip(features, np.float32(random.rand(steps, size, 3) < 0.4), strict=True))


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


def test_channels_first_gives_the_same_losses():
    last, first = (
        trial("native", small_batches(), architecture="standard", data_format=f)
        for f in ("NHWC", "NCHW")
    )
    np.testing.assert_allclose(first.losses, last.losses, rtol=1e-3)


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
        job=Unchanged,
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


def test_frozen_stages_have_no_gradient_and_do_not_change():
    before = trial("native", small_batches(1), lr=0, batch_norm_decay=1).variables
    after = trial("native", small_batches(), freeze_stages=2).variables
    for name in model_weights(after):
        frozen = name.startswith(("init/", "stages_0", "stages_1"))
        assert np.array_equal(before[name], after[name]) == frozen, name
        assert not (frozen and f"optimizer/momentum/{name}" in after)


@pytest.mark.engines
@pytest.mark.parametrize("devices", [1, 2])
def test_batch_mining_trains_on_exactly_the_hardest(engine, devices):
    ((features, labels),) = batches = feature_batches(1, size=8)
    kernel = np.random.RandomState(1).randn(6, 3).astype(np.float32)
    common = {"values": {KERNEL: kernel}, "job": Unchanged, "lr": 0.1, "loss": "bce"}
    errors = np.abs(1 / (1 + np.exp(-features[:, 0, 0] @ kernel)) - labels).mean(1)
    hardest = np.argsort(-errors)[:3]
    mined = trial(engine, batches, devices, ohem="batch", ohem_ratio=3 / 8, **common)
    chosen = trial(engine, [(features[hardest], labels[hardest])], **common)
    np.testing.assert_allclose(mined.variables[KERNEL], chosen.variables[KERNEL], atol=1e-6)
    common["loss"] = "adaptive"
    everything, plain = (
        trial(engine, batches, devices, ohem=mode, ohem_ratio=1, **common)
        for mode in ("batch", "none")
    )
    assert np.array_equal(everything.variables[KERNEL], plain.variables[KERNEL])


@pytest.mark.engines
@pytest.mark.parametrize("devices", [1, 2])
def test_vpl_memory_is_written_used_and_expires(engine, devices):
    batches = feature_batches(5)
    for _, labels in batches:
        labels[:] = 0
    batches[0][1][[0, 3], 0], batches[0][1][1, 1], batches[0][1][2, 2] = 1, 0.9, 0.5
    common = {"job": Unchanged, "head": "cosine", "lr": 0, "loss": "bce", "pos_weight": 1}
    done = trial(engine, batches, devices, vpl=True, vpl_start=2, vpl_max_age=3, **common)
    plain = trial(engine, batches, devices, **common)

    def unit(values, axis=-1):
        return values / np.linalg.norm(values, axis=axis, keepdims=True)

    memory = unit(batches[0][0][[3, 1], 0, 0])
    np.testing.assert_allclose(done.variables[MEMORY], [*memory, np.zeros(6)], atol=1e-6)
    assert done.variables[WRITTEN].tolist() == [0, 0, -1]
    assert np.isclose(done.losses, plain.losses).tolist() == [True, True, False, False, True]
    prototypes = unit(done.variables[KERNEL], 0)
    prototypes[:, :2] = unit(0.85 * prototypes[:, :2] + 0.15 * memory.T, 0)
    expected = np.logaddexp(0, 20 * unit(batches[2][0][:, 0, 0]) @ prototypes).sum() / 4
    assert done.outputs[2]["scalars"]["cross_entropy"] == pytest.approx(expected, rel=1e-4)
    assert set(model_weights(done.variables)) == {KERNEL, BIAS}
