import contextlib

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from polytag.data_processing.images import files
from polytag.data_processing.images.files import clean_image
from polytag.data_processing.images.formats import BadImage
from polytag.data_processing.images.preprocessing import Preprocessing
from polytag.data_processing.pipeline.preprocessing import (
    decode_box,
)
from tests.helpers import encoded

COLOUR = (200, 100, 40)


def as_trained(data, **options):
    """What TensorFlow decodes from the cleaned bytes."""
    clean = tf.constant(clean_image(data, **options).data)
    return decode_box(
        clean, lambda shape: tf.concat([[0, 0], shape], 0), Preprocessing(999)
    ).numpy()


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("RGB", k) for k in ("PNG", "WEBP", "BMP", "TIFF", "JPEG")]
    + [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("L", "JPEG"), ("P", "PNG"), ("1", "PNG")],
)
@pytest.mark.parametrize("size", [(1, 1), (9, 6)])
def test_every_kind_gives_what_a_viewer_shows(mode, kind, size):
    picture = Image.new("RGB", size, COLOUR).convert(mode)
    np.testing.assert_allclose(as_trained(encoded(picture, kind)), picture.convert("RGB"), atol=4)


def test_gif_gives_its_first_frame():
    frames = [Image.new("RGB", (4, 4), colour) for colour in (COLOUR, "blue")]
    assert (
        as_trained(encoded(frames[0], "GIF", save_all=True, append_images=frames[1:])) == COLOUR
    ).all()


def test_transparency_is_over_white():
    np.testing.assert_allclose(
        as_trained(encoded(Image.new("RGBA", (2, 2), (0, 0, 255, 128)), "PNG"))[0, 0],
        (127, 127, 255),
        atol=1,
    )
    for mode in ("P", "L"):
        assert (as_trained(encoded(Image.new(mode, (2, 2)), "PNG", transparency=0)) == 255).all()


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_sixteen_bits_are_scaled(kind):
    ramp = Image.fromarray(np.arange(65536, dtype=np.uint16).reshape(256, 256))
    assert as_trained(encoded(ramp, kind)).mean() == pytest.approx(127.5, abs=0.6)


def test_exif_orientation_is_applied():
    pixels, exif = np.zeros((16, 32, 3), np.uint8), Image.Exif()
    pixels[:, :16], exif[0x0112] = 255, 6
    upright = as_trained(encoded(Image.fromarray(pixels), "JPEG", exif=exif))
    assert upright.shape == (32, 16, 3) and upright[:14].min() > 240 and upright[18:].max() < 15


def test_a_sound_jpeg_keeps_its_bytes_unless_too_large():
    data = encoded(Image.new("RGB", (40, 20), COLOUR), "JPEG")
    assert clean_image(data, 40).data == data and as_trained(data, max_side=10).shape == (5, 10, 3)


def test_bad_files_are_rejected_with_their_reason(tmp_path, monkeypatch):
    noise = Image.fromarray(np.random.RandomState(0).randint(0, 256, (64, 64, 3), np.uint8))
    cut = [(encoded(noise, kind)[:-900], "truncated") for kind in ("JPEG", "PNG")]
    for data, reason in ((b"", "empty"), (b"<html>404</html>", "HTML"), *cut):
        with pytest.raises(BadImage, match=reason):
            clean_image(data)
    with pytest.raises(BadImage, match="missing"):
        files.read_file(tmp_path / "absent.jpg")
    with pytest.raises(BadImage, match="locale"):
        files.read_file("\ud800.jpg")
    monkeypatch.setattr(files, "MAX_PIXELS", 4000)
    with pytest.raises(BadImage, match="limit of 4,000 pixels"):
        clean_image(encoded(noise, "PNG"))


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_whatever_conversion_accepts_tensorflow_decodes(kind):
    random = np.random.RandomState(0)
    sound = encoded(Image.fromarray(random.randint(0, 256, (24, 24, 3), np.uint8)), kind)
    damaged = [sound[:-cut] + tail for cut in range(1, 20) for tail in (b"", b"\0" * 40)]
    for place in random.randint(2, len(sound), 300):
        damaged.append(
            sound[:place] + bytes([random.choice([0, 255, place % 256])]) + sound[place + 1 :]
        )
    accepted = 0
    for data in damaged:
        with contextlib.suppress(BadImage):
            assert as_trained(data).shape[2] == 3
            accepted += 1
    assert 0 < accepted < len(damaged)
