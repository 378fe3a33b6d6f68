"""Groups and hierarchies, in scores, in the tags that are given, and in figures."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

from polytag.data_processing.readers.class_lists import ancestors
from polytag.evaluation import table
from polytag.evaluation.groups import group_results
from polytag.evaluation.metrics import Evaluator
from polytag.evaluation.operating_point import Target
from polytag.evaluation.selection import Selection
from polytag.evaluation.structure import Structure
from polytag.evaluation.thresholds import cross_fitted, thresholds_for
from polytag.models.tag_structure import structured_logits
from polytag.tagger.model.description import Classes, Description

# animal > dog > poodle, beagle; animal > cat > siamese; and three seasons.
NAMES = ["poodle", "beagle", "siamese", "dog", "cat", "animal", "spring", "summer", "winter"]
PARENTS, SEASONS = [3, 3, 4, 5, 5, -1, -1, -1, -1], [6, 7, 8]
STRUCTURES = [
    Structure([SEASONS]),
    Structure([], PARENTS),
    Structure([SEASONS, [3, 4]], PARENTS),
    Structure([[0, 1, 2], [3, 4]], PARENTS),
]


def scores_for(structure, count=200, spread=3):
    logits = np.float32(spread * np.random.RandomState(0).randn(count, len(NAMES)))
    return special.expit(structured_logits(logits, structure.one_of, structure.parents))


@pytest.mark.parametrize("structure", STRUCTURES)
def test_numpy_makes_scores_agree_as_the_network_does(structure):
    scores = structure.agreeing(scores_for(Structure()))
    np.testing.assert_allclose(scores, scores_for(structure), atol=1e-5)


@given(st.integers(0, 10**6), st.integers(1, 40))
def test_a_parent_scores_as_the_best_of_its_subtree(seed, count):
    random = np.random.RandomState(seed)
    order, parents = random.permutation(count), [-1] * count
    for place, index in enumerate(order):
        parents[index] = int(order[at]) if (at := random.randint(-1, place)) >= 0 else -1
    logits = expected = np.float32(random.randn(3, count))
    for index in range(count):
        line, expected = ancestors(parents, index), expected.copy()
        expected[:, line] = np.maximum(expected[:, line], logits[:, [index]])
    assert np.array_equal(structured_logits(logits, [], parents), expected)


@pytest.mark.parametrize("spread", [1, 100])
def test_a_groups_scores_are_divided_by_their_sum(spread):
    logits = np.float32(spread * np.random.RandomState(0).randn(50, 9))
    found = structured_logits(logits, [SEASONS, [4, 0]], []).numpy()
    for group in (SEASONS, [0, 4]):
        expected = special.softmax(special.log_expit(logits[:, group]), 1)
        np.testing.assert_allclose(special.expit(found[:, group]), expected, atol=1e-5)
    assert np.array_equal(found[:, 1:4], logits[:, 1:4])


@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize(("must_choose", "most"), [(True, 0), (False, 0), (False, 2)])
def test_the_tags_that_are_given_never_break_it(structure, must_choose, most):
    scores, thresholds = scores_for(structure), np.linspace(0.2, 0.9, len(NAMES))
    rule = dataclasses.replace(structure, must_choose=must_choose)
    counts = set()
    for tags in Selection(NAMES, most, thresholds, 0.0, rule)(scores, special.logit(scores)):
        own = [NAMES.index(tag) for tag in tags]
        counts |= {len(set(own) & set(group)) for group in structure.one_of}
        assert len(own) <= (most or len(NAMES))
        for place, index in enumerate(own):
            assert set(ancestors(structure.parents, index)) <= set(own[:place])
    assert counts == (set() if not structure.one_of else {1} if must_choose else {0, 1})


@pytest.mark.parametrize("structure", STRUCTURES)
def test_figures_count_the_tags_that_are_given(structure, monkeypatch):
    monkeypatch.setattr(table, "_CHUNK_CELLS", 500)
    scores, random = scores_for(structure), np.random.RandomState(1)
    labels = np.float32(np.where(random.rand(200, 9) < 0.2, -1, random.rand(200, 9) < scores))
    evaluator, thresholds = Evaluator(9, structure=structure), np.float32(random.rand(9))
    for rows in np.array_split(np.arange(200), 7):
        evaluator.add(scores[rows], labels[rows])
    gets, labels = structure.given(scores, thresholds), structure.implied(labels)
    labels[:, ~(labels == 0).any(0)] = -1  # A tag without a negative is left out of all figures.
    found, hits = evaluator.result(thresholds), (gets & (labels > 0)).sum()
    assert found["OP@tuned"] == pytest.approx(hits / (gets & (labels >= 0)).sum())
    assert found["OR@tuned"] == pytest.approx(hits / (labels > 0).sum())


def test_a_groups_accuracy_and_a_precision_target_within_it():
    scores = scores_for(structure := Structure([SEASONS], must_choose=False), 3000, 2)
    truth = (scores[:, SEASONS].cumsum(1) < np.random.RandomState(1).rand(3000, 1)).sum(1)
    labels = np.zeros_like(scores)
    scores[:, :6], labels[np.arange(3000), 6 + truth.clip(max=2)] = 0, 1
    (evaluator := Evaluator(9, structure=structure)).add(scores, labels)
    (result,), best = group_results(evaluator.table, NAMES), scores[:, SEASONS].argmax(1)
    assert result.accuracy == pytest.approx(np.mean(best == truth), abs=1e-3)
    assert result.confusion[0, 1] == np.sum((truth == 0) & (best == 1))
    thresholds = thresholds_for(target := Target("precision", 0.9), evaluator.table)[0]
    assert result.accuracy < 0.8 < 0.9 <= evaluator.result(thresholds)["OP@tuned"] < 0.95
    crossed = cross_fitted(evaluator.table, np.arange(3000) % 5, target)
    assert crossed["OP@crossfit"] == pytest.approx(0.9, abs=0.04)


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ({}, ["b"]),
        ({"top_k": 2}, ["b", "c"]),
        ({"top_k": 3}, ["b", "a", "c"]),
        ({"threshold": 0.1}, ["b", "c"]),
        ({"threshold": 0.7}, []),
        ({"threshold": 0}, ["b", "a", "c"]),
    ],
)
def test_a_runner_up_is_listed_only_where_the_request_needs_it(rule, expected):
    classes, thresholds = Classes(list("abc"), one_of=[[0, 1]]), np.float32([0.9, 0.9, 0.5])
    about = Description(classes, None, None, False, thresholds, None, 0, None)
    assert list(about.tags(np.float32([[0.4, 0.6, 0.2]]), **rule)[0]) == expected
