import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from polytag.data_processing.pipeline.input_fn import RecordInput, plan_reads
from polytag.data_processing.pipeline.order import Order, Share
from polytag.data_processing.pipeline.parsing import dense_labels
from polytag.data_processing.pipeline.preprocessing import Preprocessing
from polytag.data_processing.records.manifest import INDEX_TYPE
from polytag.data_processing.records.split import open_split


@given(
    st.integers(1, 400),
    st.integers(1, 5),
    st.sampled_from([1, 2, 3]),
    st.integers(1, 90),
    st.integers(0, 50),
    st.booleans(),
)
def test_an_epoch_has_each_image_once_for_any_workers_and_start(
    images, width, workers, buffer, skip, mined
):
    order = Order(images, width * workers, 5, buffer)
    keep = np.arange(images) % 3 != 1 if mined else np.ones(images, bool)
    table, valid = order.table(2, keep)
    assert sorted(table[valid]) == np.flatnonzero(keep).tolist() and valid[:-1].all()
    skip %= len(table)
    shares = []
    for worker in range(workers):
        windows = iter(Share(order, 2, skip, worker, workers, keep).windows())
        mine = []
        while (window := next(windows)).epoch == 2:
            mine.append(window.positions.reshape(-1, width))
        shares.append(np.vstack(mine))
    assert np.array_equal(np.hstack(shares), table[skip:])


def test_epochs_differ_and_reads_are_sequential():
    order, index = Order(100_000, 32, 0, 2048), np.zeros(100_000, INDEX_TYPE)
    index["offset"], index["length"] = np.arange(100_000) * 26, 10
    assert not np.array_equal(order.table(0)[0], order.table(1)[0])
    runs, _ = plan_reads(index, next(Share(order, 0, 2560).windows()).positions)
    assert runs[:, 2].sum() == 2048 and runs[:, 2].mean() > 16


@pytest.mark.engines
def test_the_pipeline_delivers_the_order(data):
    split, order = open_split(data / "train"), Order(44, 8, 3, 24)
    truth = np.array([record.dense(5) for record in split.read()])
    batches = RecordInput(split, Preprocessing(8)).training(Share(order, 0, 1, 1, 2), 4).take(11)
    expected = np.vstack([order.table(0)[0], order.table(1)[0]])[1:, 4:]
    for (features, labels), positions in zip(batches, expected, strict=True):
        assert np.array_equal(features["position"], positions)
        assert np.array_equal(dense_labels(labels, 5), truth[positions])
