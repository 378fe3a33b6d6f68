import numpy as np
import pytest
from PIL import Image

from polytag.data_processing.images.decoding import decode_photo
from polytag.data_processing.images.files import clean_image, thumbnail
from polytag.data_processing.images.formats import BadImage
from polytag.data_processing.images.preprocessing import Preprocessing
from tests.helpers import encoded

RANDOM = np.random.RandomState(0)
PICTURE = Image.fromarray(RANDOM.randint(0, 256, (48, 96, 3), np.uint8))
TRAILERS = [b"", b"\0\0trailer" + RANDOM.bytes(5000), encoded(PICTURE, "JPEG")]
KINDS = [{}, {"progressive": True}, {"restart_marker_rows": 1}]


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("trailer", TRAILERS, ids=["bare", "noise", "second picture"])
def test_a_jpeg_without_an_end_marker_has_the_pixels_of_the_whole_one(kind, trailer):
    whole, settings = encoded(PICTURE, "JPEG", **kind), Preprocessing(8)
    data, expected = whole[:-2] + trailer, decode_photo(whole, settings).pixels.tobytes()
    assert decode_photo(data, settings).pixels.tobytes() == expected
    assert clean_image(data)[1:3] == (48, 96)
    assert thumbnail(data, 8)[0].tobytes() == thumbnail(whole, 8)[0].tobytes()


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_a_jpeg_that_lacks_pixels_is_rejected_wherever_it_is_cut(kind):
    whole = encoded(PICTURE, "JPEG", **kind)
    restarts = [at for at in range(len(whole)) if whole[at : at + 2] in (b"\xff\xd0", b"\xff\xd1")]
    for length in [*range(4, len(whole) - 4, 37), *restarts]:
        with pytest.raises(BadImage):
            clean_image(whole[:length])
