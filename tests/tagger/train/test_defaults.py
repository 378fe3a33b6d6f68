import dataclasses

import pytest

from polytag.data_processing.records.split import open_split
from polytag.models.heads.kernel_ridge import MAX_EXACT_IMAGES
from polytag.settings.config import make_config
from polytag.tagger.train import defaults


def sized(data, images, image_bytes=1000):
    shards = [{"file": "a", "images": images, "bytes": images * image_bytes}]
    return dataclasses.replace(open_split(data / "train").manifest, shards=shards)


@pytest.mark.parametrize(
    ("image_bytes", "flags", "window"),
    [
        (1 << 10, {}, 2048),
        (1 << 18, {}, 512),
        (1 << 22, {}, 8 * 32),
        (1 << 22, {"shuffle_buffer": 5000}, 5000),
    ],
)
def test_large_images_get_a_smaller_shuffle_window(data, image_bytes, flags, window):
    manifest = sized(data, 10_000, image_bytes)
    assert defaults.for_tagging(make_config(flags), manifest, 1).shuffle_buffer == window


def test_mobilenetv3_is_fine_tuned_with_its_pretrained_statistics(data):
    configs = (
        make_config({"recipe": "finetune", "architecture": name})
        for name in ("mobilenetv3", "standard")
    )
    found = [defaults.for_tagging(config, sized(data, 4000), 1) for config in configs]
    assert [each.freeze_batch_norm for each in found] == [True, False]


def test_the_recipe_scales_with_the_data(data):
    config = make_config({"recipe": "finetune"})
    sizes = (100, 4000, MAX_EXACT_IMAGES + 1, 10**7)
    found = [defaults.for_tagging(config, sized(data, images), 1) for images in sizes]
    assert [each.epochs for each in found] == [30, 10, 6, 4]
    assert [each.exemplars for each in found] == [True, True, False, False]
