"""Squares are the same with and without TensorFlow, and whatever holds the pixels."""

import io

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from polytag.data_processing.images.decoding import decode_photo, from_array, from_pillow
from polytag.data_processing.images.files import clean_image
from polytag.data_processing.images.formats import BadImage
from polytag.data_processing.images.preprocessing import (
    CHOICES,
    QUICKEST_SHRINK,
    Preprocessing,
    preprocess,
    ten_crops,
)
from polytag.data_processing.pipeline.preprocessing import evaluation_view
from tests.awkward import awkward_files, bad_files, exif, scene
from tests.helpers import encoded

pytestmark = pytest.mark.filterwarnings("ignore:Corrupt EXIF")
SQUASH = Preprocessing(16, resize="squash", interpolation="bicubic")


def of_file(data, settings=SQUASH, pixel_range=None):
    return preprocess(decode_photo(data, settings, pixel_range), settings)


@pytest.mark.engines
@given(
    settings=st.builds(
        Preprocessing,
        size=st.integers(8, 40),
        **{name: st.sampled_from(CHOICES[name]) for name in ("channels", "resize", "shrink")},
        interpolation=st.sampled_from(["bilinear", "bicubic"]),
    ),
    width=st.integers(1, 400),
    height=st.integers(1, 400),
    kind=st.sampled_from(["JPEG", "PNG"]),
    mode=st.sampled_from(["RGB", "L"]),
)
def test_a_square_is_the_one_that_evaluation_makes(settings, width, height, kind, mode):
    # Without subsampled colour, which TensorFlow's partial decoding gets wrong at a crop's edge.
    options = {"subsampling": 0} if (kind, settings.shrink) == ("JPEG", "jpeg") else {}
    data = encoded(scene(width, height).convert(mode), kind, **options)
    gaps = abs(np.int32(evaluation_view(tf.constant(data), settings)) - of_file(data, settings))
    assert gaps.max() <= (settings.channels == 1) and gaps.mean() < 0.02


@pytest.mark.parametrize("interpolation", ["lanczos3", "nearest"])
def test_the_other_interpolations_are_tensorflows_too(interpolation):
    settings = Preprocessing(32, interpolation=interpolation)
    data = encoded(scene(), "PNG")
    np.testing.assert_allclose(
        np.int32(evaluation_view(tf.constant(data), settings)), of_file(data, settings), atol=1
    )


@pytest.mark.parametrize("name", ["1.png", "grey2.png", "palette4.png"])
def test_records_of_other_programs_may_hold_pngs_of_few_bits(name):
    data = awkward_files()[name]
    assert np.array_equal(evaluation_view(tf.constant(data), SQUASH), of_file(data))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_turned_jpeg_gives_the_square_of_its_upright_pixels(orientation):
    data = encoded(scene(403, 301), "JPEG", exif=exif(orientation))
    pixels = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    assert np.array_equal(of_file(data), preprocess(from_array(pixels), SQUASH))


def test_a_file_an_opened_picture_and_a_loaded_one_give_the_same_square():
    for name, data in awkward_files().items():
        if name != "phone.heic":
            picture = Image.open(io.BytesIO(data))
            assert np.array_equal(
                preprocess(from_pillow(picture, SQUASH), SQUASH), of_file(data)
            ), name
            picture.load()
            assert np.array_equal(
                preprocess(from_pillow(picture, SQUASH), SQUASH), of_file(data)
            ), name


def test_prediction_sees_the_pixels_that_conversion_stores_without_loss():
    for name, data in awkward_files().items():
        if (clean := clean_image(data).data).startswith(b"\x89PNG"):
            assert np.array_equal(of_file(clean), of_file(data)), name


def test_an_opened_jpeg_is_shrunk_by_its_decoder_like_its_file():
    settings, data = Preprocessing(16, shrink="jpeg"), awkward_files()["large_turned.jpg"]
    photo = from_pillow(Image.open(io.BytesIO(data)), settings)
    assert (photo.height, photo.width, photo.shrunk, photo.pixels.size) == (403, 301, 8, (38, 51))


@pytest.mark.parametrize("name", bad_files())
def test_a_bad_file_is_refused(name):
    with pytest.raises(BadImage):
        of_file(bad_files()[name])


@pytest.mark.parametrize(
    "change",
    [
        np.int64,
        np.float32,
        lambda pixels: pixels / 255,
        lambda pixels: np.uint16(pixels) * 257,
        lambda pixels: np.dstack([pixels, np.full(pixels.shape[:2], 255)]),
        np.asfortranarray,
    ],
)
def test_arrays_of_other_types_give_the_same_pixels(change):
    assert np.array_equal(from_array(change(np.asarray(scene()))).pixels, scene())


@pytest.mark.parametrize(
    ("pixels", "reason"),
    [
        (np.zeros((3, 32, 32), np.uint8), "shape"),
        (np.zeros((0, 5, 3), np.uint8), "shape"),
        (np.full((5, 5, 3), -1.0), "do not normalise"),
        (np.full((5, 5), np.nan), "nan"),
        (np.full((5, 5), "a"), "give numbers"),
    ],
)
def test_an_array_that_is_no_picture_is_refused(pixels, reason):
    with pytest.raises(BadImage, match=reason):
        from_array(pixels)


def test_ten_squares_are_the_corners_and_the_centre_and_their_mirrors():
    settings, photo = Preprocessing(56, resize="center"), from_array(np.asarray(scene(80, 64)))
    squares, pixels = ten_crops(photo, settings), np.asarray(photo.pixels)
    corners = [pixels[top:, left:][:56, :56] for top in (0, 8) for left in (0, 24)]
    assert np.array_equal(squares[:5], [*corners, pixels[4:60, 12:68]])
    assert np.array_equal(squares[5:], squares[:5, :, ::-1])


def test_the_quickest_shrink_is_the_decoders_for_a_jpeg_and_blocks_for_the_rest():
    picture, quick = Image.effect_noise((160, 130), 60), Preprocessing(16, shrink=QUICKEST_SHRINK)
    for kind, shrink in {"JPEG": "jpeg", "PNG": "blocks"}.items():
        data = encoded(picture, kind)
        assert np.array_equal(of_file(data, quick), of_file(data, Preprocessing(16, shrink=shrink)))
