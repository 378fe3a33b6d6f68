import re

import pytest

from polytag.tagger.doctor import speeds
from tests.helpers import command

pytestmark = [pytest.mark.usefixtures("optimised", "tiny")]


def test_doctor(capsys, monkeypatch):
    """One step is really timed. The others are made up, so that the advice is known."""
    timed, really = [], speeds.step_rate

    def step_rate(engine, config):
        timed.append(timed[0] if timed else really(engine, config))
        return 1e9 * (1 + config.xla) * min(config.batch_size, 64)

    monkeypatch.setattr(speeds, "SECONDS", 0.01)
    monkeypatch.setattr(speeds, "step_rate", step_rate)
    assert command("doctor", image_size=16, class_num=5) == 0
    printed = capsys.readouterr().out
    assert "2 logical CPU devices" in printed and "OK" in printed
    assert timed[0] > 0
    assert re.search(r"The input, on \d+ cores: [1-9][\d,]* images/s", printed)
    assert re.search(r"The all-reduce of .* over 2 logical CPU devices: [\d.]+ ms", printed)
    assert "Recommended: --precision=float32 --xla --batch_size=64\nThe input feeds 0%" in printed
