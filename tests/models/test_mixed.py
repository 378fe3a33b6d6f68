"""The mixed head, on arrays."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from scipy import special
from sklearn.metrics import average_precision_score

from polytag.models.backbones.base import Features
from polytag.models.backbones.dinov2 import DINOv2
from polytag.models.context import Context
from polytag.models.heads import attention, distilled, kernel
from polytag.models.heads.examples import Examples, Votes
from polytag.models.heads.mixed import Mixed
from polytag.models.heads.mixing import Trial, mix_weights, mixed_in, mixing_folds
from tests.models.test_kernel_ridge import problem

MIX, KEPT = (attention.prefix_of("attention") + name for name in (attention.MIX, attention.KEPT))


def examples(count=400, tags=3, signal=0.5, seed=0):
    random = np.random.RandomState(seed)
    labels = np.float32(random.rand(count, tags) < 0.3)
    features = np.float32(signal * labels @ np.eye(tags, 8) + 0.5 * random.randn(count, 8))
    return Examples(features, problem(features, labels).labels, np.arange(count))


def with_votes(found, strengths, classes=None, seed=1):
    """A tag of strength 0 gets votes that are noise."""
    labels = found.labels.dense()[:, : len(strengths)]
    noise = np.random.RandomState(seed).randn(*labels.shape)
    logits = np.float32(np.array(strengths) * (2 * labels - 1) + 2 * noise - 1)
    classes = np.arange(len(strengths)) if classes is None else np.array(classes)
    return dataclasses.replace(found, votes=[Votes("attention", {}, classes, logits)])


def precision(found, fit):
    rows = np.arange(len(found.labels))
    return average_precision_score(found.labels.dense(), fit.out_of_fold(rows))


def test_each_tag_gets_the_weight_that_its_votes_earn_and_an_unknown_tag_none():
    plain = examples()
    fit = Mixed(3).fit(with_votes(plain, [5, 0]))
    good, useless, unknown = 1 - fit.weights[KEPT]
    assert good > 0.6 and useless < 0.3 and unknown == 0
    assert precision(plain, fit) > precision(plain, Mixed(3).fit(plain)) + 0.05


def test_a_head_that_adds_nothing_is_left_out():
    found = with_votes(examples(signal=2), [0, 0, 0])
    assert not [name for name in Mixed(3).fit(found).weights if "attention" in name]


def test_votes_follow_their_tags_to_other_places():
    found = with_votes(examples(), [5, 5, 5], classes=[0, -1, 2])
    mix = Mixed(3).fit(found).weights[MIX]
    assert (mix > 0).tolist() == [[True, False, False], [False] * 3, [False, False, True]]


def test_an_images_own_label_does_not_choose_its_mix():
    """The regression is left out, since its ridge and its view are chosen on all images."""
    found = with_votes(examples(100), [2, 2, 2])
    before = kernel.Regressed({}, lambda rows: np.full((len(rows), 3), 0.3), {}, None, np.ones(3))
    cells, rows = found.labels.dense(), np.arange(100)
    own = mixing_folds(found.labels) == 0
    flipped = problem(found.features, np.where(own[:, None], 1 - cells, cells)).labels
    first, second = (
        mixed_in(before, found.votes[0], each, rows).estimate(rows)
        for each in (found.labels, flipped)
    )
    assert np.array_equal(first[own], second[own]) and not np.allclose(first[~own], second[~own])


@given(st.integers(0, 10**6), st.sampled_from([0, 0.5, 0.95]))
def test_unknown_labels_have_no_say_in_the_weights(seed, unknown):
    random = np.random.RandomState(seed)
    labels = np.float32(random.rand(80, 3) < 0.4)
    estimates, chances = (special.expit(k * labels + random.randn(80, 3) - 1) for k in (1, 3))
    labels[hidden := random.rand(80, 3) < unknown] = -1
    weights, gain = mix_weights(Trial(estimates, chances, labels))
    other = mix_weights(Trial(estimates, np.where(hidden, 1 - chances, chances), labels))[0]
    assert np.array_equal(weights, other) and ((weights >= 0) & (weights <= 1)).all() and gain < 1


def test_a_rare_tag_stays_near_the_common_weight():
    random = np.random.RandomState(0)
    labels = np.float32(random.rand(2000, 6) < [0.3, 0.3, 0.3, 0.3, 0.3, 0.002])
    estimates = np.tile(labels.mean(0), (2000, 1))
    chances = np.c_[labels[:, :4], np.roll(labels[:, 4:], 1, 0)]  # The last two are noise.
    good, *_, common, rare = mix_weights(Trial(estimates, chances, labels))[0]
    assert good > 0.95 and common < 0.1 and rare > 0.5


def test_only_images_with_votes_judge_the_model_if_the_votes_matter():
    found = with_votes(examples(1500), [5, 5, 5])
    found.votes[0].logits[1200:] = np.nan
    assert Mixed(3).fit(found).validation_rows.tolist() == list(range(1200))
    found = with_votes(examples(1500), [0.6, 0.6, 0.6])
    found.votes[0].logits[1200:] = np.nan
    fit = Mixed(3).fit(found)
    assert 0.01 < fit.facts["attention_gain"] < 0.08
    assert len(fit.validation_rows) == 1500 and np.isfinite(fit.out_of_fold(np.arange(1500))).all()


@pytest.mark.parametrize("place", ["deviations", "pooled"])
def test_the_photos_choose_which_blocks_count(place):
    found = examples(300, signal=0)
    described = np.c_[np.random.RandomState(2).randn(300, 28) / 2, found.features].astype("f")
    described[:, slice(0, 3) if place == "deviations" else slice(-3, None)] += found.labels.dense()
    found = dataclasses.replace(found, features=described[:, -8:], described=described)
    fit = Mixed(3, backbone=DINOv2()).fit(found)
    has = place == "deviations"
    assert fit.facts["deviations"] if has else fit.facts["pooled_weight"] > 1
    assert len(fit.weights[kernel.CENTRE]) == (36 if fit.facts["deviations"] else 20)


def test_the_saved_head_mixes_as_the_fit_did():
    found = with_votes(examples(), [5, 5])
    weights, votes = Mixed(3).fit(found).weights, found.votes[0].logits
    sizes = Mixed.sizes_in(weights)
    features = Features.of([tf.constant(found.features[:, None, None])])
    context = Context(lambda name, *_, **__: weights[name])
    plain = Mixed(3, **sizes)._estimate(features, context).numpy()
    head = Mixed(3, **sizes | {"trained": (("attention", (2, 4, 5, 4)),)})
    mixed = head._estimate(features._replace(votes={"attention": votes}), context).numpy()
    weight = 1 - weights[KEPT][:2]
    expected = (1 - weight) * plain[:, :2] + weight * special.expit(votes)
    np.testing.assert_allclose(mixed, np.c_[expected, plain[:, 2]], atol=1e-5)


def test_a_wide_regression_is_distilled_along_its_principal_axes(monkeypatch):
    monkeypatch.setattr(distilled, "_WIDEST", 50)
    monkeypatch.setattr(distilled, "_AXES", 32)
    random = np.random.RandomState(0)
    labels = np.float32(random.rand(900, 4) < 0.3)
    latent = np.c_[labels, np.zeros((900, 16))] + 0.5 * random.randn(900, 20)
    features = np.float32(latent @ random.randn(20, 200) + random.randn(900, 200))
    task = problem(features[:300], labels[:300])
    exact = kernel.Kernel(4).fit(Examples(task.features, task.labels, np.arange(300))).weights

    def scores(weights):
        head = kernel.Kernel(4, **kernel.Kernel.sizes_in(weights))
        new = Features.of([tf.constant(features[300:, None, None])])
        return special.expit(head(new, Context(lambda name, *_, **__: weights[name])).numpy())

    assert abs(scores(distilled.distil(exact, kernel.PREFIX)) - scores(exact)).mean() < 0.05
