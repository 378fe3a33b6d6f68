"""Intervals, cross-fitting, and the marks on figures that their own images have flattered."""

import numpy as np
import pytest

from polytag.evaluation.metrics import Evaluator
from polytag.evaluation.thresholds import cross_fitted, tune_thresholds
from tests.helpers import coloured_images, command, convert_arrays, read_json, train


def drawn(random, images, frequencies, separation):
    labels = np.float32(random.rand(images, len(frequencies)) < frequencies)
    logits = separation * labels + random.randn(*labels.shape)
    return np.float32(1 / (1 + np.exp(-logits))), labels


def evaluator_of(scores, labels):
    evaluator = Evaluator(scores.shape[1])
    evaluator.add(scores, labels)
    return evaluator


@pytest.mark.parametrize("frequencies", [np.full(3, 0.3), 0.3 / np.arange(1, 31)])
def test_the_interval_covers_the_mean_over_many_sets_and_is_not_much_wider(frequencies):
    random = np.random.RandomState(0)
    found = [evaluator_of(*drawn(random, 100, frequencies, 2)).result() for _ in range(150)]
    value, low, high = (np.array([m[f"mAP{end}"] for m in found]) for end in ("", "_low", "_high"))
    assert np.mean((low <= value.mean()) & (value.mean() <= high)) >= 0.9
    assert np.mean(high - low) < 1.4 * 2 * 1.96 * value.std()


def test_a_perfect_score_on_few_images_is_not_called_certain():
    labels = np.float32([[1], [1], [1], [0]])
    found = evaluator_of(labels, labels).result()
    assert (found["mAP"], found["mAP_high"]) == (1, 1) and found["mAP_low"] < 0.5


def test_cross_fitting_equals_tuning_on_the_other_folds():
    random = np.random.RandomState(0)
    scores, labels = drawn(random, 150, np.full(8, 0.2), 1)
    labels[random.rand(*labels.shape) < 0.1], folds = -1, random.randint(0, 5, 150)
    decided = np.zeros_like(scores)
    for inside in (folds == fold for fold in range(5)):
        thresholds = tune_thresholds(evaluator_of(scores[~inside], labels[~inside]).table)[0]
        decided[inside] = scores[inside] >= thresholds
    whole, expected = evaluator_of(scores, labels), evaluator_of(decided, labels).result()
    found = cross_fitted(whole.table, folds)
    assert found == pytest.approx({name: expected[name.partition("@")[0]] for name in found})
    assert found["CF1@crossfit"] < whole.result(tune_thresholds(whole.table)[0])["CF1@tuned"]


def test_figures_are_marked_by_their_images_whatever_the_splits_name(tiny, tmp_path, capsys):
    images, labels = coloured_images(70)
    parts = {
        "train": slice(24),
        "val": slice(24, 44),
        "grown": slice(24, 50),
        "test": slice(50, 70),
    }
    for name, rows in parts.items():
        convert_arrays(tmp_path / "data" / name, images[rows], labels[rows])
    places = {"data_dir": tmp_path / "data", "model_dir": (model := tmp_path / "model")}

    def shown(name, **flags):
        capsys.readouterr()
        assert command(name, **places, **flags) == 0
        return capsys.readouterr().out

    train(**places, max_iter=6, keep_best="mAP")
    assert "(in-sample: these images chose the best epoch)" in capsys.readouterr().err
    assert {"mAP", "CF1@tuned"} < set(read_json(model / "metrics.json")["in_sample"])
    first, second = shown("train", mode="eval", eval_split="grown").splitlines()
    assert "over 5 tags" in first and "chose the best epoch" in first
    assert "the thresholds" in second and "cross-fitted" in second
    assert "in-sample" not in shown("train", mode="eval", eval_split="test")
    assert read_json(model / "metrics.json")["in_sample"] == []

    printed = shown("calibrate", eval_split="test", tune_prior=True)
    assert printed.count("in-sample") == printed.count("cross-fitted") == 2
    shown("train", mode="eval", eval_split="test")
    marked = set(read_json(model / "metrics.json")["in_sample"])
    assert {"CF1@tuned", "CF1@5"} < marked and not {"mAP", "CF1@crossfit"} & marked
    shown("report", eval_split="test", output=tmp_path / "r.html", train_images=0)
    assert (tmp_path / "r.html").read_text().count(">in-sample<") == 3
