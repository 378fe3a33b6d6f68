import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from polytag.data_processing.images.decoding import decode_photo, from_array
from polytag.data_processing.images.files import clean_image
from polytag.data_processing.images.preprocessing import Preprocessing, preprocess
from polytag.data_processing.pipeline.preprocessing import evaluation_view, over_white
from polytag.data_processing.pipeline.strict_decoding import strict_view
from tests.awkward import awkward_files, bad_files
from tests.helpers import encoded

pytestmark = [
    pytest.mark.engines,
    pytest.mark.filterwarnings("ignore:Corrupt EXIF"),
    pytest.mark.usefixtures("optimised"),
]
REFUSED = {
    *("cmyk.jpg", "xmp.jpg", "turned_in_text.png", "grey2_key.png", "deep_key.png", "1.bmp"),
    *("inset.gif", "clear.webp", "turned.webp", "animated.webp", "turned.tif", "float.tif"),
    *("phone.heic", "plain.avif"),
}


@pytest.mark.parametrize(
    ("settings", "pixel_range"),
    [
        (Preprocessing(24, 3, "squash", "bicubic"), None),
        (Preprocessing(16, 1, "crop", "bilinear", "jpeg"), (1000.0, 50000.0)),
    ],
)
def test_each_file_gives_predictions_square_or_an_error(settings, pixel_range):
    signature = [tf.TensorSpec([], tf.string)]
    view = tf.function(
        lambda data: strict_view(data, settings, pixel_range), signature, autograph=False
    )
    refused = set()
    for name, data in (awkward_files() | bad_files()).items():
        try:
            found = view(data)
        except tf.errors.InvalidArgumentError:
            refused.add(name)
        else:
            expected = preprocess(decode_photo(data, settings, pixel_range), settings)
            assert np.array_equal(found, expected), name
    without_decoder = set() if hasattr(tf.io, "decode_webp") else {"lossy.webp", "lossless.webp"}
    assert refused == REFUSED | without_decoder | set(bad_files())


def test_every_level_and_alpha_blends_as_in_pillow():
    level, alpha = np.uint8(np.mgrid[:256, :256])
    pixels = np.dstack([level, level, level, alpha])
    assert np.array_equal(over_white(tf.constant(pixels)), from_array(pixels).pixels)


@pytest.mark.slow
@pytest.mark.engines
def test_a_jpeg_of_200_megapixels_gives_one_input_everywhere():
    data = encoded(Image.linear_gradient("L").resize((16320, 12240), Image.NEAREST), "JPEG")
    settings = Preprocessing(32, 3, "squash", "bicubic")
    expected = preprocess(decode_photo(clean_image(data).data, settings), settings)
    np.testing.assert_allclose(expected[:, 0, 0], np.arange(4, 256, 8), atol=2)
    for view in (evaluation_view(tf.constant(data), settings), strict_view(data, settings, None)):
        np.testing.assert_allclose(view.numpy(), expected, atol=1)
