"""A fit's third step, on arrays."""

import builtins
import dataclasses

import numpy as np
import pytest
import scipy.sparse
import tensorflow as tf
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy import special
from sklearn.metrics import average_precision_score

from polytag.data_processing.images.links import connected
from polytag.data_processing.images.scenes import feature_links
from polytag.evaluation.estimate import as_test_sets, estimate, too_few_labels
from polytag.evaluation.metrics import Evaluator
from polytag.models.heads.examples import Examples, Labels
from polytag.models.heads.kernel import Kernel
from polytag.tagger.fit.class_names import caption
from polytag.tagger.fit.heads import SolvedHead
from polytag.tagger.fit.labels import against_unlabelled


def examples(count=200):
    random = np.random.RandomState(0)
    labels = np.float32(random.rand(count, 4) < 0.3)
    features = np.float32(labels @ np.eye(4, 16) + 0.4 * random.randn(count, 16))
    groups = random.randint(0, 2**62, count, np.uint64)
    listed = Labels(scipy.sparse.csr_matrix(labels), np.zeros(count, "f"), groups)
    return Examples(features, listed, np.arange(count))


def test_it_opens_no_file_and_makes_no_variable_or_graph(monkeypatch):
    first = SolvedHead(Kernel(4), found := examples(), softmax=False, prior=None)
    with monkeypatch.context() as patch:
        for owner, name in ((builtins, "open"), (tf, "Variable"), (tf, "function"), (tf, "Graph")):
            patch.setattr(owner, name, None)
        second = SolvedHead(Kernel(4), found, softmax=False, prior=None)
    assert np.array_equal(second.thresholds, first.thresholds)
    logits = second.fit.out_of_fold(found.validation_rows)
    expected = average_precision_score(found.labels.dense(), logits)
    assert second.estimate.mAP == pytest.approx(expected, abs=1e-6) and 0.7 < expected < 0.95


def test_only_the_validation_rows_are_measured():
    found = dataclasses.replace(examples(), validation_rows=np.arange(50))
    head = SolvedHead(Kernel(4), found, softmax=False, prior=0.5)
    assert (head.measurement.metrics()["images"], head.estimate.images) == (50, 50)
    assert (head.known, head.prior_adjust, head.chose_prior) == ([200] * 4, 0.5, False)


@given(
    st.integers(0, 10**6),
    st.sampled_from([0.05, 0.2, 0.5]),
    *[st.sampled_from([0, 0.01, 0.05, 0.5, 0.9, 1, 1])] * 2,
    st.sampled_from([1, 5, 25]),
)
def test_no_estimate_is_far_above_chance_where_features_tell_nothing(
    seed, share, known_positives, known_negatives, shots
):
    random = np.random.RandomState(seed)
    scenes, chance = np.arange(400) // shots, share * random.uniform(0.5, 1.5, 5)
    truth = (random.rand(400, 5) < chance)[scenes]
    known = random.rand(400, 5) < np.where(truth, known_positives, known_negatives)
    assume((truth & known).any())
    features = np.float32(random.randn(400, 32)[scenes] + 0.05 * random.randn(400, 32))
    family = connected(400, *feature_links(features.__getitem__, truth @ 2 ** np.arange(5)))
    groups = random.randint(0, 2**62, 400, np.uint64)[family]
    cells = scipy.sparse.csr_matrix(np.float32(np.where(known, truth, -1)))
    labels = against_unlabelled(Labels(cells, np.zeros(400, "f"), groups))
    found = Examples(features, labels, np.arange(400))
    head = SolvedHead(Kernel(5), found, softmax=False, prior=0.0)
    assert isinstance(head.estimate, str) or head.estimate.mAP < truth.mean() + 0.15
    assert (special.expit(head.fit.out_of_fold(np.arange(400))) < head.thresholds).any()


def test_a_name_is_read_as_words():
    assert caption("sea_lion/pup") == "a photo of sea lion pup."


def test_the_estimate_is_the_mean_over_test_sets_of_one_size():
    random = np.random.RandomState(0)
    scores, labels = np.float32(random.rand(1500, 3)), np.float32(random.rand(1500, 3) < 0.2)
    sets = as_test_sets(random.permutation(1500))
    found = estimate(((scores[rows], labels[rows]) for rows in sets), 0.02, 1500)
    each = [average_precision_score(labels[rows], scores[rows]) for rows in sets]
    assert found[:5] == pytest.approx((*(np.mean(each) + np.array([0, -0.04, 0.04])), 3, 500))


def test_the_estimates_range_covers_new_test_sets():
    random, covered = np.random.RandomState(0), []
    for _ in range(40):
        labels = np.float32(random.rand(1500, 4) < 0.2)
        scores = np.float32(labels + random.randn(1500, 4))
        (whole := Evaluator(4)).add(scores[:1000], labels[:1000])
        error = (whole.result()["mAP_high"] - whole.result()["mAP_low"]) / 2
        sets = as_test_sets(np.arange(1000))
        found = estimate(((scores[rows], labels[rows]) for rows in sets), error, 1000)
        new = average_precision_score(labels[1000:], scores[1000:])
        covered.append(found.lowest < new < found.highest)
    assert sum(covered) >= 36


@pytest.mark.parametrize(
    ("positives", "groups", "cause"),
    [
        ([9, 9, 0], 40, ""),
        ([9, 2, 0], 40, "only 1 of 3 tags"),
        ([9, 9, 9], 5, "not 5"),
        ([20, 3, 3], 40, "typical tag has only 4.2 scenes"),
    ],
)
def test_too_few_labels_are_told(positives, groups, cause):
    found = too_few_labels(np.array(positives), np.arange(60) % groups)
    assert cause in found and bool(cause) == bool(found)


def test_guessing_gets_what_random_scores_do():
    random = np.random.RandomState(0)
    labels = np.float32([np.arange(40) < 5, np.arange(40) < 20, np.where(np.arange(40) < 9, 1, -1)])
    sets = [(random.rand(40, 3).astype("f"), labels.T) for _ in range(1000)]
    found = estimate(sets, 0, 40)
    assert found.chance == pytest.approx(found.mAP, abs=0.005)
    assert found.chance > labels[:2].mean() + 0.04
