import numpy as np
import pytest
import tensorflow as tf

from polytag.data_processing.images.decoding import decode_photo, from_array
from polytag.data_processing.images.preprocessing import Preprocessing, preprocess
from polytag.data_processing.pipeline.preprocessing import over_white
from polytag.data_processing.pipeline.strict_decoding import strict_view
from tests.awkward import awkward_files, bad_files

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
