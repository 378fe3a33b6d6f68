"""Which weights a command uses, and which derived files go with them."""

import json
import shutil

import pytest
import scipy.special

from polytag.data_processing.records.split import open_split
from polytag.support.errors import UserError
from polytag.tagger.model.loading import load_model
from tests.helpers import coloured_images, command, convert_arrays, flip, read_json, train

pytestmark = pytest.mark.usefixtures("tiny")
WRONG_VALUES = [None, -1, "x", [], [[]], {}]


def predict(model, data, tmp_path, **flags):
    status = command(
        "predict", model_dir=model, images=data / "val", result=tmp_path / "p", **flags
    )
    return status or (tmp_path / "p").read_text()


def test_best_weights_do_not_hide_those_of_a_run_that_went_on_without_them(data, tmp_path, capsys):
    places = {"data_dir": data, "model_dir": (model := tmp_path / "model")}
    assert train(**places, lr=0, batch_norm_decay=1, early_stop_patience=1).step == 12
    train(**places, early_stop_patience=0, max_iter=12)
    assert load_model(model).step == 6  # Nothing newer was trained.
    train(**places, early_stop_patience=0, max_iter=20, lr=0.01)
    assert (load_model(model).step, read_json(model / "metrics.json")["step"]) == (20, 20)
    train(**places, early_stop_patience=1)
    capsys.readouterr()
    assert predict(model, data, tmp_path) == predict(model, data, tmp_path, weights="last")
    assert "the last weights, of step 20" in capsys.readouterr().err
    predict(model, data, tmp_path, weights="best")
    assert "the best weights, of step 6" in capsys.readouterr().err


@pytest.mark.parametrize("place", [0.5, b'"step":"72'])
def test_damaged_weights_are_refused_and_training_restores_them(
    trained, data, tmp_path, capsys, place
):
    before = predict(trained, data, tmp_path)
    flip(path := trained / "weights.safetensors", place)
    assert predict(trained, data, tmp_path) == 1 and f"{path} is damaged" in capsys.readouterr().err
    train(data_dir=data, model_dir=trained)
    assert predict(trained, data, tmp_path) == before


def test_damaged_exemplars_and_thresholds_are_refused(data, tmp_path, capsys):
    train(data_dir=data, model_dir=(model := tmp_path / "model"), max_iter=1, exemplars=True)
    places = {"exemplars.safetensors": 0.9, "thresholds.json": b'"thresholds": ['}
    for name, place in (places | {"model.json": b'"names'}).items():
        sound = (model / name).read_bytes()
        flip(model / name, place)
        assert predict(model, data, tmp_path) == 1
        assert f"{model / name} is damaged" in capsys.readouterr().err
        (model / name).write_bytes(sound)


def test_derived_files_of_other_weights_at_the_same_step_are_not_used(data, tmp_path, capsys):
    one, two = tmp_path / "one", tmp_path / "two"
    for seed, model in enumerate((one, two)):
        train(data_dir=data, model_dir=model, max_iter=1, exemplars=True, random_seed=seed)
    expected = read_json(two / "metrics.json")
    shutil.copy(two / "weights.safetensors", one)
    loaded = load_model(one)
    assert loaded.thresholds is None and not any("exemplars" in name for name in loaded.weights)
    assert capsys.readouterr().err.count("is for other weights") == 2
    train(data_dir=data, model_dir=one)
    assert read_json(one / "metrics.json") == expected


def test_thresholds_go_with_their_exemplars_and_their_kind_of_scores(data, tmp_path):
    train(data_dir=data, model_dir=(model := tmp_path / "model"), max_iter=1, exemplars=True)
    assert load_model(model).thresholds is not None
    lines = predict(model, data, tmp_path, scores="softmax").splitlines()
    assert {len(json.loads(line)["tags"]) for line in lines} == {5}
    (model / "exemplars.safetensors").unlink()
    assert load_model(model).thresholds is None


