import json

import pytest
from PIL import Image

from tests.helpers import command

NAMES = ["a.jpg", "b c.jpg", "sub/café.jpg", "d.jpg"]


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos/sub").mkdir(parents=True)
    for number, name in enumerate(NAMES):
        Image.new("RGB", (8, 6), (60 * number, 0, 0)).save(tmp_path / "photos" / name)
    return tmp_path / "photos"


@pytest.fixture
def converted(tmp_path, capsys):
    """Converts into a new folder, and returns {name: labels} as `describe --records` prints it."""

    def convert(**flags):
        output = tmp_path / f"data{len(list(tmp_path.glob('data*')))}" / "train"
        assert command("convert", output=output, **flags) == 0, capsys.readouterr().err
        convert.output = output
        capsys.readouterr()
        assert command("describe", output, "--records") == 0
        lines = map(json.loads, capsys.readouterr().out.splitlines())
        return {line["name"]: line["labels"] for line in lines}

    return convert
