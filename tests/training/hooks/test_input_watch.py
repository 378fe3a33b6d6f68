from types import SimpleNamespace

import pytest

from polytag.training.hooks import input_watch
from polytag.training.hooks.base import StepResult


def watched(monkeypatch, capsys, waited, computed):
    """The messages about 60 steps of a second each on four cores, and one long validation."""
    clock = SimpleNamespace(now=0, used=0)
    fake = SimpleNamespace(monotonic=lambda: clock.now, process_time=lambda: clock.used)
    monkeypatch.setattr(input_watch, "time", fake)
    monkeypatch.setattr(input_watch, "cores", lambda: 4)
    watch, run = input_watch.InputWatch(), SimpleNamespace(step=0)
    watch.begin(run)
    for step in range(1, 61):
        clock.now, clock.used = clock.now + 1, clock.used + computed
        watch.after_step(run, StepResult(step, {}, 8, {}, {}, 1.0 if step == 1 else waited))
        if step == 30:
            clock.now += 500
            watch.after_validation(run, {})
    watch.end(run)
    return capsys.readouterr().err.splitlines()


def test_a_short_wait_is_reported_without_advice(monkeypatch, capsys):
    (line,) = watched(monkeypatch, capsys, 0.02, 4)
    assert line.endswith("training waited for input 2% of the time")


@pytest.mark.parametrize(("computed", "limit"), [(3.6, "90% busy, so decoding"), (1, "so reading")])
def test_a_long_wait_is_explained_once_and_at_the_end(monkeypatch, capsys, computed, limit):
    warning, last = watched(monkeypatch, capsys, 0.4, computed)
    for line in (warning, last):
        assert "waited for input 40% of the time" in line
        assert limit in line
