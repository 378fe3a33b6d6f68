import numpy as np
import pytest
import tensorflow as tf

from polytag.data_processing.pipeline.user_data import DatasetInput


def numbered(count, changed, varying):
    labels = np.arange(count) == changed
    dataset = tf.data.Dataset.from_tensor_slices((np.arange(count), labels))
    if varying:
        dataset = dataset.map(lambda number, label: (tf.range(number), label))
    return DatasetInput(dataset, labelled=True)


@pytest.mark.parametrize(
    ("count", "varying"), [pytest.param(1_000_001, False, marks=pytest.mark.slow), (9, True)]
)
def test_one_moved_label_is_noticed_at_any_size_and_shape(count, varying):
    first, second = (numbered(count, changed, varying).content() for changed in (3, count - 1))
    assert first != second and len(first.split()) == 5
