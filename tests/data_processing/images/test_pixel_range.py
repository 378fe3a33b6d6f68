import io
import json
import struct

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from polytag.data_processing.images.collection_range import collection_range, measure_range
from polytag.data_processing.images.decoding import as_file
from polytag.data_processing.images.files import clean_image
from polytag.data_processing.records.manifest import read_manifest
from polytag.data_processing.records.split import open_split
from polytag.tagger.model.loading import load_model
from tests.helpers import TINY, TRANSFORMERS, coloured_images, command, encoded, read_json

RAMP = np.arange(4096, dtype=np.uint16).reshape(64, 64)
COLOURS = np.dstack([RAMP, RAMP.T, 4095 - RAMP])


def deep_png(values):
    return tf.io.encode_png(values).numpy()


def colour_tiff(values, order):
    height, width, _ = values.shape
    tags = {256: width, 257: height, 258: 16, 262: 2, 273: 8, 277: 3, 279: values.nbytes}
    fields = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, v, 0) for tag, v in tags.items())
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + values.nbytes)
    directory = struct.pack(f"{order}H", len(tags)) + fields + bytes(4)
    return header + values.astype(f"{order}u2").tobytes() + directory


TWELVE_BITS = {
    "grey PNG": (encoded(Image.fromarray(RAMP), "PNG"), RAMP),
    "grey TIFF": (encoded(Image.fromarray(RAMP), "TIFF", compression="tiff_lzw"), RAMP),
    "float TIFF": (encoded(Image.fromarray(RAMP.astype(np.float32)), "TIFF"), RAMP),
    "32-bit TIFF": (encoded(Image.fromarray(RAMP.astype(np.int32)), "TIFF"), RAMP),
    "colour PNG": (deep_png(COLOURS), COLOURS),
    "grey PNG with alpha": (deep_png(np.dstack([RAMP, RAMP | 65535])), np.dstack([RAMP] * 3)),
    "little-endian colour TIFF": (colour_tiff(COLOURS, "<"), COLOURS),
    "big-endian colour TIFF": (colour_tiff(COLOURS, ">"), COLOURS),
}


def pixels(data):
    return np.asarray(Image.open(io.BytesIO(data)))


@pytest.mark.parametrize("kind", TWELVE_BITS)
def test_a_range_is_doubted_until_it_is_stated(kind):
    data, values = TWELVE_BITS[kind]
    assert clean_image(data).doubt == (0, 4095)
    stated = clean_image(data, pixel_range=(1000, 3000))
    assert stated.doubt is None
    np.testing.assert_allclose(
        pixels(stated.data), np.clip((values - 1000.0) * 255 / 2000, 0, 255), atol=0.51
    )


@pytest.mark.parametrize(
    "data",
    [
        encoded(Image.fromarray(RAMP * 16), "PNG"),
        deep_png(COLOURS * 16),
        encoded(Image.fromarray(RAMP / np.float32(4095)), "TIFF"),
    ],
    ids=["grey", "colour", "float"],
)
def test_a_picture_that_fills_its_type_raises_no_doubt(data):
    assert clean_image(data).doubt is None


def test_a_stated_range_that_misses_the_values_is_doubted():
    assert clean_image(TWELVE_BITS["grey PNG"][0], pixel_range=(0, 255)).doubt == (0, 4095)


def test_eight_bit_pictures_are_left_alone():
    data = encoded(Image.new("RGB", (4, 4), (9, 9, 9)), "PNG")
    assert clean_image(data, pixel_range=(0, 4095))[::4] == (data, None)


@pytest.fixture
def scans(tmp_path, monkeypatch):
    """The same 40 pictures with 12 bits in `scans`, and with 8 in `plain`."""
    monkeypatch.chdir(tmp_path)
    images, labels = coloured_images(40)
    for name, kind, factor in (("scans", np.uint16, 16), ("plain", np.uint8, 1)):
        (tmp_path / name).mkdir()
        for number, image in enumerate(images):
            (tmp_path / name / f"{number}.png").write_bytes(deep_png(image.astype(kind) * factor))
    rows = [f"{n}.png,{r:g},{g:g}" for n, (r, g) in enumerate(labels[:, :2])]
    (tmp_path / "labels.csv").write_text("\n".join(["image,red,green", *rows]))
    return {"images": "scans", "labels": "labels.csv"}


