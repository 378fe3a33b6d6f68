import numpy as np
import pytest
import tensorflow as tf

from polytag.models.heads.base import BIAS, KERNEL
from polytag.models.heads.cosine import MEMORY, WRITTEN
from polytag.training.variable_names import model_weights
from tests.helpers import feature_batches, small_batches, trial, untrained, without_backbone

pytestmark = pytest.mark.usefixtures("four_stages")


def test_channels_first_gives_the_same_losses():
    last, first = (
        trial("native", small_batches(), architecture="standard", data_format=f)
        for f in ("NHWC", "NCHW")
    )
    np.testing.assert_allclose(first.losses, last.losses, rtol=1e-3)


def test_frozen_stages_have_no_gradient_and_do_not_change():
    before = trial("native", small_batches(1), lr=0, batch_norm_decay=1).variables
    after = trial("native", small_batches(), freeze_stages=2).variables
    for name in model_weights(after, ("loss/",)):
        frozen = name.startswith(("init/", "stages_0", "stages_1"))
        assert np.array_equal(before[name], after[name]) == frozen, name
        assert not (frozen and f"optimizer/momentum/{name}" in after)


@pytest.mark.engines
@pytest.mark.parametrize("devices", [1, 2])
def test_vpl_memory_is_written_used_and_expires(engine, devices):
    batches = feature_batches(5)
    for _, labels in batches:
        labels[:] = 0
    batches[0][1][[0, 3], 0], batches[0][1][1, 1], batches[0][1][2, 2] = 1, 0.9, 0.5
    common = {"change": without_backbone, "head": "cosine", "lr": 0, "loss": "bce", "pos_weight": 1}
    done = trial(engine, batches, devices, vpl=True, vpl_start=2, vpl_max_age=3, **common)
    plain = trial(engine, batches, devices, **common)

    def unit(values, axis=-1):
        return values / np.linalg.norm(values, axis=axis, keepdims=True)

    memory = unit(batches[0][0][[3, 1], 0, 0])
    np.testing.assert_allclose(done.variables[MEMORY], [*memory, np.zeros(6)], atol=1e-6)
    assert done.variables[WRITTEN].tolist() == [0, 0, -1]
    assert np.isclose(done.losses, plain.losses).tolist() == [True, True, False, False, True]
    prototypes = unit(done.variables[KERNEL], 0)
    prototypes[:, :2] = unit(0.85 * prototypes[:, :2] + 0.15 * memory.T, 0)
    expected = np.logaddexp(0, 20 * unit(batches[2][0][:, 0, 0]) @ prototypes).sum() / 4
    assert done.outputs[2]["scalars"]["cross_entropy"] == pytest.approx(expected, rel=1e-4)
    assert set(model_weights(done.variables, ("vpl/",))) == {KERNEL, BIAS}


def test_a_class_without_a_known_negative_is_learned_against_the_unlabelled_images():
    model = untrained("standard", 18, 3)
    model.classes.positives, model.classes.known = [1, 1, 0], [1, 2, 0]
    labels = model.model_fn.prepare(-tf.ones([2, 3]), tf.constant([True, False]))[0]
    assert labels.numpy().tolist() == [[0, -1, -1], [-1, -1, -1]]
