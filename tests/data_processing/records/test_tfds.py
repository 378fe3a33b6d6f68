import uuid

import numpy as np
import pytest

from polytag.data_processing.pipeline.parsing import dense_labels, parse
from polytag.data_processing.records import tfrecord
from polytag.data_processing.records.split import open_split
from polytag.data_processing.records.tfds import PreparedDataset
from tests.helpers import command, history, train

pytestmark = pytest.mark.slow


def objects(*pairs):
    return {"objects": [{"label": label, "confidence": value} for label, value in pairs]}


# An example in the form of each source, and what it says of the four classes.
FORMS = {
    "label": ({"label": 1}, [0, 1, 0, 0]),
    "labels": ({"labels": [0, 1]}, [1, 1, 0, 0]),
    "coco": ({"objects": [{"label": 1}] * 2}, [0, 1, 0, 0]),
    "open_images": (objects((0, 0), (0, 8), (1, 6), (1, 10), (2, 5)), [0, 1, 0.5, -1]),
    "challenge": (objects((0, 0.0), (1, 1.0)), [0, 1, -1, -1]),
    "lvis": ({"objects": [{"label": 1}], "neg_category_ids": [2]}, [-1, 1, 0, -1]),
    "voc": ({"labels": [0, 1], "labels_no_difficult": [1]}, [-1, 1, 0, 0]),
}


def prepared(form, folder, monkeypatch):
    import tensorflow_datasets as tfds

    def feature(value, key=""):
        if isinstance(value, dict):
            return {name: feature(each, name) for name, each in value.items()}
        if isinstance(value, list):
            return tfds.features.Sequence(feature(value[0]))
        if key == "confidence":
            return np.int32 if isinstance(value, int) else np.float32
        return tfds.features.ClassLabel(names=["cat", "dog", "fox", "owl"])

    class Pets(tfds.core.GeneratorBasedBuilder):
        name, VERSION = f"pets_{uuid.uuid4().hex}", tfds.core.Version("1.0.0")

        def _info(self):
            features = {"image": tfds.features.Image()} | feature(FORMS[form][0])
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features)
            )

        def _split_generators(self, manager):
            return {
                "train": self._generate_examples(0, 9),
                "validation": self._generate_examples(9, 12),
            }

        def _generate_examples(self, *numbers):
            for n in range(*numbers):
                yield n, {"image": np.full((8, 8, 3), n, np.uint8)} | FORMS[form][0]

    # Or TFDS would look for the data set in its cloud bucket.
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    local = tfds.download.DownloadConfig(try_download_gcs=False)
    Pets(data_dir=folder).download_and_prepare(download_config=local)
    return {"tfds_name": Pets.name, "tfds_data_dir": str(folder)}


@pytest.mark.parametrize("form", FORMS)
def test_conversion_and_training_read_it_as_its_source_defines_it(form, tmp_path, monkeypatch):
    where, expected = prepared(form, tmp_path / "tfds", monkeypatch), FORMS[form][1]
    assert command("convert", **where, output=tmp_path / "train") == 0
    assert [r.dense(4).tolist() for r in open_split(tmp_path / "train").read()] == [expected] * 9
    split = PreparedDataset(*where.values()).open("train")
    payload = next(tfrecord.read_frames(split.files[0])).payload
    batch = {name: value[None] for name, value in parse(payload, split.manifest.layout)[1].items()}
    assert dense_labels(batch, 4).numpy().tolist() == [expected]


@pytest.mark.engines
@pytest.mark.usefixtures("tiny")
def test_it_trains_in_place(tmp_path, monkeypatch, engine):
    where = prepared("voc", tmp_path / "tfds", monkeypatch)
    train(**where, model_dir=tmp_path / "model", epochs=1, engine=engine)
    assert history(tmp_path / "model")[0]["validation"]["validation"]["images"] == 3
