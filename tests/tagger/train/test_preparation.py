import pytest

from polytag.support.errors import UserError
from tests.helpers import (
    train,
)

pytestmark = pytest.mark.usefixtures("tiny")


def test_bad_starts_write_nothing(data, tmp_path):
    (tmp_path / "empty" / "train").mkdir(parents=True)
    (tmp_path / "hollow").mkdir()
    (tmp_path / "hollow" / "0.tfrecords").touch()
    for settings, cause in (
        ({"data_dir": tmp_path / "empty"}, "holds no"),
        ({"data_dir": tmp_path / "hollow"}, "is empty"),
        ({"class_num": 6}, "have 5 classes, but --class_num has 6"),
        ({"loss": "softmax"}, "one label per image"),
        ({"cpu_devices": 2, "batch_size": 3}, "multiple of 2"),
        ({"cpu_devices": 2, "xla": True, "sync_batch_norm": True}, "rules out"),
        ({"pretrain_ckpt": tmp_path / "absent"}, "does not exist"),
        ({"data_dir": data / "train", "keep_best": "mAP"}, "need a validation set"),
    ):
        with pytest.raises(UserError, match=cause):
            train(**{"data_dir": data, "model_dir": tmp_path / "model"} | settings)
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    ("settings", "warned"), [({}, True), ({"batch_size": 2}, False), ({"loss": "bce"}, False)]
)
def test_the_adaptive_loss_warns_of_classes_in_every_batch(
    data, tmp_path, capsys, settings, warned
):
    train(data_dir=data, model_dir=tmp_path, max_iter=1, **settings)
    assert ("in nearly every batch" in capsys.readouterr().err) == warned
