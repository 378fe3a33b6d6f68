"""`--missing_tags` on arrays, where half of the true tags are listed."""

import dataclasses

import numpy as np
import pytest
import scipy.sparse
from scipy import special
from sklearn.metrics import average_precision_score

from polytag.evaluation.operating_point import Target
from polytag.evaluation.thresholds import thresholds_for
from polytag.models.heads import missing_tags
from polytag.models.heads.examples import Examples, Labels
from polytag.models.heads.kernel import Kernel
from polytag.tagger.fit.heads import SolvedHead

RANDOM = np.random.RandomState(0)
TRUTH = np.float32(RANDOM.rand(800, 20) < 0.25)
NOISE, KEPT = np.float32(RANDOM.randn(800, 24)), RANDOM.rand(800, 20) < 0.5
GROUPS, ROWS = RANDOM.randint(0, 2**62, 800, np.uint64), np.arange(800)


def solved(listed, allows, signal=3.0):
    labels = Labels(scipy.sparse.csr_matrix(listed), np.zeros(800, "f"), GROUPS)
    found = Examples(np.float32(signal * TRUTH @ np.eye(20, 24) + NOISE), labels, ROWS)
    found = dataclasses.replace(found, missing_tags=np.ones(20, bool) if allows else None)
    return SolvedHead(Kernel(20), found, softmax=False, prior=0.0)


def scores_of(head):
    return special.expit(head.fit.out_of_fold(ROWS))


@pytest.mark.parametrize("most_cells", [10**6, 0])
def test_scores_the_estimate_and_a_target_are_of_the_true_tags(most_cells, monkeypatch):
    monkeypatch.setattr(missing_tags, "MOST_CELLS", most_cells)
    scores = scores_of(head := solved(TRUTH * KEPT, allows=True))
    assert head.listed.value == pytest.approx(0.5, abs=0.05)
    assert scores.mean() == pytest.approx(TRUTH.mean(), abs=0.03)
    true = average_precision_score(TRUTH, scores)
    assert head.estimate.mAP == pytest.approx(true, abs=0.06)
    assert head.measurement.metrics()["mAP"] < true - 0.3
    given = scores >= thresholds_for(Target("precision", 0.8), head.measurement.evaluator.table)[0]
    assert TRUTH[given].mean() == pytest.approx(0.8, abs=0.07)


def test_a_score_owes_nothing_to_its_own_label_through_its_neighbours():
    head = solved(TRUTH * KEPT, allows=True, signal=0)
    assert average_precision_score(TRUTH * KEPT, scores_of(head)) < 0.16
    assert "cannot be told" in head.estimate


@pytest.mark.parametrize(
    ("listed", "signal", "suggests"),
    [(TRUTH * KEPT, 3, True), (TRUTH, 3, False), (TRUTH, 1.2, False), (TRUTH, 0, False)],
)
def test_the_flag_is_suggested_for_missing_tags_and_not_for_a_weak_model(listed, signal, suggests):
    assert bool(solved(listed, False, signal).seems_to_lack_tags()) == suggests


def test_a_stated_negative_is_not_filled_in():
    listed = scipy.sparse.csr_matrix(([1.0, 0.0, -1.0], [0, 1, 2], [0, 3]), (1, 4))
    labels = Labels(listed, np.zeros(1), GROUPS[:1])
    found = missing_tags.filled_in(labels, np.full((1, 4), 0.5), np.full(4, 0.5))
    assert found.dense()[0] == pytest.approx([1, 0, -1, 1 / 3])
