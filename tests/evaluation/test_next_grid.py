import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from polytag.evaluation.next_grid import GRID, best_fitting, next_grid
from polytag.support.vectors import unit_length

NONE = np.zeros(0, int)


def points(count, seed=0):
    return unit_length(np.random.RandomState(seed).randn(count, 64))


@given(st.integers(0, 120), st.integers(0, 99))
def test_a_grid_has_distinct_unknown_photos_with_the_likeliest_first(count, seed):
    random = np.random.RandomState(seed)
    chances, rows = random.rand(150) ** 9, random.permutation(150)
    found = next_grid(chances, points(150), rows[:count], rows[count:], random, best=3)
    assert len(set(found)) == len(found) == min(GRID, count) and set(found) <= set(rows[:count])
    assert list(chances[found[:3]]) == sorted(chances[rows[:count]], reverse=True)[:3]
    assert (np.diff(chances[found]) <= 0).all()


def test_a_burst_is_asked_about_once_and_not_again_after_it_has_a_label():
    vectors = unit_length(points(100).repeat(5, 0) + 0.1 * points(500, seed=1))
    chances, seen = np.linspace(0.9, 0.1, 500), np.array([0, 5])
    unknown = np.setdiff1d(np.arange(500), seen)
    drawn = next_grid(chances, vectors, unknown, seen, np.random.RandomState(0))
    assert len(set(drawn // 5) - {0, 1}) == GRID
    found = best_fitting(chances, vectors, unknown, seen, random := np.random.RandomState(0))
    assert set(range(2, 42)) <= set(found // 5) and len(found) == GRID and found[-1] > 250
    assert (np.diff(found) > 0).all()
    last = np.array([1, 2, 6])
    assert list(best_fitting(chances, vectors, last, seen, random)) == list(last)


def test_some_photos_are_taken_at_random_however_sure_the_model_is():
    chances = np.append(np.full(100, 0.5), np.full(5000, 1e-12))
    found = next_grid(chances, points(5100), np.arange(5100), NONE, np.random.RandomState(0))
    assert 3 <= (found >= 100).sum() <= 4
