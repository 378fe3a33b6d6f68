import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from polytag.evaluation import coverage


def test_each_uncertain_kind_of_photo_gets_one_before_any_gets_two():
    random, kinds = np.random.RandomState(0), np.repeat([0, 1, 2, 3], [60, 20, 20, 60])
    features = random.randn(4, 32)[kinds] + 0.05 * random.randn(160, 32)
    doubts = coverage.uncertainty(np.float32([[0.5], [0.4], [0.3], [1e-6]])[kinds])
    assert kinds[coverage.most_instructive(features, doubts, 3)].tolist() == [0, 1, 2]


@given(st.integers(1, 40), st.integers(1, 50))
def test_it_chooses_so_many_different_photos_however_many_blocks_there_are(images, count):
    features = np.random.RandomState(images).randint(0, 2, (images, 3)).astype(np.float32)
    whole, coverage.AT_A_TIME = coverage.AT_A_TIME, 7
    try:
        chosen = coverage.most_instructive(features, features[:, 0], count).tolist()
    finally:
        coverage.AT_A_TIME = whole
    assert len(set(chosen) & set(range(images))) == len(chosen) == min(images, count)
