"""A user's run goes on only with its own data, and its variables in their own layers."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import polytag

pytestmark = pytest.mark.slow

X = np.float32(np.random.RandomState(0).randn(200, 4))
Y = np.float32(X[:, :1] > 0)


def linear(features, labels, mode, params):
    return polytag.Spec(features @ params.variable("w", [4, 1]), "bce")


def fit(folder, data, epochs, model_fn=linear, **more):
    return polytag.train(model_fn, data, model_dir=folder, epochs=epochs, batch_size=100, **more)


def dataset(x=X, y=Y):
    return tf.data.Dataset.from_tensor_slices((x, y))


def test_a_change_in_any_row_of_the_arrays_is_refused(tmp_path):
    fit(tmp_path, (X, Y), 1)
    assert len(fit(tmp_path, (np.asfortranarray(X), Y), 2)) == 2
    changed = X.copy()
    changed[1, 0] += 1
    with pytest.raises(polytag.UserError, match="training data is not"):
        fit(tmp_path, (changed, Y), 3)


@pytest.mark.engines
@pytest.mark.parametrize("other", [(X + 1, Y), (X, 1 - Y), (X, Y[::-1])])
def test_another_dataset_of_the_same_length_is_refused(tmp_path, engine, other):
    fit(tmp_path, dataset().shuffle(50), 1, engine=engine)
    with pytest.raises(polytag.UserError, match="training data is not"):
        fit(tmp_path, dataset(*other).shuffle(50), 2)


def with_noise(seed):
    seeds = tf.data.Dataset.random(seed).take(len(X))  # The same in every pass.
    pairs = tf.data.Dataset.zip((dataset(), seeds))
    return pairs.map(lambda row, s: (row[0] + tf.random.stateless_normal([4], [s, 0]), row[1]))


@pytest.mark.engines
@pytest.mark.parametrize(
    "make",
    [
        lambda launch: dataset().shuffle(200, seed=launch),
        lambda launch: dataset(np.roll(X, launch, 0), np.roll(Y, launch, 0)).batch(7),
        lambda launch: dataset().map(lambda x, y: (x + tf.random.normal([4]), y)),
        with_noise,
    ],
)
def test_a_shuffled_or_randomly_augmented_dataset_resumes(tmp_path, engine, make):
    fit(tmp_path, make(1), 1, engine=engine)
    assert len(fit(tmp_path, make(2), 2)) == 2


def test_random_features_do_not_hide_other_labels(tmp_path):
    def noisy(labels):
        return dataset(X, labels).map(lambda x, y: (x + tf.random.normal([4]), y))

    fit(tmp_path, noisy(Y), 1)
    with pytest.raises(polytag.UserError, match="training data is not"):
        fit(tmp_path, noisy(np.zeros_like(Y)), 2)


def test_a_mistyped_keep_best_can_be_corrected(tmp_path):
    with pytest.raises(polytag.UserError, match="is none of"):
        fit(tmp_path, (X, Y), 1, validation=(X, Y), keep_best="los")
    assert len(fit(tmp_path, (X, Y), 1, validation=(X, Y), keep_best="loss")) == 1


def test_evaluate_says_when_its_data_chose_the_best_epoch(tmp_path, capsys):
    fit(tmp_path, (X, Y), 1, validation=(X[:50], Y[:50]), keep_best="loss")
    for rows, marked in ((slice(50), True), (slice(50, 100), False)):
        capsys.readouterr()
        polytag.evaluate(linear, (X[rows], Y[rows]), model_dir=tmp_path)
        assert ("in-sample" in capsys.readouterr().err) == marked


class TwoBranches(keras.Model):
    def __init__(self, order):
        super().__init__()
        for name in order:
            setattr(self, name, keras.layers.Dense(1))

    def call(self, x):
        return self.left(x) - 3 * self.right(x)


def named(order):
    inputs = keras.Input([4])
    ends = {name: keras.layers.Dense(1, name=name)(inputs) for name in order}
    return keras.Model(inputs, {name: ends[name] for name in order})


def part_of(build):
    def model_fn(features, labels, mode, params):
        found = params.part("body", build)(features)
        return polytag.Spec(
            found["left"] - 3 * found["right"] if isinstance(found, dict) else found, "bce"
        )

    return model_fn


@pytest.mark.engines
@pytest.mark.parametrize("build", [TwoBranches, named])
def test_variables_follow_their_layers_when_the_order_changes(tmp_path, engine, build):
    first, second = (part_of(lambda o=o: build(o)) for o in (["left", "right"], ["right", "left"]))
    for folder, later in (("same", first), ("swapped", second)):
        fit(tmp_path / folder, (X, Y), 1, first, engine=engine, optimizer="adam")
        fit(tmp_path / folder, (X, Y), 2, later)
    same, swapped = (polytag.predict(first, X, model_dir=tmp_path / f) for f in ("same", "swapped"))
    np.testing.assert_allclose(same, swapped, atol=1e-6)


@pytest.mark.engines
def test_a_renamed_layer_is_refused(tmp_path, engine):
    def model_fn(name):
        return part_of(lambda: keras.Sequential([keras.layers.Dense(1, name=name)]))

    fit(tmp_path, (X, Y), 1, model_fn("age"), engine=engine)
    with pytest.raises(polytag.UserError, match="parts/body/height"):
        polytag.predict(model_fn("height"), X, model_dir=tmp_path)


@pytest.mark.engines
def test_paths_are_the_same_under_any_numbering_and_either_keras(tmp_path, engine):
    def build():
        layers = keras.layers
        inner = keras.Sequential([layers.Dense(2), layers.ReLU(), layers.Dense(2)])
        x = layers.Reshape([2, 1])(inner(inputs := keras.Input([4])))
        x = layers.Conv1D(2, 1, use_bias=False)(
            layers.MultiHeadAttention(1, 2, use_bias=False)(x, x)
        )
        x = layers.Bidirectional(layers.SimpleRNN(1, use_bias=False, unroll=True), "sum")(x)
        return keras.Model(inputs, x)

    class Names(polytag.Hook):
        def end(self, run):
            self.found = run.weights()

    names = Names()

    def model_fn(features, labels, mode, params):
        return polytag.Spec(params.part("p", build)(features), "bce", train_hooks=[names])

    build()
    fit(tmp_path, (X, Y), 1, model_fn, engine=engine)
    expected = [
        f"sequential/{layer}/{w}" for layer in ("dense", "dense-1") for w in ("kernel", "bias")
    ]
    expected += [
        f"multiheadattention/{n}_dense/kernel" for n in ("query", "key", "value", "output")
    ]
    expected += [
        f"bidirectional/{n}ward_layer/cell/{w}kernel"
        for n in ("for", "back")
        for w in ("", "recurrent_")
    ]
    learned = {name for name in names.found if "seed" not in name}
    assert learned == {f"parts/p/{path}" for path in [*expected, "conv1d/kernel"]}
