import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from polytag.data_processing.images.preprocessing import Preprocessing
from polytag.data_processing.pipeline.input_fn import RecordInput
from polytag.data_processing.pipeline.order import BlockOrder, Order, Share, in_sequence
from polytag.data_processing.pipeline.parsing import dense_labels
from polytag.data_processing.pipeline.read_plans import OFFSET, RECORDS, SHARD, plan_reads
from polytag.data_processing.records.manifest import INDEX_TYPE
from polytag.data_processing.records.split import open_split

RECORD = 26  # Bytes, with the frame.


def shards(images, size):
    """An index, and the first position of each shard."""
    index = np.zeros(images, INDEX_TYPE)
    index["shard"], inside = np.divmod(np.arange(images), size)
    index["offset"], index["length"] = inside * RECORD, 10
    return index, np.arange(0, images, size)


def one_epoch(share):
    return list(itertools.takewhile(lambda w: w.epoch == share.epoch, share.windows()))


@given(
    st.integers(1, 900),
    st.integers(1, 5),
    st.sampled_from([1, 2, 3]),
    st.integers(1, 600),
    st.integers(0, 50),
    st.sampled_from([1, 3, 9]),
    st.sampled_from([0, 7, 70, 1000]),
)
def test_an_epoch_reads_each_image_once_for_any_workers_and_start(
    images, width, workers, buffer, skip, kept_one_in, shard
):
    index, stretches = shards(images, size := shard or 50)
    settings = images, width * workers, 5, buffer
    order = BlockOrder(*settings, stretches) if shard else Order(*settings)
    keep = np.arange(images) % kept_one_in == 0
    table, valid = order.table(2, keep)
    assert sorted(table[valid]) == np.flatnonzero(keep).tolist() and valid[:-1].all()
    skip %= len(table)
    shares = []
    for worker in range(workers):
        mine, held = [], []
        for plan in plan_reads(index, one_epoch(Share(order, 2, skip, worker, workers, keep))):
            firsts = plan.reads[:, SHARD] * size + plan.reads[:, OFFSET] // RECORD
            read = np.hstack([np.arange(n) for n in plan.reads[:, RECORDS]])
            read += np.repeat(firsts, plan.reads[:, RECORDS])
            mine += [read[place] if place >= 0 else held[-1 - place] for place in plan.places]
            held = read[plan.passed_on]
        shares.append(np.reshape(mine, (-1, width)))
    assert np.array_equal(np.hstack(shares), table[skip:])


def test_the_order_of_earlier_runs_is_unchanged():
    assert Order(1000, 4, 7, 64).table(3)[0][[0, 100]].tolist() == [
        [21, 905, 986, 262],
        [422, 639, 974, 679],
    ]


@pytest.mark.parametrize(
    ("batch", "buffer", "workers"), [(32, 1200, 1), (256, 2048, 2), (2048, 16384, 8), (96, 2048, 3)]
)
def test_reads_are_long_and_each_record_is_read_about_once(batch, buffer, workers):
    index, stretches = shards(200_000, 1019)
    order = BlockOrder(200_000, batch, 0, buffer, stretches)
    windows = [one_epoch(Share(order, 0, 0, worker, workers)) for worker in range(workers)]
    counts = np.hstack([p.reads[:, RECORDS] for own in windows for p in plan_reads(index, own)])
    assert counts.min() >= 32
    # Three workers cannot share 16 groups of lanes evenly, so two groups are read twice.
    assert counts.sum() < (1.15 if workers == 3 else 1.03) * len(index)


def test_evaluation_reads_32_records_at_a_time():
    plans = plan_reads(shards(4096, 1024)[0], in_sequence(np.arange(4096), 512))
    assert {count for plan in plans for count in plan.reads[:, RECORDS]} == {32}


def test_batches_of_records_sorted_by_class_are_mixed():
    """100 classes of 1,000 records. A perfect shuffle would put 27.5 of them in a batch of 32."""
    order = BlockOrder(100_000, 32, 0, 2048, shards(100_000, 1024)[1])
    assert np.mean([len(set(row)) for row in order.table(0)[0] // 1000]) > 22


def test_images_meet_other_images_in_the_next_epoch():
    order = BlockOrder(100_000, 32, 0, 2048, shards(100_000, 1024)[1])
    step_of = np.empty(100_000, int)
    step_of[order.table(0)[0]] = np.arange(3125)[:, None]
    assert np.mean([len(set(row)) for row in step_of[order.table(1)[0]]]) > 31.5


@pytest.mark.engines
@pytest.mark.parametrize("threads", [0, 20])
@pytest.mark.parametrize("in_blocks", [False, True])
def test_the_pipeline_delivers_the_order(data, threads, in_blocks):
    split = open_split(data / "train")
    order = BlockOrder(44, 8, 3, 40, split.stretches()) if in_blocks else Order(44, 8, 3, 24)
    truth = np.array([record.dense(5) for record in split.read()])
    source = RecordInput(split, Preprocessing(8), threads=threads)
    expected = np.vstack([order.table(0)[0], order.table(1)[0]])[1:, 4:]
    batches = source.training(Share(order, 0, 1, 1, 2), 4).take(11)
    for (features, labels), positions in zip(batches, expected, strict=True):
        assert np.array_equal(features["position"], positions)
        assert np.array_equal(dense_labels(labels, 5), truth[positions])
