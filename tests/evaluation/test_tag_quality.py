import numpy as np
import pytest
from scipy import special
from sklearn.metrics import average_precision_score

from polytag.evaluation.tag_quality import estimate_quality
from polytag.evaluation.thresholds import expected_best


def folder(seed, photos=4000):
    random = np.random.RandomState(seed)
    logits = 2.5 * random.randn(photos) - 4
    return logits, (random.rand(photos) < special.expit(logits - 0.5)).astype(int), random


@pytest.mark.parametrize("seed", range(4))
def test_the_estimate_is_for_the_folder_and_not_for_the_chosen_photos(seed):
    logits, truth, random = folder(seed)
    is_chosen = random.rand(len(logits)) < 0.02 + 0.7 * special.expit(logits)
    found = estimate_quality(logits, logits, np.where(is_chosen, truth, -1))
    whole = average_precision_score(truth, logits)
    assert abs(found.value - whole) < 0.07 and found.gain == 0 and found.may_stop
    assert average_precision_score(truth[is_chosen], logits[is_chosen]) > whole + 0.07


def test_with_all_labels_it_is_their_average_precision():
    logits, truth, random = folder(0)
    worse = logits + 2 * random.randn(len(logits))
    found = estimate_quality(logits, worse, truth)
    assert found.value == pytest.approx(average_precision_score(truth, logits))
    assert found.value - found.gain == pytest.approx(average_precision_score(truth, worse))
    assert found.is_clear and found.still_gains


def test_a_few_photos_give_no_clear_figure_and_no_advice_to_stop():
    logits, truth, _ = folder(0, photos=120)
    found = estimate_quality(logits, logits, truth)
    assert not found.is_clear and not found.may_stop


def test_the_threshold_from_chances_alone_is_nearly_the_best():
    logits, truth, _ = folder(1, photos=20_000)
    chances = special.expit(logits - 0.5)

    def f1(threshold):
        return 2 * truth[chances >= threshold].sum() / (truth.sum() + (chances >= threshold).sum())

    assert f1(expected_best(chances)) > max(map(f1, np.linspace(0.02, 0.98, 49))) - 0.01
    assert expected_best(np.full(100, 0.01)) > 0.01
