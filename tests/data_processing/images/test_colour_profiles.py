import functools
import io
import struct

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from polytag.data_processing.images.decoding import as_file, decode_image, decode_photo
from polytag.data_processing.images.files import clean_image
from polytag.data_processing.images.preprocessing import Preprocessing, preprocess
from polytag.data_processing.images.small_copy import CopySettings, small_copy
from polytag.data_processing.pipeline.colour_profiles import png_in_srgb
from polytag.data_processing.pipeline.file_bytes import FileBytes
from polytag.data_processing.pipeline.preprocessing import evaluation_view
from tests.awkward import DISPLAY_P3, P3_PRIMARIES, formula, in_profile, rgb_profile
from tests.helpers import encoded

SETTINGS = Preprocessing(24, resize="squash")
COLOURS = np.uint8([[(200, 50, 60), (60, 170, 70), (220, 190, 60)]])
PICTURE = Image.fromarray(COLOURS).resize((96, 96), Image.Resampling.BILINEAR)
TABLE = np.round(65535 * np.linspace(0, 1, 50) ** 2).astype(">u2").tobytes()
CURVES = {
    "linear": b"curv" + bytes(8),
    "gamma": b"curv" + struct.pack(">4xIH2x", 1, 461),
    "table": b"curv" + struct.pack(">4xI", 50) + TABLE,
    "formula 0": formula(0, 1.8),
    "formula 1": formula(1, 2, 1.05, -0.05),
    "formula 2": formula(2, 2, 1.04, -0.05, 0.01),
    "formula 4": formula(4, 2.4, 0.94, 0.05, 0.08, 0.1, 0.01, 0.01),
}
PROFILES = {name: rgb_profile(P3_PRIMARIES, curve) for name, curve in CURVES.items()}
PROFILES["Display P3"] = DISPLAY_P3


def square(image, settings=SETTINGS):
    return np.int32(preprocess(decode_image(image, settings, None), settings))


@functools.cache
def traced():
    return tf.function(lambda data: evaluation_view(data, SETTINGS), autograph=False)


def in_training(data):
    return np.int32(traced()(tf.constant(data)))


@pytest.mark.engines
@pytest.mark.parametrize("name", PROFILES)
def test_both_pipelines_give_a_jpeg_its_colours_in_srgb(name):
    data = in_profile(PICTURE, PROFILES[name])
    assert clean_image(data).data == data
    np.testing.assert_allclose(square(data), square(PICTURE), atol=4)
    np.testing.assert_allclose(in_training(data), square(data), atol=1)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
def test_every_way_to_a_model_keeps_the_colours(kind):
    data, expected = in_profile(PICTURE, DISPLAY_P3, kind), square(PICTURE)
    loaded = Image.open(io.BytesIO(data)).copy()
    for image in (data, loaded, as_file(loaded, None)):
        np.testing.assert_allclose(square(image), expected, atol=3)
    copies = clean_image(data), clean_image(data, 48), small_copy(data, CopySettings(48))
    for stored in copies:
        assert abs(in_training(stored.data) - expected).mean() < 2
    ignored = square(data, Preprocessing(24, resize="squash", colour_profiles=False))
    assert abs(ignored - expected).mean() > 6


@pytest.mark.engines
def test_a_saved_model_applies_the_profile_of_a_png():
    data = in_profile(PICTURE.resize((24, 24)), DISPLAY_P3, "PNG")
    found = png_in_srgb(tf.io.decode_png(data), FileBytes(tf.constant(data)))
    np.testing.assert_allclose(found, square(data), atol=1)


@pytest.mark.parametrize("profile", [DISPLAY_P3[:200], b"no profile"], ids=["cut", "text"])
def test_a_broken_profile_is_ignored(profile):
    data = encoded(PICTURE, "JPEG", icc_profile=profile)
    assert decode_photo(data, SETTINGS).profile is None
    assert np.array_equal(in_training(data), square(encoded(PICTURE, "JPEG")))