def test_a_rerun_keeps_calibrated_thresholds_and_renews_other_weights_metrics(trained, data):
    assert command("calibrate", model_dir=trained, data_dir=data, eval_split="train") == 0
    calibrated = (trained / "thresholds.json").read_bytes()
    (trained / "metrics.json").unlink()
    train(data_dir=data, model_dir=trained)
    assert (trained / "thresholds.json").read_bytes() == calibrated
    assert read_json(trained / "metrics.json")["chosen_here"] == []


def test_an_export_describes_the_rule_and_the_weights_that_predict_uses(trained, data, tmp_path):
    assert command("calibrate", model_dir=trained, data_dir=data, prior_adjust=2) == 0
    assert command("export", model_dir=trained, output=tmp_path / "serving") == 0
    exported = read_json(tmp_path / "serving/polytag.json")
    assert exported["weights"] == read_json(trained / "thresholds.json")["weights"]
    rule = zip(exported["thresholds"], exported["ranking_offsets"], strict=True)
    rule = dict(zip(exported["classes"], rule, strict=True))
    everything = predict(trained, data, tmp_path, threshold=0).splitlines()
    for full, line in zip(everything, predict(trained, data, tmp_path).splitlines(), strict=True):
        scores = {t: s for t, s in json.loads(full)["tags"].items() if s >= rule[t][0]}
        ranked = sorted(scores, key=lambda t: -scipy.special.logit(scores[t]) - rule[t][1])
        assert list(json.loads(line)["tags"]) == ranked


def test_a_single_label_export_has_no_thresholds_since_predict_uses_none(tmp_path):
    images, labels = coloured_images(24)
    convert_arrays(tmp_path / "data/train", images, labels.argmax(1), val_fraction=0.3)
    train(data_dir=tmp_path / "data", model_dir=tmp_path / "model", max_iter=1)
    assert command("export", model_dir=tmp_path / "model", output=tmp_path / "serving") == 0
    exported = read_json(tmp_path / "serving/polytag.json")
    assert (exported["thresholds"], exported.get("top_k")) == (None, 5)


def spoilt(content, depth=2):
    """The content with each key in turn removed, or set to a value of another kind."""
    for key, value in (
        content.items() if isinstance(content, dict) else list(enumerate(content))[:1]
    ):
        inner = spoilt(value, depth - 1) if depth and isinstance(value, dict | list) else ()
        for wrong in (*WRONG_VALUES, *inner):
            changed = content.copy()
            changed[key] = wrong
            yield changed
        changed = content.copy()
        del changed[key]
        yield changed


@pytest.mark.parametrize("name", ["model.json", "thresholds.json", "manifest.json"])
def test_a_spoilt_description_opens_or_is_named(trained, data, name):
    shutil.copytree(data / "val", trained / "val")
    path = next(trained.rglob(name))
    content = read_json(path)
    content.pop("checksum", None)
    for changed in spoilt(content):
        path.write_text(json.dumps(changed))
        try:
            if name == "manifest.json":
                split = open_split(path.parent)
                assert len(list(split.read())) == 21 and split.manifest.positives
            else:
                model = load_model(trained)
                assert len(model.classes.names) == 5 and model.model_fn and model.preprocessing
        except UserError as error:
            assert str(path.parent) in str(error)


def test_a_description_of_another_network_is_named(trained, data, tmp_path, capsys):
    described = read_json(trained / "model.json")
    described["network"]["depth"] = 34
    (trained / "model.json").write_text(json.dumps(described))
    for name, flags in (
        ("predict", {"images": data / "val", "result": "/dev/null"}),
        ("export", {"output": tmp_path / "x"}),
        ("export", {"output": tmp_path / "x", "format": "onnx"}),
    ):
        assert command(name, model_dir=trained, **flags) == 1
        assert f"{trained / 'model.json'} and its weights" in capsys.readouterr().err