def test_conversion_takes_the_range_from_the_pictures(scans, tmp_path, capsys):
    assert command("convert", **scans, output="data/train") == 0
    assert "warning" not in capsys.readouterr().err
    assert read_manifest(tmp_path / "data/train").pixel_range == (0, 4095)
    for record in open_split("data/train").read():
        np.testing.assert_allclose(pixels(record.image), Image.open(f"plain/{record.name}"), atol=1)
    assert command("convert", **scans, output="data/train") == 0


@pytest.mark.parametrize(
    ("pictures", "expected"),
    [
        ([RAMP // 4, RAMP // 40], (0, 1023)),
        ([np.where(RAMP == 9, 65535, RAMP)], (0, 4095)),
        ([29_000 + RAMP // 8, 29_500 + RAMP // 8], (29_000, 30_011)),
        ([np.int32(RAMP) - 1024], (-1024, 3071)),
        ([RAMP, RAMP * 16], None),
        ([RAMP * 0, np.uint16(RAMP > 9) * np.uint16(65535)], None),
        ([RAMP, RAMP / np.float32(4095)], None),
    ],
    ids=["10 bits", "a hot pixel", "thermal", "CT", "16 bits", "masks", "two types"],
)
def test_the_range_of_a_collection(pictures, expected):
    files = (encoded(Image.fromarray(values), "TIFF") for values in pictures)
    assert collection_range(list(map(measure_range, files))) == expected


@pytest.mark.parametrize("values", [RAMP, COLOURS], ids=["grey", "colour"])
def test_deep_arrays_keep_their_bits_until_the_range_is_known(values):
    data = as_file(values, None)
    assert collection_range([measure_range(data)]) == (0, 4095)
    found = pixels(clean_image(data, pixel_range=(0, 4095)).data)
    np.testing.assert_allclose(found, values / 4095 * 255, atol=0.51)


def test_a_second_split_takes_the_range_of_the_first(scans, tmp_path):
    assert command("convert", **scans, output="data/train", pixel_range="0,4080") == 0
    assert command("convert", **scans, output="data/val") == 0
    assert read_manifest(tmp_path / "data/val").pixel_range == (0, 4080)
    for record in open_split("data/val").read():
        assert (pixels(record.image) == Image.open(f"plain/{record.name}")).all()


@pytest.mark.parametrize("text", ["4095", "9,1", "0,inf", "low,high", "1,2,3"])
def test_a_bad_range_is_a_usage_error(text, photos, tmp_path):
    assert command("convert", images=photos, output=tmp_path / "out", pixel_range=text) == 2


def test_a_trained_model_takes_the_range_of_its_records(scans, tiny):
    assert command("convert", **scans, output="data/train", pixel_range="0,4080") == 0
    assert command("train", data_dir="data", model_dir="m", max_iter=1, **TINY) == 0
    assert load_model("m").pixel_range == (0, 4080)


@pytest.mark.usefixtures("known_machine")
def test_the_range_travels_to_prediction_evaluation_and_the_export(scans, tmp_path, capsys):
    stated = {"pixel_range": "0,4080", "pretrain_ckpt": TRANSFORMERS / "dinov2_swiglu"}
    assert command("fit", **scans, **stated, model_dir="m") == 0

    def results(images):
        assert command("predict", model_dir="m", images=images, result="p", threshold=0) == 0
        flags = scans | {"images": images, "result": "r.json"}
        assert command("evaluate", model_dir="m", **flags) == 0
        return (tmp_path / "p").read_text(), read_json(tmp_path / "r.json")["loss"]

    assert (found := results("scans")) == results("plain")
    assert "8 bits" not in capsys.readouterr().err
    assert command("export", "--keep_exemplars", model_dir="m", output="export") == 0
    assert read_json(tmp_path / "export/polytag.json")["preprocessing"]["pixel_range"] == [0, 4080]
    serve = tf.saved_model.load("export").signatures["serving_default"]
    served = serve(
        image_bytes=tf.stack([tf.io.read_file(f"{name}/0.png") for name in ("scans", "plain")])
    )
    tags = json.loads(found[0].splitlines()[0])["tags"]
    np.testing.assert_allclose(served["scores"], [[tags["red"], tags["green"]]] * 2, atol=1e-4)


def test_a_model_without_a_range_warns_of_deep_pictures(scans, trained, capsys):
    assert command("predict", model_dir=trained, images="scans", result="p") == 0
    assert "--pixel_range=0,3984" in capsys.readouterr().err
    assert (
        command("predict", model_dir=trained, images="scans", result="p", pixel_range="0,4080") == 0
    )
    assert "8 bits" not in capsys.readouterr().err
