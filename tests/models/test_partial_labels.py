"""The classifier of one tag, and the kernel head on labels that a model has chosen."""

import dataclasses

import numpy as np
import pytest
import scipy.sparse
from scipy import special
from sklearn.metrics import roc_auc_score

from polytag.models.heads import partial_labels
from polytag.models.heads.examples import Examples, Labels
from polytag.models.heads.gaussian_process import Projection, TagClassifier, name_contrasts
from polytag.models.heads.kernel import CENTRE, COEFFICIENTS, PRIOR, SCALE, SUPPORT_VECTORS, Kernel
from polytag.models.heads.other_tags import Errors, OtherTags
from polytag.support.vectors import Scaling, rbf_kernel, unit_length


def task(count=600, tags=4, seed=0):
    random = np.random.RandomState(seed)
    features = random.randn(count, 24).astype(np.float32)
    evidence = features[:, :tags] + features[:, tags : 2 * tags] ** 2 / 4
    return features, evidence, np.float32(evidence + 0.3 * random.randn(count, tags) > 1.3), random


def classifier(vectors, rows, truth, **more):
    return TagClassifier(vectors, np.zeros(len(vectors), "f"), rows, truth[rows], **more)


def examples_of(features, cells, **more):
    groups = np.random.RandomState(0).randint(1 << 60, size=len(cells)).astype(np.uint64)
    labels = Labels(scipy.sparse.csr_matrix(cells + 1), np.full(len(cells), -1, "f"), groups)
    labels = dataclasses.replace(labels, sampled=np.ones(labels.class_num, bool))
    return Examples(features, labels, np.arange(len(cells)), **more)


def test_held_out_logits_are_near_those_of_a_fit_without_the_near_copies():
    features, _, truth, _ = task()
    features[:120], truth[:120] = (
        features[:40].repeat(3, 0) + 0.1 * features[200:320],
        truth[:40].repeat(3, 0),
    )
    vectors, rows, groups = unit_length(features), np.arange(120), np.arange(120) // 3
    whole = classifier(vectors, rows, truth[:, 0])
    refits = [
        classifier(vectors, rows[groups != g], truth[:, 0]).logits[rows[groups == g]]
        for g in range(40)
    ]
    exact = special.expit(np.concatenate(refits))
    assert abs(special.expit(whole.held_out_logits()[rows]) - exact).mean() < 0.02
    assert abs(special.expit(whole.logits[rows]) - exact).mean() > 0.06


def test_of_too_many_labels_it_keeps_the_rare_kind_and_their_share():
    features, _, truth, _ = task(3000)
    found = classifier(unit_length(features), np.arange(2000), truth[:, 0], most=500)
    assert len(found.support) <= 500 and truth[found.support, 0].mean() > 0.3
    assert (found.logits[2000:] > 0).mean() == pytest.approx(truth[2000:, 0].mean(), abs=0.06)


def test_a_name_ranks_photos_at_first_and_labels_overrule_it():
    features, evidence, truth, _ = task()
    vectors, misleading, rows = unit_length(features), -evidence[:, 0], np.arange(200)
    alone = TagClassifier(vectors, misleading, rows[:0], truth[:0, 0])
    assert np.array_equal(alone.logits.argsort(), misleading.argsort())
    taught = TagClassifier(vectors, misleading, rows, truth[rows, 0])
    assert roc_auc_score(truth[200:, 0], taught.logits[200:]) > 0.9


def test_a_photo_that_fits_every_name_does_not_come_first():
    summaries = unit_length(np.random.RandomState(0).randn(500, 20))
    summaries[0], summaries[1] = np.full(20, 20**-0.5), np.eye(20)[0]
    names = np.eye(20) + 0.3
    kernel, bias = name_contrasts(names, summaries)
    found = summaries @ kernel + bias
    assert (summaries @ names)[:, 0].argmax() == 0 and found[:, 0].argmax() == 1
    assert abs(found.mean(0)).max() < 1e-6 and found.std(0) == pytest.approx(1, abs=1e-3)


def test_a_surprising_tag_speaks_against_the_others_only_where_tags_compete():
    random, rows = np.random.RandomState(0), np.arange(900)
    one_each = np.eye(3)[random.randint(3, size=1000)]

    def effect(truth):
        logits, known = np.full(1000, np.log(1 / 2)), [np.arange(1000), rows, rows]
        errors = [Errors.of(logits, own, truth[own, at]) for at, own in enumerate(known)]
        found = OtherTags(errors, 1000).corrected(logits)[900:]
        return found[truth[900:, 0] == 1].mean() - found[truth[900:, 0] == 0].mean()

    assert effect(one_each) < -2 and abs(effect(np.float32(random.rand(1000, 3) < 1 / 3))) < 0.3


def test_wide_features_keep_their_cosines():
    random = np.random.RandomState(0)
    features = np.float32(random.randn(300, 40) @ random.randn(40, 900))
    whole = (scaling := Scaling.of(features)).unit_vectors(features)
    found = Projection.of(features[:200], scaling)(features)
    assert found.shape[1] < 900 and abs(found @ found.T - whole @ whole.T).max() < 1e-3


def test_labels_that_people_chose_to_verify_are_not_filled_in():
    features, _, truth, random = task(100)
    labels = examples_of(features, np.where(random.rand(100, 4) < 0.3, truth, -1)).labels
    assert partial_labels.partial_classes(labels.take(np.arange(90)), False).all()
    assert not partial_labels.partial_classes(
        dataclasses.replace(labels, sampled=None), False
    ).any()


def test_filling_in_beats_the_mean_of_labels_that_are_no_fair_sample(monkeypatch):
    features, evidence, truth, random = task(1000)
    is_known = random.rand(*truth.shape) < 0.03 + 0.25 * special.expit(3 * (evidence - 1))
    examples = examples_of(features[:600], np.where(is_known, truth, -1)[:600])

    def estimates():
        own = Kernel(4).fit(examples).weights
        vectors = Scaling(own[CENTRE], own[SCALE]).unit_vectors(features[600:])
        return rbf_kernel(vectors, own[SUPPORT_VECTORS]) @ own[COEFFICIENTS] + own[PRIOR]

    filled = estimates()
    monkeypatch.setattr(partial_labels, "_LEAST_UNKNOWN_SHARE", 1.1)
    errors = [np.square(each - truth[600:]).mean() for each in (filled, estimates())]
    assert errors[0] < 0.8 * errors[1]


@pytest.mark.parametrize("missing_tags", [None, np.ones(4, bool)])
def test_filled_in_labels_do_not_leak_into_the_out_of_fold_scores(missing_tags):
    features, _, truth, random = task(400)
    cells = np.where(random.rand(400, 4) < 0.5, np.float32(random.rand(400, 4) < 0.4), -1)
    cells[:, 0] = truth[:, 0]
    fit = Kernel(4).fit(examples_of(features, cells.astype("f"), missing_tags=missing_tags))
    logits, known = fit.out_of_fold(np.arange(400)), cells[:, 1:] >= 0
    assert fit.filled_in.tolist() == [False, True, True, True]
    assert roc_auc_score(cells[:, 1:][known], logits[:, 1:][known]) < 0.57
    assert roc_auc_score(truth[:, 0], logits[:, 0]) > 0.85
