import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits

from polytag.data_processing.images.links import connected
from polytag.data_processing.images.near_duplicates import PERCEPTUAL_HASH, perceptual_hash
from polytag.data_processing.images.scenes import feature_links, scene_links
from polytag.support import neighbours
from tests.awkward import shots
from tests.helpers import encoded


def families(pictures, keys, seconds=None):
    files = (encoded(picture, "JPEG", quality=90) for picture in pictures)
    hashes = np.frombuffer(b"".join(map(perceptual_hash, files)), PERCEPTUAL_HASH).copy()
    hashes["taken"] = 0 if seconds is None else 10**9 + seconds
    return connected(len(hashes), *scene_links(hashes, np.asarray(keys)))


@pytest.mark.parametrize(
    ("scenes", "count", "room"), [(40, 5, 0.08), (12, 25, 0.02), (3, 90, 0.08)], ids=str
)
def test_bursts_and_clips_of_any_length_are_found(scenes, count, room):
    pictures = [shot for scene in range(scenes) for shot in shots(scene, count, room)]
    firsts = np.arange(scenes).repeat(count) * count
    assert families(pictures, firsts % 7).tolist() == firsts.tolist()


def test_cropped_and_mirrored_copies_are_found():
    originals = [shots(scene, 1, 0)[0] for scene in range(30)]
    mirrored = [each.transpose(Image.Transpose.FLIP_LEFT_RIGHT) for each in originals[:10]]
    cropped = [each.crop((10, 4, 86, 62)) for each in originals[10:20]]
    found = families(originals + mirrored + cropped, [0] * 50)
    assert found.tolist() == [*range(30), *range(20)]


def test_a_narrow_domain_does_not_become_one_group_for_each_class():
    digits = load_digits()
    found = families([Image.fromarray(np.uint8(15 * d)) for d in digits.images], digits.target)
    assert np.bincount(found).max() < 60 and len(set(found)) > len(found) / 2


def test_a_fixed_camera_whose_labels_vary_makes_no_scene():
    pictures = [shot for scene in range(3) for shot in shots(scene, 60, 0.02)]
    found = families(pictures, np.random.RandomState(0).rand(180) < 0.3)
    assert len(set(found)) > 30


def test_the_time_of_capture_links_shots_that_look_different():
    pictures, numbers = [shots(scene, 1, 0)[0] for scene in range(60)], np.arange(60)
    in_threes = families(pictures, numbers // 3, 600 * (numbers // 3) + numbers % 3)
    assert in_threes.tolist() == (numbers // 3 * 3).tolist()
    for seconds in (0 * numbers, 2 * numbers):  # A clock that was never set, and a conveyor.
        assert families(pictures, numbers % 4, seconds).tolist() == numbers.tolist()


@pytest.mark.parametrize("block", [8192, 300])
def test_features_link_bursts_in_a_narrow_domain_too(monkeypatch, block):
    monkeypatch.setattr(neighbours, "_BLOCK", block)
    random = np.random.RandomState(0)
    scenes = np.append(np.arange(100).repeat(4), np.arange(100, 700))
    features = np.float32(9 + random.randn(700, 64)[scenes] + 0.2 * random.randn(1000, 64))
    found = connected(1000, *feature_links(features.__getitem__, scenes % 5))
    assert (scenes[found] == scenes).all() and len(set(found)) <= (700 if block > 1000 else 720)
