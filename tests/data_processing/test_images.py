import contextlib
import io

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from polytag.data_processing import image_files as images
from polytag.data_processing.image_files import BadImage, clean_image
from polytag.data_processing.pipeline import augmentation
from polytag.data_processing.pipeline.preprocessing import (
    Preprocessing,
    decode_box,
    evaluation_view,
    ten_views,
)

COLOUR = (200, 100, 40)


def encoded(picture, kind, **options):
    buffer = io.BytesIO()
    picture.save(buffer, kind, **options)
    return buffer.getvalue()


def as_trained(data, **options):
    """What TensorFlow decodes from the cleaned bytes."""
    clean = tf.constant(clean_image(data, **options).data)
    return decode_box(clean, lambda shape: tf.concat([[0, 0], shape], 0), 999, 3).numpy()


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
        images.read_file(tmp_path / "absent.jpg")
    monkeypatch.setattr(images, "MAX_PIXELS", 4000)
    with pytest.raises(BadImage, match="limit of 4,000 pixels"):
        clean_image(encoded(noise, "PNG"))


def test_evaluation_views():
    pixels = np.zeros((100, 200, 3), np.uint8)
    pixels[10:90, 20:180] = 255
    data = tf.constant(encoded(Image.fromarray(pixels), "PNG"))
    means = {
        mode: evaluation_view(data, Preprocessing(20, 3, mode)).numpy().mean() / 255
        for mode in ("crop", "squash", "pad")
    }
    assert means == pytest.approx({"crop": 1, "squash": 0.64, "pad": 0.32}, abs=0.01)
    views = ten_views(data, Preprocessing(20)).numpy()
    assert np.array_equal(views[4], evaluation_view(data, Preprocessing(20, 3, "center")))
    assert np.array_equal(views[5:], views[:5, :, ::-1]) and not np.array_equal(views[0], views[3])


def test_large_jpegs_decode_at_a_reduced_size():
    ramp = np.broadcast_to(np.linspace(0, 255, 803).astype(np.uint8)[None, :, None], (601, 803, 3))
    views = [
        evaluation_view(tf.constant(encoded(Image.fromarray(ramp), kind)), Preprocessing(32))
        for kind in ("JPEG", "PNG")
    ]
    np.testing.assert_allclose(*np.float32(views), atol=4)


def test_rotation_and_jitter():
    pixels = np.float32(np.random.RandomState(0).randint(90, 160, (9, 9, 3)))
    tensor = tf.constant(pixels)
    assert np.array_equal(augmentation.rotate(tensor, np.pi / 2), np.rot90(pixels))
    assert not augmentation.rotate(tensor, np.pi / 4).numpy()[0, 0].any()
    grey, mean = pixels @ [[0.299], [0.587], [0.114]], pixels.mean((0, 1))
    for draws, expected in (
        ([1, 0, 0, 0], pixels + 32),
        ([0, -1, 0, 0], (pixels + grey) / 2),
        ([0, 0, 0, -1], (pixels + mean) / 2),
    ):
        np.testing.assert_allclose(
            augmentation.jitter(tensor, tf.constant(draws, tf.float32)), expected, atol=0.01
        )
    red = tf.constant(np.broadcast_to(np.float32([160, 80, 80]), (9, 9, 3)))
    hues = [
        tf.image.rgb_to_hsv(augmentation.jitter(red, tf.constant([0, 0, turn, 0])))[0, 0, 0]
        for turn in (-1.0, 1.0)
    ]
    assert sorted(map(float, hues)) == pytest.approx([0.2, 0.8], abs=0.06)


def test_the_recipe_treats_a_third_of_images_each_way():
    data = tf.constant(encoded(Image.new("RGB", (40, 30), COLOUR), "PNG"))

    def views(augment):
        seeds = tf.data.Dataset.range(300).map(lambda n: tf.stack([n * 0, n]))
        return (
            seeds.map(
                lambda s: augmentation.training_view(data, s, Preprocessing(32), augment, 0.7)
            )
            .batch(300)
            .get_single_element()
            .numpy()
        )

    full = views("mlimages")
    untouched, even = (full == COLOUR).all((1, 2, 3)), (full == full[:, :1, :1]).all((1, 2, 3))
    assert (untouched.mean(), even.mean()) == pytest.approx((1 / 3, 2 / 3), abs=0.09)
    assert np.array_equal(full, views("mlimages")) and (views("light") == COLOUR).all()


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
