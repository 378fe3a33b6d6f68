import numpy as np
import pytest
from scipy import special

from polytag.evaluation.operating_point import Target, stored_target
from polytag.evaluation.table import ScoreTable
from polytag.evaluation.thresholds import cross_fitted, thresholds_for

# Two good tags, one that the model cannot tell, and four rare ones.
SHARES, STEPS = np.array([0.3, 0.1, 0.2, *[0.004] * 4]), np.array([3, 4, 0, *[5] * 4])


def drawn(count, seed):
    random = np.random.RandomState(seed)
    labels = random.rand(count, len(SHARES)) < SHARES
    scores = np.float32(special.expit(random.randn(*labels.shape) + STEPS * labels - 3))
    (table := ScoreTable(len(SHARES))).add(scores, np.float32(labels))
    return table, scores, labels


@pytest.mark.parametrize("measure", ["precision", "recall"])
def test_the_target_holds_on_new_images_and_the_other_tags_are_named(measure):
    thresholds, point = thresholds_for(Target(measure, 0.9, True), drawn(1000, 0)[0])
    _, scores, labels = drawn(20_000, 1)
    given = scores >= thresholds
    reached = (given & labels).sum(0)[:2] / (given if measure == "precision" else labels).sum(0)[:2]
    np.testing.assert_allclose(reached, 0.91, atol=0.05)
    assert np.flatnonzero(point.out_of_reach).tolist() == [2]
    assert np.flatnonzero(point.too_few).tolist() == [3, 4, 5, 6]
    assert len(set(thresholds[3:])) == 1


def test_a_tag_that_cannot_be_precise_is_not_given():
    table, scores, _ = drawn(1000, 0)
    assert not (scores[:, 2] >= thresholds_for(Target("precision", 0.9, True), table)[0][2]).any()


@pytest.mark.parametrize("measure", ["precision", "recall"])
def test_a_pooled_target_holds_on_new_images_and_switches_off_no_tag(measure):
    thresholds, point = thresholds_for(Target(measure, 0.9), drawn(1000, 0)[0])
    _, scores, labels = drawn(20_000, 1)
    given = scores >= thresholds
    reached = (given & labels).sum() / (given if measure == "precision" else labels).sum()
    assert reached == pytest.approx(0.9, abs=0.04)
    assert len(set(thresholds)) == 1 and not point.out_of_reach.any()


def test_a_target_that_was_saved_by_a_release_is_per_tag():
    stored = {"measure": "recall", "value": 0.9}
    assert stored_target({"target": stored}).per_tag
    assert not stored_target({"target": Target(**stored)._asdict()}).per_tag


def test_cross_fitting_follows_the_target():
    table, folds = drawn(2000, 0)[0], np.arange(2000) % 5
    low, high = (cross_fitted(table, folds, Target("precision", p)) for p in (0.6, 0.97))
    assert low["OP@crossfit"] == pytest.approx(0.6, abs=0.06)
    assert high["OP@crossfit"] == pytest.approx(0.97, abs=0.02)
