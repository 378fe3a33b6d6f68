import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as oracle

from polytag.evaluation import table
from polytag.evaluation.metrics import Evaluator
from polytag.evaluation.ranking import Hierarchy, top_k
from polytag.evaluation.thresholds import tune_thresholds


def harmonic(a, b):
    return 2 * a * b / (a + b) if a + b else 0


def expected_metrics(scores, labels):
    known, truth = labels >= 0, labels >= 0.5
    counted = known.all(0) | (known & ~truth).any(0) | ~truth.any(0)
    scored = np.flatnonzero(truth.any(0) & counted)
    pairs = [(truth[known[:, c], c], scores[known[:, c], c]) for c in scored]
    found = {
        "mAP": np.mean([oracle.average_precision_score(*pair) for pair in pairs]),
        "mAP_classes": len(scored),
    }
    ranks = np.argsort(np.where(known, -scores, np.inf), axis=1, kind="stable").argsort(1)
    for suffix, predicted in (("", scores >= 0.5), ("@5", ranks < 5)):
        for letter, score in (("P", oracle.precision_score), ("R", oracle.recall_score)):
            each = [
                score(truth[known[:, c], c], predicted[known[:, c], c], zero_division=0)
                for c in scored
            ]
            found[f"C{letter}{suffix}"] = np.mean(each)
            found[f"O{letter}{suffix}"] = score(
                truth[known & counted], predicted[known & counted], zero_division=0
            )
        for scope in "CO":
            found[f"{scope}F1{suffix}"] = harmonic(
                found[f"{scope}P{suffix}"], found[f"{scope}R{suffix}"]
            )
    for k in (5, 10):
        values = oracle.precision_recall_fscore_support(
            truth, (ranks < k) & known, average="samples", zero_division=0
        )
        found |= dict(zip((f"IP@{k}", f"IR@{k}", f"IF1@{k}"), values[:3], strict=True))
    return found | {"top1": (truth & (ranks < 1)).any(1).mean()}


@given(
    st.integers(0, 10**6), st.integers(2, 40), st.integers(3, 14), st.integers(1, 16), st.booleans()
)
def test_metrics_equal_scikit_learn(seed, images, classes, batch, on_disk):
    random = np.random.RandomState(seed)
    scores = np.float32(random.randint(0, 9, (images, classes)) / 8)
    labels = np.float32(random.choice([0, 0, 0, 0.3, 0.5, 1, -1], (images, classes)))
    labels[:, 0], labels[:2, 1] = 0, (1, 0)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("_CHUNK_CELLS", "_SLAB_CELLS", "_IN_MEMORY_BYTES") if on_disk else ():
            patch.setattr(table, name, 70)
        evaluator = Evaluator(classes)
        for start in range(0, images, batch):
            evaluator.add(scores[start : start + batch], labels[start : start + batch])
        found = evaluator.result()
    for name, value in expected_metrics(scores, labels).items():
        assert found[name] == pytest.approx(value), name


@given(
    st.integers(0, 10**6), st.integers(1, 700), st.integers(1, 12), st.sampled_from([2, 50, 10**6])
)
def test_top_k_equals_a_stable_sort(seed, classes, k, levels):
    keys = np.float32(np.random.RandomState(seed).randint(0, levels, (5, classes)))
    keys[0, 1:] = -np.inf
    assert np.array_equal(top_k(keys, k), np.argsort(-keys, axis=1, kind="stable")[:, :k])


def test_rare_classes_stay_near_the_global_threshold():
    labels = np.zeros((2000, 6), np.float32)
    labels[:200, :5], labels[0, 5] = 1, 1
    low, high = np.array([[0.75] * 4 + [0.1] * 2, [0.85] * 4 + [0.2] * 2])
    evaluator = Evaluator(6)
    evaluator.add(np.where(labels > 0, high, low), labels)
    thresholds, shared = tune_thresholds(evaluator.table)
    assert 0.75 < shared < 0.85 and 0.1 < thresholds[4] < 0.2 and 0.7 < thresholds[5] < shared
    found = evaluator.result(thresholds)
    assert found["CF1@tuned"] > found["CF1"]


def test_a_class_without_a_known_negative_gets_no_precision_and_no_threshold_of_its_own():
    scores = np.float32([[0.9, 0.01], [0.8, 0.02], [0.3, 0.5], [0.1, 0.5]])
    (evaluator := Evaluator(2)).add(scores, np.float32([[1, 1], [0, 1], [1, -1], [0, -1]]))
    thresholds, shared = tune_thresholds(evaluator.table)
    found = evaluator.result(thresholds)
    assert (found["mAP"], found["mAP_classes"]) == (pytest.approx(5 / 6), 1)
    assert thresholds[1] == shared


def test_a_model_without_skill_does_not_give_every_tag_to_every_image():
    random = np.random.RandomState(0)
    scores, labels = np.float32(random.rand(500, 4)), np.float32(random.rand(500, 4) < 0.6)
    (evaluator := Evaluator(4)).add(scores, labels)
    assert (scores >= tune_thresholds(evaluator.table)[0]).mean() == pytest.approx(0.6, abs=0.05)


def test_the_frames_of_a_clip_do_not_narrow_the_interval():
    random = np.random.RandomState(0)
    scores, labels = np.float32(random.rand(60, 4)), np.float32(random.rand(60, 4) < 0.3)
    widths = []
    for frames in (1, 25):
        evaluator = Evaluator(4, np.arange(60).repeat(frames))
        evaluator.add(scores.repeat(frames, 0), labels.repeat(frames, 0))
        widths.append((found := evaluator.result())["mAP_high"] - found["mAP_low"])
    assert widths[1] > 0.7 * widths[0]


def test_a_parent_never_scores_below_its_child():
    lifted = Hierarchy([2, -1, 1, -1, 1]).lift(np.array([[0.9, 0.1, 0.2, 0.3, 0.5]]))
    assert lifted.tolist() == [[0.9, 0.9, 0.9, 0.3, 0.5]]
