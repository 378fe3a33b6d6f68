import numpy as np
import pytest
from sklearn.metrics import average_precision_score

from polytag.benchmarks.intervals import Population, coverage
from polytag.evaluation.comparison import _resampled, compare
from polytag.evaluation.table import ScoreTable


def compared(first, second, labels):
    tables = [ScoreTable(labels.shape[1]) for _ in range(2)]
    for table, scores in zip(tables, (first, second), strict=True):
        table.add(np.float32(scores), np.float32(labels))
    return compare(*tables, [f"tag {at}" for at in range(labels.shape[1])])


def test_resampled_precision_is_scikit_learns_with_ties_and_unknown_labels():
    random = np.random.RandomState(0)
    scores, labels = np.float32(random.randint(0, 8, 60)), random.randint(-1, 2, 60)
    weights, known = np.float32(random.poisson(1, (60, 5))), labels >= 0
    found = _resampled(np.where(known, scores, np.nan), np.flatnonzero(labels > 0), weights)
    expected = [
        average_precision_score(labels[known], scores[known], sample_weight=column[known])
        for column in weights.T
    ]
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_the_interval_covers_the_true_difference():
    population = Population(images=150, shares=(0.3, 0.2, 0.1, 0.05), gap=0.4)
    assert 0.93 <= coverage(population, trials=400)[0] <= 0.97


def test_pairing_finds_a_small_gain_and_swapping_the_models_mirrors_it():
    random = np.random.RandomState(0)
    labels, noise = random.rand(300, 4) < 0.3, random.randn(300, 4)
    better, worse = noise + 1.1 * labels, noise + labels
    found, mirrored = compared(better, worse, labels), compared(worse, better, labels)
    assert 0 < found.overall.low < found.overall.gain < found.overall.high < 0.05
    assert mirrored.overall.high == pytest.approx(-found.overall.low)
    assert mirrored.verdict("A", "B") == "B is better than A, by more than noise"


def test_two_equally_good_models_differ_within_noise():
    random = np.random.RandomState(0)
    labels = random.rand(300, 4) < 0.3
    found = compared(random.randn(300, 4) + labels, random.randn(300, 4) + labels, labels)
    assert "within noise" in found.verdict("A", "B")


def test_one_positive_proves_nothing_and_a_tag_without_any_is_left_out():
    labels = np.zeros((20, 2))
    labels[0, 0] = 1
    found = compared(labels, -labels, labels)
    assert list(found.by_tag) == ["tag 0"]
    assert found.overall == pytest.approx((1, 0.05, -1, 1))
