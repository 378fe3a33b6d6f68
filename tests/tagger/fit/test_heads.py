"""A fit's third step, on arrays."""

import builtins
import dataclasses

import numpy as np
import pytest
import scipy.sparse
import tensorflow as tf
from sklearn.metrics import average_precision_score

from polytag.evaluation.estimate import as_test_sets, estimate, too_few_labels
from polytag.models.heads.examples import Examples, Labels
from polytag.models.heads.kernel import Kernel
from polytag.tagger.fit.class_names import caption
from polytag.tagger.fit.heads import SolvedHead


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


def test_a_name_is_read_as_words():
    assert caption("sea_lion/pup") == "a photo of sea lion pup."


def test_the_estimate_is_the_mean_over_test_sets_of_one_size():
    random = np.random.RandomState(0)
    scores, labels = np.float32(random.rand(1500, 3)), np.float32(random.rand(1500, 3) < 0.2)
    sets = as_test_sets(random.permutation(1500))
    found = estimate((scores[rows], labels[rows]) for rows in sets)
    each = [average_precision_score(labels[rows], scores[rows]) for rows in sets]
    assert found == pytest.approx((np.mean(each), min(each), max(each), 3, 500))


@pytest.mark.parametrize(
    ("positives", "groups", "cause"),
    [([9, 9, 0], 40, ""), ([9, 2, 0], 40, "only 1 of 3 tags"), ([9, 9, 9], 5, "not 5")],
)
def test_too_few_labels_are_told(positives, groups, cause):
    found = too_few_labels(np.array(positives), np.arange(60) % groups)
    assert cause in found and bool(cause) == bool(found)
