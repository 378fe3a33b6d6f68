import pytest

from polytag.settings.config import make_config
from polytag.support.errors import UserError
from polytag.training.engines.devices import choose_gpus


def test_choice_of_gpus(capsys):
    assert choose_gpus(make_config({}), 3) == (0, 1, 2)
    assert choose_gpus(make_config({"num_gpus": 2}), 3) == (0, 1)
    assert choose_gpus(make_config({"num_gpus": 0}), 3) == ()
    assert choose_gpus(make_config({"visiable_gpu": "2,0"}), 3) == (2, 0)
    with pytest.raises(UserError, match="GPU 3 does not exist"):
        choose_gpus(make_config({"visiable_gpu": "3"}), 3)
    assert choose_gpus(make_config({"visiable_gpu": "0,1"}), 0) == ()
    assert "no GPU is present" in capsys.readouterr().err
