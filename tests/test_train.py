import pytest

from tests.helpers import (
    ROOT,
    checkpoint,
    command,
)

pytestmark = [pytest.mark.usefixtures("optimised", "tiny")]


@pytest.mark.engines
def test_mlimages_pretraining_command(real_data, tmp_path, engine):
    line = (ROOT / "tests/reference/mlimages_flags.txt").read_text().splitlines()[-1]
    ours = {
        "data_dir": real_data / "mlimages/records",
        "model_dir": tmp_path,
        "max_iter": 2,
        "engine": engine,
    }
    assert command("train", *line[2:].split(), **ours) == 0
    values = checkpoint(tmp_path).values
    assert values["global_step"] == 2 and values["loss/pos_count"].shape == (11166,)
    assert "stages_2_block_22/conv3_b2/conv2d/kernel" in values
