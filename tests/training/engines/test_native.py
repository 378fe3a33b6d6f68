"""The native engine starts a step before it has read the one before."""

import pytest

from polytag import Hook
from polytag.support.errors import DivergedError
from polytag.training.controller import Controller
from polytag.training.hooks.history import History
from tests.helpers import assert_same_state, checkpoint, train

pytestmark = [pytest.mark.usefixtures("optimised", "tiny")]


def spy(patch, owner, method):
    """Collects the step results that the method gets."""
    results, original = [], getattr(owner, method)
    patch.setattr(owner, method, lambda *given: results.append(given[-1]) or original(*given))
    return results


def test_running_ahead_changes_no_value(data, tmp_path, monkeypatch):
    settings = {"data_dir": data / "train", "max_iter": 9, "snapshot": 4}
    late, seen = (
        spy(monkeypatch, Controller, "after_passed_step"),
        spy(monkeypatch, History, "after_step"),
    )
    train(model_dir=tmp_path / "ahead", **settings)
    assert [result.step for result in late] == [2, 3, 5, 7]  # The others save or end an epoch.
    train([Hook()], model_dir=tmp_path / "lockstep", **settings)
    assert len(late) == 4
    values = [(result.step, result.scalars, result.images) for result in seen]
    assert values[:9] == values[9:]
    assert_same_state(tmp_path / "ahead", tmp_path / "lockstep")


def test_a_stop_saves_the_step_that_was_under_way(data, tmp_path, monkeypatch):
    settings, passed = {"data_dir": data / "train", "max_iter": 6}, Controller.after_passed_step

    def stop_at_two(controller, result):
        passed(controller, result)
        controller.run.stop(interrupted=True)

    with monkeypatch.context() as patch:
        patch.setattr(Controller, "after_passed_step", stop_at_two)
        assert train(model_dir=tmp_path / "parts", **settings).step == 3
    for name in ("parts", "whole"):
        train(model_dir=tmp_path / name, **settings)
    assert_same_state(tmp_path / "parts", tmp_path / "whole")


def test_a_late_nan_is_never_saved(data, tmp_path):
    with pytest.raises(DivergedError, match="at step 2, which was not saved"):
        train(data_dir=data / "train", model_dir=tmp_path, lr=1e30, warmup=0, snapshot=3)
    assert checkpoint(tmp_path) is None
