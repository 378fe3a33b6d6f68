import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics import average_precision_score

from polytag.models.heads import kernel, kernel_ridge
from polytag.models.heads.examples import Examples, Labels, NameVectors
from polytag.models.heads.kernel import calibration
from polytag.models.heads.kernel_ridge import Problem, regress
from polytag.support.vectors import rbf_kernel


def problem(features, labels, groups=None):
    groups = np.arange(len(labels)) if groups is None else groups
    listed = scipy.sparse.csr_matrix(np.float32(labels))
    return Problem(
        np.float32(features), Labels(listed, np.zeros(len(labels), "f"), np.uint64(groups))
    )


def tagged(count, classes=6, noise=0.1, seed=0):
    """Each tag adds its own direction to the feature."""
    random = np.random.RandomState(seed)
    labels = np.float32(random.rand(count, classes) < 0.05)
    return labels @ np.eye(classes, 32) + noise * random.randn(count, 32), labels


def everything(task):
    return np.arange(len(task.features))


@pytest.fixture(params=["exact", "landmarks"])
def method(request, monkeypatch):
    if request.param == "landmarks":
        monkeypatch.setattr(kernel_ridge, "MAX_EXACT_IMAGES", 100)
        monkeypatch.setattr(kernel_ridge, "LANDMARKS", 100)


@given(st.lists(st.integers(0, 9), min_size=4, max_size=20).filter(lambda u: len(set(u)) > 1))
def test_an_estimate_is_that_of_a_regression_without_the_group(groups):
    random, groups = np.random.RandomState(len(groups)), np.array(groups)
    task = problem(random.randn(len(groups), 5), random.rand(len(groups), 2) < 0.5, groups)
    solution = regress(task, rows := everything(task))
    points, targets = task.vectors(rows), task.targets(rows)
    for group in set(groups):
        # On unit vectors, exp(2 (cosine - 1)) is scikit-learn's kernel with gamma 1.
        others = KernelRidge(alpha=solution.ridge, kernel="rbf", gamma=1)
        others.fit(points[groups != group], targets[groups != group])
        found = solution.out_of_fold(rows[groups == group])
        np.testing.assert_allclose(found, others.predict(points[groups == group]), atol=2e-3)


def test_copies_do_not_tell_each_other_their_labels(method):
    random = np.random.RandomState(0)
    twice = [np.tile(part, (2, 1)) for part in (random.randn(150, 32), random.rand(150, 4) < 0.3)]
    precisions = []
    for groups in (np.arange(300) % 150, random.permutation(300)):
        scores = regress(task := problem(*twice, groups), everything(task)).out_of_fold(
            everything(task)
        )
        precisions.append(average_precision_score(twice[1], scores))
    assert precisions[0] < 0.42 < precisions[1]


def test_tags_are_learned_beside_unknown_labels(method):
    features, labels = tagged(600)
    hidden = np.where(np.random.RandomState(1).rand(*labels.shape) < 0.3, -1, labels)
    solution = regress(task := problem(features, hidden), everything(task))
    assert average_precision_score(labels, solution.out_of_fold(everything(task))) > 0.9
    assert len(solution.support_vectors) == kernel_ridge.support_vector_count(600, 6)


@pytest.mark.parametrize("groups", [3000, 3, 1])
@pytest.mark.parametrize("kind", ["duplicate", "constant", "low rank"])
def test_degenerate_features_are_solved_past_the_exact_limit(monkeypatch, kind, groups):
    monkeypatch.setattr(kernel_ridge, "MAX_EXACT_IMAGES", 100)
    monkeypatch.setattr(kernel_ridge, "LANDMARKS", 500)
    random = np.random.RandomState(0)
    labels = np.float32(random.rand(3000, 2) < 0.4)
    features = {
        "duplicate": labels @ random.randn(2, 16),
        "constant": np.ones((3000, 16)),
        "low rank": (labels + 0.1 * random.randn(3000, 2)) @ random.randn(2, 16),
    }[kind]
    task = problem(features, labels, np.arange(3000) % groups)
    estimates = regress(task, everything(task)).out_of_fold(everything(task))
    if kind == "constant" or groups == 1:
        assert abs(estimates).max() < 0.05
    else:
        assert abs(estimates + task.prior - labels).mean() < 0.05


def test_noisier_labels_get_a_higher_ridge():
    features, labels = tagged(400)
    flipped = np.abs(labels - (np.random.RandomState(1).rand(*labels.shape) < 0.2))
    clean, noisy = (regress(problem(features, y), np.arange(400)).ridge for y in (labels, flipped))
    assert clean < noisy


def test_past_the_limit_memory_does_not_grow_with_the_square():
    assert kernel_ridge.support_vector_count(16_000, 260) == 16_000
    assert (
        kernel_ridge.support_vector_count(10**6, 1000)
        == kernel_ridge.support_vector_count(16_001, 1000)
        == 4096
    )


def test_names_weigh_as_much_as_they_tell():
    features, labels = tagged(300, classes=24, noise=0.2)
    labels[:, 0] = 0  # A tag without photos.
    weights = []
    for vectors in (np.eye(32, 24), np.roll(np.eye(32, 24), 1, 1)):
        task, names = problem(features, labels), NameVectors(20 * np.float32(vectors), -5)
        fit = kernel.Kernel(24).fit(
            Examples(task.features, task.labels, np.arange(300), names=names)
        )
        weights.append(fit.weights[kernel.NAME_WEIGHT].mean())
        if len(weights) == 1:
            assert (
                average_precision_score(features[:, 0] > 0.7, fit.out_of_fold(np.arange(300))[:, 0])
                > 0.8
            )
    assert weights[0] > 0.2 and weights[1] < 0.03


@pytest.mark.parametrize("single", [False, True])
def test_calibration_finds_the_true_line(single):
    random = np.random.RandomState(0)
    odds = random.randn(5000, 4)
    if single:
        labels = np.eye(4)[(2 * odds + random.gumbel(size=odds.shape)).argmax(1)]
    else:
        labels = np.float32(2 * odds - 1 + random.logistic(size=odds.shape) > 0)
    labels[::3] = -1
    np.testing.assert_allclose(
        calibration(odds, labels, single), [2, 0 if single else -1], atol=0.12
    )


@given(st.integers(0, 10**6), st.booleans())
def test_sparse_sums_are_those_of_the_dense_labels(seed, has_closed):
    random = np.random.RandomState(seed)
    cells = random.choice(np.float32([0, 0, 1, 0.7, -1]), (40, 4))
    unlisted, groups = -np.float32(random.rand(40) < 0.3), random.randint(0, 25, 40, np.uint64)
    closed = np.array([True, False, False, True]) if has_closed else None
    labels = Labels(scipy.sparse.csr_matrix(cells - unlisted[:, None]), unlisted, groups, closed)
    task, dense = Problem(random.randn(40, 5).astype("f"), labels), labels.dense()
    assert np.array_equal(labels.totals(lambda each: each >= 0), (dense >= 0).sum(0))
    distinct = [len(set(groups[column >= 0.5])) for column in dense.T]
    assert labels.groups_with(lambda each: each >= 0.5).tolist() == distinct
    sums, own = task.sums(landmarks := task.vectors(slice(6))), labels.folds == 2
    similarities = rbf_kernel(task.vectors(own), landmarks)
    np.testing.assert_allclose(sums.moments[2], task.targets(own).T @ similarities, atol=1e-4)
