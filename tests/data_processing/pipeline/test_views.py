import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from polytag.data_processing.images.preprocessing import Preprocessing
from polytag.data_processing.pipeline import augmentation
from polytag.data_processing.pipeline.preprocessing import (
    evaluation_view,
)
from tests.helpers import encoded

COLOUR = (200, 100, 40)


def test_evaluation_views():
    pixels = np.zeros((100, 200, 3), np.uint8)
    pixels[10:90, 20:180] = 255
    data = tf.constant(encoded(Image.fromarray(pixels), "PNG"))
    means = {
        mode: evaluation_view(data, Preprocessing(20, 3, mode)).numpy().mean() / 255
        for mode in ("crop", "squash", "pad")
    }
    assert means == pytest.approx({"crop": 1, "squash": 0.64, "pad": 0.32}, abs=0.01)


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


@pytest.mark.engines
@pytest.mark.parametrize(("augment", "channels"), [("mlimages", 3), ("mlimages", 1), ("light", 3)])
def test_the_device_makes_the_hosts_views(augment, channels):
    """The host rounds once more in between, and a rotation may pick the other of two pixels."""
    noise = np.random.RandomState(0).randint(0, 256, (9, 12, 3), np.uint8)
    data = tf.constant(encoded(Image.fromarray(noise).resize((80, 60)), "PNG"))

    def views(make):
        seeds = tf.data.Dataset.range(90).map(lambda n: tf.stack([n * 0, n]))
        made = seeds.map(lambda seed: make(data, seed, Preprocessing(32, channels), augment, 0.7))
        return made.batch(90).get_single_element()

    finished = augmentation.finish_views(views(augmentation.unfinished_view))["image"]
    gaps = np.abs(np.int32(finished) - np.int32(views(augmentation.training_view)))
    assert (gaps > 2).mean((1, 2, 3)).max() < 0.003
    assert gaps.mean() < 0.3


@pytest.mark.parametrize(("augment", "flips"), [("crop", False), ("light", True)])
def test_cropping_alone_keeps_left_and_right(augment, flips):
    data = tf.constant(
        encoded(Image.fromarray(np.tile(np.uint8(np.arange(40) * 6), (30, 1))), "PNG")
    )
    hows = [(data, tf.constant([0, n], tf.int64), Preprocessing(8), augment, 0.7) for n in range(8)]
    on_host = np.stack([augmentation.training_view(*how) for how in hows])
    unfinished = [augmentation.unfinished_view(*how) for how in hows]
    batch = tf.nest.map_structure(lambda *parts: tf.stack(parts), *unfinished)
    for views in (on_host, augmentation.finish_views(batch)["image"].numpy()):
        assert (views[:, 0, 0, 0] > views[:, 0, -1, 0]).any() == flips
