import keras
import numpy as np
import pytest
import tensorflow as tf

import polytag
from tests.helpers import checkpoint, history

pytestmark = pytest.mark.slow

RANDOM = np.random.RandomState(0)
X = RANDOM.randn(70, 6)
TAGS, KIND = np.float32(X[:, :3] > 0), X[:, 3:].argmax(1)
QUICK = {"epochs": 8, "batch_size": 16, "optimizer": "adam", "lr": 0.05}


def two_outputs(features, labels, mode, params, **changes):
    def body():
        dense = keras.layers.Dense(16, kernel_regularizer=keras.regularizers.L2(1e-3))
        return keras.Sequential([dense, keras.layers.BatchNormalization(momentum=0.5)])

    hidden = params.part("body", body)(features["x"], training=mode == polytag.TRAIN)
    outputs = {
        name: params.part(name, lambda: keras.layers.Dense(3))(hidden) for name in ("tags", "kind")
    }
    fields = {
        "loss": ["bce", "softmax"],
        "loss_weights": {"kind": 0.5},
        "metrics": {"tags": "mAP", "kind": ["accuracy"]},
    }
    return polytag.Spec(outputs, **fields | changes)


@pytest.mark.engines
@pytest.mark.parametrize("devices", [1, 2])
def test_two_outputs_train_resume_evaluate_and_predict(tmp_path, engine, devices):
    data, where = (
        ({"x": X}, {"tags": TAGS, "kind": KIND}),
        {"model_dir": tmp_path, "engine": engine},
    )
    polytag.train(
        two_outputs, data, **where | QUICK | {"epochs": 4}, weight_decay=0, cpu_devices=devices
    )
    last = polytag.train(
        two_outputs, data, validation=data, **where, epochs=8, cpu_devices=devices
    )[-1]
    assert last["data_loss"] == pytest.approx(last["tags/loss"] + 0.5 * last["kind/loss"], rel=1e-4)
    assert last["regularization_loss"] > 0 and last["epoch"] == 7
    assert (
        checkpoint(tmp_path).values["parts/body/batchnormalization/moving_mean"].any()
    )  # The moving mean has moved.
    metrics = polytag.evaluate(two_outputs, data, **where)
    assert metrics == pytest.approx(last["validation"]["val"], rel=1e-4)
    assert metrics["tags/mAP"] > 0.9 and metrics["kind/accuracy"] > 0.8
    found = polytag.predict(two_outputs, {"x": X}, **where)
    assert np.mean(found["kind"].argmax(1) == KIND) == metrics["kind/accuracy"]


@pytest.mark.engines
def test_datasets_lists_own_variables_and_hooks(tmp_path, engine):
    class Count(polytag.Hook):
        images = 0

        def after_step(self, run, result):
            self.images += result.images

    training, validating = Count(), Count()

    def model_fn(features, labels, mode, params):
        output = tf.concat(features, 1) @ params.variable("w", [6, 1])
        loss = None if labels is None else tf.square(output[:, 0] - labels)
        return polytag.Spec(
            output,
            loss,
            metrics=["mse", "mae"],
            train_hooks=[training],
            validation_hooks=[validating],
        )

    dataset = tf.data.Dataset.from_tensor_slices(((X[:, :2], X[:, 2:]), X[:, 0] - X[:, 5]))
    done = polytag.train(
        model_fn,
        dataset,
        validation=dataset.batch(9),
        model_dir=tmp_path,
        engine=engine,
        batch_size=16,
        epochs=10,
        lr=0.05,
    )
    assert (training.images, validating.images) == (700, 700)
    assert done[-1]["validation"]["val"]["mse"] < 0.05
    found = polytag.predict(model_fn, [X[:, :2], X[:, 2:]], model_dir=tmp_path)
    np.testing.assert_allclose(found[:, 0], X[:, 0] - X[:, 5], atol=0.6)


def test_records_feed_a_users_model(data, tmp_path, capsys):
    def model_fn(images, labels, mode, params):
        logits = params.part("dense", lambda: keras.layers.Dense(5))(tf.reduce_mean(images, [1, 2]))
        return polytag.Spec(
            logits, keras.losses.BinaryCrossentropy(from_logits=True), metrics="mAP"
        )

    polytag.train(
        model_fn,
        data / "train",
        model_dir=tmp_path,
        image_size=16,
        augment="none",
        **QUICK | {"lr": 0.3},
    )
    capsys.readouterr()
    assert polytag.evaluate(model_fn, data / "val", model_dir=tmp_path)["mAP"] > 0.7
    assert polytag.predict(model_fn, data / "val", model_dir=tmp_path).shape == (21, 5)
    assert "engine:" not in capsys.readouterr().err


def test_keras_callbacks(tmp_path):
    data = ({"x": X}, [TAGS, KIND])
    opposite = ({"x": X}, [1 - TAGS, KIND])
    stop = keras.callbacks.EarlyStopping(
        "val_tags_loss", patience=2, mode="min", restore_best_weights=True
    )
    halve = keras.callbacks.LearningRateScheduler(lambda epoch, rate: 0.05 / 2**epoch)
    done = polytag.train(
        two_outputs,
        data,
        validation=opposite,
        model_dir=tmp_path,
        callbacks=[stop, halve],
        warmup=0,
        **QUICK,
    )
    assert [line["learning_rate"] for line in done] == pytest.approx([0.05, 0.025, 0.0125])
    restored = polytag.evaluate(two_outputs, opposite, model_dir=tmp_path)
    assert restored == pytest.approx(done[0]["validation"]["val"], rel=1e-4)


@pytest.mark.parametrize("name", ["loss", "head_lr", "precision", "data_dir"])
def test_settings_of_the_tagger_are_refused(tmp_path, name):
    with pytest.raises(polytag.UserError, match=f"{name} has no meaning"):
        polytag.train(two_outputs, (X, TAGS), model_dir=tmp_path, **{name: "1"})


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"loss": ["bce"]}, "a list of 1 for the 2 outputs"),
        ({"loss_weights": {"tag": 1}}, "no output is named 'tag'"),
        ({"metrics": {"tags": "map"}}, "'map' is no function"),
        ({"loss": "hinge"}, "'hinge' is none of"),
        ({"loss": None}, "with a loss"),
        (None, "must return a polytag.Spec, not dict"),
    ],
)
def test_mistakes_are_named(tmp_path, changes, cause):
    def model_fn(*arguments):
        return {} if changes is None else two_outputs(*arguments, **changes)

    with pytest.raises(polytag.UserError, match=cause):
        polytag.train(model_fn, ({"x": X}, [TAGS, KIND]), model_dir=tmp_path)


@pytest.mark.parametrize("per_example", [True, False])
def test_a_short_last_batch_does_not_lower_the_logged_loss(tmp_path, per_example):
    def model_fn(features, labels, mode, params):
        losses = labels + 0 * params.variable("w", [], 1.0)
        return polytag.Spec(features, losses if per_example else tf.reduce_mean(losses))

    values = np.float32(np.arange(9) if per_example else [4] * 9)
    polytag.train(model_fn, (values, values), model_dir=tmp_path, epochs=1, batch_size=8)
    assert history(tmp_path)[0]["data_loss"] == pytest.approx(4)
