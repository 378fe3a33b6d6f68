"""Messages beside progress bars."""

import sys

import pytest

from polytag.support import cli
from polytag.support.console import progress
from polytag.support.errors import UserError


@pytest.mark.parametrize(
    ("failure", "message"), [(UserError("no room"), "no room"), (KeyboardInterrupt, "interrupted")]
)
def test_the_error_is_the_last_line_on_a_terminal(failure, message, capsys, monkeypatch):
    def main(_):
        bar = progress(total=2, desc="copying", delay=0)
        bar.update()
        raise failure

    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert cli.run(main, []) != 0
    said = capsys.readouterr().err
    assert "copying" in said and said.endswith(f"error: {message}\n")
