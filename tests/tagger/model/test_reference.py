"""The numbers of ML-Images itself, through each engine."""

import numpy as np
import pytest
import tensorflow as tf

from polytag.losses.adaptive import NEG_COUNT, POS_COUNT, Adaptive
from polytag.models.heads.base import BIAS, KERNEL
from polytag.tagger.model.loading import load_model
from polytag.tagger.model.model_fn import TaggerModelFn
from polytag.training.cluster import Cluster
from polytag.training.engines import make_engine
from polytag.training.engines.devices import Devices
from tests.helpers import (
    reference,
    ruled,
    ruled_weights,
    shapes_of,
    trial,
    untrained,
    without_backbone,
)
from tests.models.toys import Unchanged

pytestmark = [pytest.mark.engines, pytest.mark.slow, pytest.mark.usefixtures("optimised")]
IMAGES = ruled("images", (4, 96, 96, 3)).astype(np.float32)


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("case", reference("adaptive_loss"), ids=lambda case: case["name"])
def test_adaptive_loss(engine, case, devices):
    steps = case["steps"]

    class ScriptedDraws(Adaptive):
        def draw_negatives(self, class_num, context):
            return tf.gather([step["drawn"] for step in steps], context.step) > 0

    class WithGradient(TaggerModelFn):
        def build(self, features, labels, mode, params):
            with tf.GradientTape() as tape:
                tape.watch(features["image"])
                spec = super().build(features, labels, mode, params)
            spec.summaries["d_logits"] = tape.gradient(spec.loss, features["image"])[:, 0, 0]
            return spec

    def scripted(tagger):
        return WithGradient(
            Unchanged(), tagger.head, ScriptedDraws(**vars(tagger.loss)), tagger.config
        )

    batches = [(np.float32(s["logits"])[:, None, None], np.float32(s["labels"])) for s in steps]
    identity = {KERNEL: np.eye(10, dtype=np.float32)}
    done = trial(
        engine,
        batches,
        devices,
        identity,
        [POS_COUNT, NEG_COUNT],
        scripted,
        lr=0,
        mask_thres=case["mask_thres"],
    )
    close = {"rtol": 1e-5, "atol": 1e-6}
    for output, step in zip(done.outputs, steps, strict=True):
        assert output["watched"][POS_COUNT].tolist() == step["pos_count"]
        assert output["watched"][NEG_COUNT].tolist() == step["neg_count"]
        np.testing.assert_allclose(output["summaries"]["loss_coef"], step["loss_coef"], **close)
        np.testing.assert_allclose(
            output["scalars"]["cross_entropy"], step["cross_entropy"], **close
        )
        np.testing.assert_allclose(
            output["summaries"]["d_logits"], step["d_logits"][: 4 // devices], **close
        )


@pytest.mark.parametrize("step", [0, 4400, 35199, 110000, 440000])
def test_piecewise_rate_inside_the_engine(engine, step):
    case = reference("learning_rate")["piecewise"]
    batches = [(np.ones((2, 1, 1, 3), np.float32), np.ones((2, 3), np.float32))] * 2
    done = trial(
        engine,
        batches,
        1,
        {"global_step": np.array(step)},
        change=without_backbone,
        **case["flags"],
    )
    for at, output in enumerate(done.outputs, step):
        if expected := case["learning_rate_at_step"].get(str(at)):
            assert output["scalars"]["learning_rate"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("depth", [50, 101])
def test_resnet_outputs_from_a_tensorflow_1_checkpoint(engine, depth, tmp_path):
    case = reference("resnet")[f"resnet{depth}"]
    shapes = shapes_of(untrained("mlimages", depth, 7))
    assert {name: list(shape) for name, shape in shapes.items()} == case["variables"]
    state = {"global_step": 7, "Variable": np.zeros(7), "Variable_1": np.zeros(7)}
    tensors = ruled_weights(shapes) | state | {f"{BIAS}/Momentum": np.zeros(7)}
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        slices, prefix = [""] * len(tensors), str(tmp_path / "model.ckpt-7")
        feeds = {tf.compat.v1.placeholder(np.asarray(v).dtype): v for v in tensors.values()}
        save = tf.raw_ops.SaveV2(
            prefix=prefix, tensor_names=list(tensors), shape_and_slices=slices, tensors=list(feeds)
        )
        session.run(save, feeds)
    model = load_model(tmp_path)
    assert (model.backbone.resnet_size, model.config.class_num, model.skipped) == (depth, 7, 4)
    assert (model.config.resize, model.model_fn.softmax_scores) == ("center", False)
    outputs = make_engine(engine, Devices(), Cluster()).predict(
        model.model_fn, model.weights, lambda: tf.data.Dataset.from_tensors(({"image": IMAGES},))
    )
    (found,) = [batch["predictions"] for batch in outputs]
    np.testing.assert_allclose(
        found["logits"], case["logits"], atol=1e-3 * np.abs(case["logits"]).max()
    )
    np.testing.assert_allclose(found["features"][:, :8], case["first_8_features"], atol=1e-3)


def test_five_training_steps(engine):
    case = reference("resnet")["training"]
    start = ruled_weights(shapes_of(untrained("mlimages", 50, 7)))
    done = trial(engine, [(IMAGES, np.float32(case["labels"]))] * 5, values=start, **case["flags"])
    # Rounding differs between CPUs, and grows: changing each weight's last bit moves the first
    # loss by 0.001 %, the second by up to 0.2 % and the later ones by up to 4 %.
    tolerances = (1e-4, 0.005, 0.08, 0.08, 0.08)
    for output, step, tolerance in zip(done.outputs, case["steps"], tolerances, strict=True):
        for name in ("loss", "cross_entropy"):
            assert output["scalars"][name] == pytest.approx(step[name], rel=tolerance)
        assert output["scalars"]["learning_rate"] == pytest.approx(step["learning_rate"], rel=1e-5)
    for name, key in (
        (BIAS, "logits_bias_after"),
        ("global_pool/bn/batch_normalization/moving_mean", "global_pool_moving_mean_after_first_8"),
    ):
        expected, found = case[key] - start[name][:8], (done.variables[name] - start[name])[:8]
        assert np.linalg.norm(found - expected) < 0.1 * np.linalg.norm(expected)


def test_unknown_labels_are_masked_in_the_engines_graph(engine):
    labels = np.full((2, 3), -1, np.float32)
    done = trial(
        engine,
        [(np.ones((2, 1, 1, 3), np.float32), labels)],
        change=without_backbone,
        weight_decay=0,
    )
    assert done.losses == [0] and not done.variables[BIAS].any()
