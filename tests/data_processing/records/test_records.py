import io
import shutil

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from polytag.data_processing.images.preprocessing import Preprocessing
from polytag.data_processing.pipeline.input_fn import RecordInput
from polytag.data_processing.pipeline.parsing import dense_labels, parse
from polytag.data_processing.records import examples, tfrecord
from polytag.data_processing.records.split import open_split
from polytag.support.errors import UserError
from tests.helpers import command, train

LABELS = st.dictionaries(st.integers(0, 11), st.sampled_from([-1.0, 0.0, 0.25, 1.0]))


@given(
    st.text(),
    st.binary(min_size=1),
    LABELS,
    st.sampled_from([0.0, -1.0]),
    st.sampled_from([examples.POLYTAG, examples.MLIMAGES]),
)
def test_records_round_trip_in_numpy_and_tensorflow(
    tmp_path, name, image, labels, unlisted, layout
):
    record, path = examples.Record(name, image, 3, 4, labels, unlisted, 7), tmp_path / "a.tfrecords"
    with open(path, "wb") as stream:
        tfrecord.write_frame(stream, examples.encode(record, layout, 12))
    (payload,) = tf.data.TFRecordDataset(str(path))
    back = examples.decode(payload.numpy(), examples.detect_layout(payload.numpy())[0], 12)
    assert (back.name, back.image) == (name, image) and np.array_equal(
        back.dense(12), record.dense(12)
    )
    data, sparse = parse(payload, layout)
    assert data == image
    assert np.array_equal(
        dense_labels({k: v[None] for k, v in sparse.items()}, 12)[0], record.dense(12)
    )


def test_mlimages_own_shards(real_data):
    split = open_split(real_data / "mlimages/records")
    labels = {record.name: record.labels for record in split.read()}
    assert (len(split), split.class_num) == (4, 11166)
    assert [labels["im_0.jpeg"][index] for index in (5170, 5177)] == pytest.approx([0.9, 0.9])


@pytest.mark.parametrize("kind", ["raw", "PNG", "GIF"])
def test_single_label_and_raw_layouts(tmp_path, kind):
    with tf.io.TFRecordWriter(str(tmp_path / "train-00000-of-00001")) as writer:
        for label in (2, 0):
            pixels, buffer = np.full((4, 5), 100 * label, np.uint8), io.BytesIO()
            Image.fromarray(pixels).save(buffer, "PNG" if kind == "raw" else kind)
            example = tf.train.Example()
            features = example.features.feature
            features["image_raw" if kind == "raw" else "image"].bytes_list.value.append(
                pixels.tobytes() if kind == "raw" else buffer.getvalue()
            )
            for key, value in {"label": label, "height": 4, "width": 5, "depth": 1}.items():
                features[key].int64_list.value.append(value)
            writer.write(example.SerializeToString())
    split = open_split(tmp_path)
    ((features, labels),) = RecordInput(split, Preprocessing(8)).evaluation(9)
    assert split.manifest.single_label and dense_labels(labels, 3).numpy().tolist() == [
        [0, 0, 1],
        [1, 0, 0],
    ]
    assert features["image"].numpy().mean((1, 2, 3)).tolist() == [200, 0]


@pytest.mark.parametrize("place", [3, 100])
def test_damage_is_named_and_skipping_is_bounded(tiny, data, tmp_path, capsys, place):
    folder = shutil.copytree(data / "train", tmp_path / "train")
    split = open_split(folder)
    offsets, content = split.index["offset"][[20, 22]], bytearray(split.files[1].read_bytes())
    for offset in offsets:
        content[offset + place] ^= 1
    split.files[1].write_bytes(content)
    assert command("describe", folder) == 1
    assert f"{split.files[1]}, byte offset {offsets[0]}" in capsys.readouterr().err
    with pytest.raises(
        UserError, match=f"{split.files[1].name}, byte offset ({offsets[0]}|{offsets[1]})"
    ):
        train(data_dir=folder, model_dir=tmp_path / "model", epochs=1)
    with pytest.raises(UserError, match="2 bad records are more than"):
        open_split(folder, max_bad_records=1)
    assert len(list(open_split(folder, max_bad_records=2).read())) == 42


def test_a_newer_format_is_refused(data, tmp_path):
    manifest = shutil.copytree(data / "val", tmp_path / "val") / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"format_version": 2', '"format_version": 99'))
    with pytest.raises(UserError, match="upgrade polytag"):
        open_split(manifest.parent)
