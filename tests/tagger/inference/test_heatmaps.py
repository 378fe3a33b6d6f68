import dataclasses

import numpy as np
import pytest
from PIL import Image

import polytag
from polytag.data_processing.images.preprocessing import Preprocessing
from polytag.models.context import Context
from polytag.models.heads.base import KERNEL
from polytag.models.heads.linear import Linear
from polytag.tagger.inference.heatmaps import without_padding
from tests.helpers import CLASSES, coloured_images


def test_a_padded_models_maps_cover_only_the_picture():
    maps = np.tile(np.arange(8.0)[:, None], (1, 1, 8))
    wide = without_padding(maps, Preprocessing(32, resize="pad"), height=50, width=100)
    assert wide[0, :, 0].tolist() == [2, 2, 3, 3, 4, 4, 5, 5]
    assert np.array_equal(without_padding(maps, Preprocessing(32, resize="squash"), 50, 100), maps)


@pytest.mark.parametrize("kind", ["model", "onnx"])
def test_a_tag_is_seen_on_its_side_of_the_upright_picture(kind, shipped, tmp_path):
    tagger = polytag.load(shipped / kind)
    pixels = np.random.RandomState(0).randint(0, 100, (40, 48, 3), np.uint8)
    pixels[:, 24:, 1] += 150
    (exif := Image.Exif())[0x0112] = 3
    Image.fromarray(pixels[::-1, ::-1]).save(tmp_path / "turned.png", exif=exif)
    maps = tagger.heatmaps(tmp_path / "turned.png")
    left, right = np.array_split(maps[tagger.classes.index(CLASSES[1])], 2, axis=1)
    assert len(maps) == len(CLASSES) and right.mean() > left.mean()
    with pytest.raises(polytag.UserError, match="one image"):
        tagger.heatmaps([pixels])


def test_a_linear_heads_map_is_its_class_activation_map():
    random = np.random.RandomState(0)
    cells, weights = np.float32(random.randn(1, 2, 3, 4)), {KERNEL: np.float32(random.randn(4, 5))}
    context = Context(lambda name, shape, *_, **__: weights.get(name, np.ones(shape, "f")))
    maps = Linear(5).heatmaps(cells.mean((1, 2)), cells, context)
    expected = (cells[0] - cells.mean((1, 2))) @ weights[KERNEL] / 6
    np.testing.assert_allclose(maps, expected, atol=1e-4)


def test_a_trained_model_knows_unfamiliar_photos_while_its_records_are_there(trained, tmp_path):
    tagger, stripes = polytag.load(trained), np.uint8(np.indices((20, 24, 3))[1] // 4 % 2 * 255)
    own = tagger.unfamiliar(coloured_images(40, seed=7)[0])
    assert tagger.unfamiliar(stripes) > 0.95 and 0.2 < np.median(own) < 0.8
    assert tagger.heatmaps(stripes).shape == (len(CLASSES), 2, 2)
    model = (tagger := polytag.load(trained))._model.trained
    model.config = dataclasses.replace(model.config, data_dir=str(tmp_path / "gone"))
    with pytest.raises(polytag.UserError, match="training images in their place"):
        tagger.unfamiliar(stripes)
