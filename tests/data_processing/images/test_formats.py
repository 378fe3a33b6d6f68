import io

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from polytag.data_processing.images.decoding import decode_photo
from polytag.data_processing.images.files import clean_image
from polytag.data_processing.images.formats import BadImage
from polytag.data_processing.images.preprocessing import Preprocessing
from tests.awkward import raw_file, scene
from tests.helpers import encoded

RED = Image.new("RGB", (32, 32), "red")


def from_a_phone(picture, kind, **options):
    if kind == "AVIF":
        return encoded(picture, kind, speed=10, **options)
    buffer = io.BytesIO()
    pillow_heif.from_pillow(picture).save(buffer, enc_params={"preset": "ultrafast"}, **options)
    return buffer.getvalue()


def shown(data):
    return np.asarray(Image.open(io.BytesIO(clean_image(data).data)))


@pytest.mark.parametrize("kind", ["HEIC", "AVIF"])
def test_a_phones_photo_is_turned_upright_once(kind):
    pixels, exif = np.zeros((64, 128, 3), np.uint8), Image.Exif()
    pixels[:, :64], exif[0x0112] = (200, 100, 40), 6
    upright = shown(from_a_phone(Image.fromarray(pixels), kind, exif=exif.tobytes()))
    assert upright.shape == (128, 64, 3)
    np.testing.assert_allclose(upright[[20, 100], 30], [(200, 100, 40), (0, 0, 0)], atol=6)


@pytest.mark.parametrize("kind", ["HEIC", "AVIF"])
def test_a_cut_photo_is_rejected_as_damaged(kind):
    with pytest.raises(BadImage, match="truncated or damaged"):
        clean_image(from_a_phone(RED, kind)[:-30])


def test_a_large_photo_is_stored_as_jpeg():
    stored = clean_image(from_a_phone(RED.resize((1200, 900)), "AVIF")).data
    assert Image.open(io.BytesIO(stored)).format == "JPEG"


@pytest.mark.parametrize(
    ("name", "data"),
    [
        *((kind, encoded(RED, kind)) for kind in ("ICO", "PCX", "TGA", "SGI", "DDS", "PDF", "EPS")),
        ("JPEG 2000", encoded(RED, "JPEG2000")),
        ("JPEG XL", b"\xff\x0a" + bytes(40)),
        ("DICOM", bytes(128) + b"DICM" + bytes(40)),
        ("PSD", b"8BPS\0\1" + bytes(40)),
        ("SVG", b'<?xml version="1.0"?>\n<svg width="1"/>'),
        ("HTML", b"<!DOCTYPE html><html><svg ></svg></html>"),
        ("a video", b"\0\0\0\x18ftypmp42" + bytes(40)),
        ("RAW", encoded(RED, "TIFF", tiffinfo={50706: b"\1\4\0\0"})),
        ("Git LFS", b"version https://git-lfs.github.com/spec/v1\n"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_format_is_refused_by_its_name(name, data):
    with pytest.raises(BadImage, match=name):
        clean_image(data)


@pytest.mark.parametrize("header", [b"II*\0", b"IIRO", b"\0\0\0\x18ftypcrx CMT1II*\0"])
def test_a_raw_file_is_its_largest_preview_turned_upright(header):
    picture = scene(64, 48).convert("RGB")
    data = header + raw_file(picture, orientation=6)[4:]
    expected = np.rot90(
        np.asarray(Image.open(io.BytesIO(encoded(picture, "JPEG", quality=95)))), -1
    )
    assert np.array_equal(decode_photo(data, Preprocessing(8)).pixels, expected)
    assert shown(data).shape == expected.shape
