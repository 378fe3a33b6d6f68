import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from polytag.evaluation.metrics import Evaluator
from polytag.tagger.evaluate.measurement import Measurement
from polytag.tagger.train import shared_validation
from polytag.tagger.train.shared_validation import SharedValidation, shares
from polytag.training.cluster import Cluster


@given(st.integers(1, 200), st.integers(1, 40), st.integers(1, 9))
def test_shares_are_whole_batches_that_cover_the_set(images, batch_size, workers):
    found = shares(images, batch_size, workers)
    assert len(found) == workers and len(found[0])
    assert np.concatenate(found).tolist() == list(range(images))
    assert all(share[0] % batch_size == 0 for share in found if len(share))


@pytest.mark.parametrize("helpers", [(1, 2), (2,)])
def test_the_chief_gets_the_result_of_one(tmp_path, monkeypatch, helpers):
    monkeypatch.setattr(shared_validation, "_LEAST_PATIENCE_SECONDS", 0)
    random, scored = np.random.RandomState(0), []
    scores, labels = np.float32(random.rand(50, 7)), np.float32(random.rand(50, 7) < 0.3)

    def score(positions):
        scored.extend(positions)
        evaluator = Evaluator(7)
        evaluator.add(scores[positions], labels[positions])
        return Measurement(evaluator, float(scores[positions].mean()))

    workers = [SharedValidation(tmp_path, Cluster(("a", "b", "c"), n), 8) for n in range(3)]
    for number in helpers:
        workers[number].contribute("val", 50, score)
    joined = workers[0].join("val", 50, score)
    assert sorted(scored) == list(range(50))
    alone = score(np.arange(50))
    assert joined.loss == pytest.approx(alone.loss)
    assert joined.evaluator.result() == pytest.approx(alone.evaluator.result(), abs=1e-12)
