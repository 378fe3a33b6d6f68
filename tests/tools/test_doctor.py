import pytest

from tests.helpers import (
    command,
)

pytestmark = pytest.mark.usefixtures("tiny")


def test_doctor(capsys):
    assert command("doctor") == 0
    assert "2 logical CPU devices" in (printed := capsys.readouterr().out) and "OK" in printed
