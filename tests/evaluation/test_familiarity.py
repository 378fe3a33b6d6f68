import numpy as np
import pytest

from polytag.evaluation.familiarity import Familiarity, fit_familiarity

BASIS = np.random.RandomState(0).randn(2, 6, 64)


def photos(count, domain=0, seed=1):
    random = np.random.RandomState(seed)
    return np.float32(random.randn(count, 6) @ BASIS[domain] + 0.5 * random.randn(count, 64))


@pytest.mark.parametrize("count", [100, 1000])
def test_new_photos_of_the_same_kind_rank_evenly_and_others_last(count):
    found = fit_familiarity(photos(count), np.arange(count, dtype=np.uint64))
    own, others = (found.unfamiliar(photos(2000, domain, seed=2)) for domain in (0, 1))
    assert 0.01 < (own > 0.95).mean() < 0.09 and 0.35 < np.median(own) < 0.6
    assert (others > 0.95).mean() > 0.97
    again = Familiarity.among({f"logits/{name}": v for name, v in found.arrays().items()})
    np.testing.assert_allclose(again.unfamiliar(photos(2000, seed=2)), own, atol=1e-3)


def test_shots_of_a_burst_do_not_make_new_photos_look_strange():
    scenes = np.arange(600, dtype=np.uint64) // 10
    found = fit_familiarity(photos(60)[scenes], scenes)
    assert (found.unfamiliar(photos(1000, seed=2)) > 0.95).mean() < 0.1


def test_it_holds_far_fewer_rows_than_photos_and_needs_several_scenes():
    assert fit_familiarity(photos(40), np.arange(40, dtype=np.uint64)).axes.shape == (64, 5)
    assert fit_familiarity(photos(40), np.arange(40, dtype=np.uint64) // 5) is None
