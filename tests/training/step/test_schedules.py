import numpy as np
import pytest

from polytag.settings import defaults
from polytag.settings.clock import Clock
from polytag.settings.config import make_config
from polytag.training.step.schedules import learning_rate
from tests.helpers import reference

pytestmark = pytest.mark.engines
CASES = reference("learning_rate")
COSINE = {
    "lr_schedule": "cosine",
    "lr": 0.1,
    "lr_min": 1e-5,
    "warmup_epochs": 1,
    "lr_cycle_epochs": 2,
    "lr_cooldown_epochs": 1,
}


def rates(steps, **settings):
    config = defaults.for_any_model(
        make_config({"batch_size": 1, "max_iter": max(steps) + 1} | settings), 3, 1
    )
    return [float(learning_rate(config, Clock(3, 3), step)) for step in steps]


def test_piecewise():
    expected = CASES["piecewise"]["learning_rate_at_step"]
    found = rates([int(step) for step in expected], **CASES["piecewise"]["flags"])
    np.testing.assert_allclose(found, list(expected.values()), rtol=1e-5)


def test_cosine_with_restarts():
    expected = CASES["cosine_restarts"]["by_step"]
    np.testing.assert_allclose(rates(range(len(expected)), **COSINE), expected, rtol=1e-5)
    by_epoch = rates(range(len(expected)), lr_per_epoch=True, **COSINE)
    np.testing.assert_allclose(by_epoch, np.repeat(expected[::3], 3), rtol=1e-5)


def test_cosine_after_twelve_restarts():
    start, length = 3 + sum(6 * 2**cycle + 3 for cycle in range(12)), 6 * 2**12
    found = rates(
        [start - 1, start, start + length // 2, start + length], **COSINE, lr_peak_decay=0.9
    )
    peak = (0.1 - 1e-5) * 0.9**12
    np.testing.assert_allclose(found, 1e-5 + peak * np.array([0, 1, 0.5, 0]), rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("exponential", {"lr_min": 0.01, "lr_decay_rate": 0.3}),
        ("milestones", {"lr_milestones": "4,7"}),
    ],
)
def test_schedules_by_epoch(name, settings):
    expected = np.repeat(CASES[name]["by_epoch"], 3)
    found = rates(range(len(expected)), lr_schedule=name, lr=0.1, warmup_epochs=2, **settings)
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_default_piecewise_warms_up_to_the_rate_and_decays_twice():
    found = rates(range(0, 1000, 5), lr=0.1)
    assert found[:11] == sorted(found[:11])
    assert (found[0], max(found), found[-1]) == pytest.approx((0.01, 0.1, 0.001), rel=0.03)


def test_epochs_account_for_epoch_mining():
    config = make_config({"batch_size": 10, "epochs": 3, "ohem": "epoch", "ohem_ratio": 0.5})
    assert defaults.for_any_model(config, 100, 1).max_iter == 20
    assert [Clock(10, 5).locate(step) for step in (9, 10, 14, 15)] == [
        (0, 9),
        (1, 0),
        (1, 4),
        (2, 0),
    ]
