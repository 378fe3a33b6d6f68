"""A default export holds nothing per training photo."""

import shutil

import numpy as np
import onnx
import pytest
import safetensors.numpy
import tensorflow as tf
from scipy import special
from sklearn.metrics import average_precision_score

import polytag
from polytag.evaluation.thresholds import matched_thresholds
from polytag.models.backbones.base import Features
from polytag.models.context import Context
from polytag.models.heads import distilled, kernel, kernel_ridge
from polytag.models.heads.examples import Examples
from polytag.tagger.export import shipped_head
from tests.helpers import coloured_images, command, contents, own_split, read_json, train
from tests.models.test_kernel_ridge import problem


def closest(arrays, vectors):
    """The highest cosine of any row or column of these arrays with any of the vectors."""
    rows = [m for a in arrays if a.ndim == 2 for m in (a, a.T) if m.shape[1] == vectors.shape[1]]
    rows = np.concatenate(rows).astype(float)
    return abs(rows @ vectors.T / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-12)).max()


def arrays_of(path):
    return [onnx.numpy_helper.to_array(each) for each in onnx.load(path).graph.initializer]


@pytest.mark.parametrize(
    ("most_exact", "most_loss"), [(1000, 0.01), (100, 0.025)], ids=["exact", "landmarks"]
)
def test_a_distilled_head_is_as_good_and_has_no_photos_feature(monkeypatch, most_exact, most_loss):
    """It learns from the support vectors alone, and 200 show little of noise in 96 directions."""
    monkeypatch.setattr(kernel_ridge, "MAX_EXACT_IMAGES", most_exact)
    monkeypatch.setattr(kernel_ridge, "LANDMARKS", 200)
    random = np.random.RandomState(0)
    labels = np.float32(random.rand(1400, 6) < 0.2)
    features = np.float32(0.3 * labels @ random.randn(6, 96) + random.randn(1400, 96))
    task = problem(features[:400], labels[:400])
    exact = kernel.Kernel(6).fit(Examples(task.features, task.labels, np.arange(400))).weights
    shipped, photos = distilled.distil(exact, kernel.PREFIX), task.vectors(slice(None))
    assert closest(shipped.values(), photos) < 0.7 < 0.999 < closest(exact.values(), photos)

    def precision(weights):
        head = kernel.Kernel(6, **kernel.Kernel.sizes_in(weights))
        new = Features.of([tf.constant(features[400:, None, None])])
        logits = head(new, Context(lambda name, *_, **__: weights[name]))
        return average_precision_score(labels[400:], logits)

    assert 0.7 < precision(exact) < precision(shipped) + most_loss


def test_the_thresholds_follow_the_scores_that_ship():
    logits = np.random.RandomState(0).randn(2000, 4)
    thresholds = np.float32([0.5, 0.8, 0.9999, 1])
    moved = matched_thresholds(thresholds, special.expit(logits), special.expit(logits - 1))
    np.testing.assert_allclose(
        special.logit(moved[:3] * 1.0), special.logit(thresholds[:3]) - 1, atol=0.03
    )
    assert moved[3] == 1


def test_a_fit_ships_no_photo_no_list_and_no_path(shipped, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(shipped, tmp_path / "secret"))
    names = ("savedmodel", "onnx", "litert")
    # These few photos give each tag as often under both heads, which would move no threshold.
    monkeypatch.setattr(shipped_head, "matched_thresholds", lambda *a: matched_thresholds(*a) / 2)
    for kind in names:
        assert command("export", model_dir="model", output=f"new/{kind}", format=kind) == 0
    about = read_json(tmp_path / "secret/new/onnx/polytag.json")
    cost, said = about["distillation"], capsys.readouterr().out
    assert (about["training_descriptors"], cost["images"]) == (0, 50)
    assert f"{abs(cost['mAP']):.4f} mAP on 50 held-out photos" in said
    exact = read_json(shipped / "onnx/polytag.json")["thresholds"]
    np.testing.assert_allclose(about["thresholds"], np.divide(exact, 2), rtol=0.2)

    photos = safetensors.numpy.load_file("model/weights.safetensors")[kernel.SUPPORT_VECTORS]
    assert closest(arrays_of("new/onnx/model.onnx"), photos) < 0.9
    assert closest(arrays_of("onnx/model.onnx"), photos) > 0.999
    hashes = own_split("model").fingerprints()
    secrets = [photos[0].tobytes(), hashes.min().tobytes().hex().encode(), b"0.png", b"train.csv"]
    secrets += [str(path).encode() for path in (tmp_path, shipped, polytag.__path__[0])]
    everything = b"".join(contents(tmp_path / "secret/new").values())
    assert not [secret for secret in secrets if secret in everything]

    new = [f"photos/{number}.png" for number in range(50, 70)]
    first, *others = (polytag.load(f"new/{kind}").scores(new) for kind in names)
    np.testing.assert_allclose(others, [first] * 2, atol=1e-4)
    assert command("evaluate", model_dir="new/onnx", images="photos", labels="test.csv") == 0
    assert "test.csv cannot be checked for them" in capsys.readouterr().err


def test_without_its_photos_a_fit_is_still_distilled(shipped, tmp_path, capsys):
    model = shutil.copytree(
        shipped / "model", tmp_path / "model", ignore=lambda *_: ["small_copies"]
    )
    assert command("export", model_dir=model, output=tmp_path / "new", format="onnx") == 0
    assert "its cost is not known" in capsys.readouterr().out
    assert read_json(tmp_path / "new/polytag.json")["training_descriptors"] == 0


@pytest.mark.usefixtures("tiny")
def test_a_trained_models_exemplars_are_distilled_and_the_cost_is_its_users(data, tmp_path):
    import keras

    train(data_dir=data, model_dir=(model := tmp_path / "model"), max_iter=1, exemplars=True)
    assert command("export", model_dir=model, output=(export := tmp_path / "new")) == 0
    photos = safetensors.numpy.load_file(model / "exemplars.safetensors")["exemplars/points"]
    variables = tf.train.load_checkpoint(str(export / "variables/variables"))
    stored = map(np.asarray, map(variables.get_tensor, variables.get_variable_to_shape_map()))
    copy = keras.models.load_model(export / "model.keras")
    assert closest([*stored, *copy.get_weights()], photos) < 0.9
    assert not (export / "trained_on.json").exists()

    images, labels = coloured_images(21, seed=21)
    exact, shipped = (polytag.load(place).scores(images) for place in (model, export))
    lost = average_precision_score(labels, exact) - average_precision_score(labels, shipped)
    assert read_json(export / "polytag.json")["distillation"]["mAP"] == pytest.approx(
        lost, abs=1e-3
    )
