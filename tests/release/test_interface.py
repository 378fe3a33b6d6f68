"""The commands, flags and Python names of commit 7cb4d8f keep their meaning. More may join."""

import inspect
import json

import pytest

import polytag
from polytag.api.training import _config
from polytag.settings.config import make_config
from polytag.settings.inheritance import inherit
from polytag.support import cli
from tests.helpers import ROOT, command, parse_flags

COMMAND_FLAGS, OPTIONS = (
    json.loads((ROOT / f"tests/release/version_1/{name}.json").read_text())
    for name in ("commands", "options")
)
SIGNATURES = {
    "train": "model_fn data * model_dir validation=None callbacks=() **settings",
    "evaluate": "model_fn data * model_dir **settings",
    "predict": "model_fn features * model_dir **settings",
    "convert_arrays": "images labels output * classes=None val_fraction=0.0 seed=1234 "
    "overwrite=False",
    "Spec": "predictions loss=None loss_weights=None metrics=None regularization=() "
    "trainable=None summaries=<factory> train_hooks=() validation_hooks=()",
    "Params.part": "self name build",
    "Params.variable": "self name shape initializer=0.0 * trainable=True decay=True "
    "dtype='float32'",
    "Hook.begin": "self run",
    "Hook.after_step": "self run result",
    "Hook.after_validation": "self run metrics",
    "Hook.after_epoch": "self run entry",
    "Hook.end": "self run",
    "main": "",
}


def plain(value):
    return json.loads(json.dumps(value))


def same(first, second):
    return repr(plain(first)) == repr(second)


@pytest.mark.parametrize("name", sorted({key.split()[0] for key in COMMAND_FLAGS}))
def test_a_command_keeps_its_flags(name, monkeypatch):
    def stop_with(values, *_, **__):
        raise SystemExit(values)

    monkeypatch.setattr(cli, "parse", stop_with)
    with pytest.raises(SystemExit) as stopped:
        command(name)
    values = stopped.value.code
    for key, released in COMMAND_FLAGS.items():
        if key.startswith(f"{name} "):
            flag = values[key.partition("--")[2]]
            assert (flag.default, flag.boolean) == (released["default"], released["switch"]), key
            for value in released["takes"]:
                assert flag.parser.parse(str(value)) == value, key


def test_options_keep_their_defaults():
    config = parse_flags([])
    for name, released in OPTIONS.items():
        assert same(getattr(config, name), released["default"]), name


@pytest.mark.parametrize("name", OPTIONS)
def test_an_option_keeps_its_spellings(name):
    """A released value of None means that the spelling leaves the option unset."""
    assert OPTIONS[name]["spellings"]
    for text, value in OPTIONS[name]["spellings"].items():
        config = parse_flags([f"--{name}={text}"])
        assert same(getattr(config, name) if name in config.given else None, value), text


def test_a_resumed_run_inherits_and_refuses_the_same_options():
    for name, released in OPTIONS.items():
        value = next(v for v in released["spellings"].values() if v)
        previous = {"flags": {name: value}, "given": {name: value}}
        resumed = inherit(make_config({}), previous)
        assert (name in resumed.given) != released["per_launch"], name
        try:
            other = {"flags": {name: "other"}, "given": {}}
            inherit(make_config({name: value}), other)
            refused = False
        except polytag.UserError:
            refused = True
        assert refused == released["fixed"], name


def test_the_python_api_keeps_its_settings():
    for name, released in OPTIONS.items():
        if released["for_model_fn"] and name != "model_dir":
            value = next(v for v in released["spellings"].values() if v)
            assert same(getattr(_config("model", {name: value}), name), value), name


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_public_callable_keeps_its_arguments(name):
    found = polytag
    for part in name.split("."):
        found = getattr(found, part)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(found).parameters.values()
    ]
    assert str(inspect.Signature(parameters))[1:-1].replace(", ", " ") == SIGNATURES[name]


def test_the_other_public_names():
    assert (polytag.TRAIN, polytag.EVAL, polytag.PREDICT) == ("train", "eval", "infer")
    assert issubclass(polytag.UserError, ValueError)
    assert {name.partition(".")[0] for name in SIGNATURES} < set(polytag.__all__)
    assert polytag.__version__


@pytest.mark.engines
@pytest.mark.slow
def test_what_hooks_and_model_functions_are_offered(tmp_path, engine):
    seen = []

    class Watch(polytag.Hook):
        def after_step(self, run, result):
            weights = list(run.weights())
            seen.append((run.step, run.epoch, run.is_chief, weights, result.step, result.images))
            assert result.scalars["loss"] > 0
            if run.step == 2:
                run.stop()

    def model_fn(features, labels, mode, params):
        assert params.step.dtype == "int64"
        return polytag.Spec(features * params.variable("w", [1]), "mse", train_hooks=[Watch()])

    data = ([[1.0]] * 3, [[2.0]] * 3)
    polytag.train(model_fn, data, model_dir=tmp_path, engine=engine, batch_size=2)
    assert seen == [(1, 0, True, ["w"], 1, 2), (2, 1, True, ["w"], 2, 1)]
