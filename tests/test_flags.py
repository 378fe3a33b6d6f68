import dataclasses
import subprocess
import sys
import typing

import pytest

from polytag import flags
from polytag.settings.config import Config
from polytag.support.errors import UserError
from polytag.tools.commands import COMMANDS
from tests.helpers import ROOT, command, parse_flags


def test_every_option_is_a_field_of_the_config_with_its_declared_type():
    fields = {item.name: item for item in dataclasses.fields(Config) if item.name != "given"}
    assert fields.keys() == flags.OPTIONS.keys()
    for name, item in fields.items():
        assert type(item.default) is (typing.get_origin(item.type) or item.type), name


def test_flags_arrive_typed():
    given = flags.parse(["--max_iter=1e5", "--lr=1", "--noxla", "--head=CSRA", "--visible_gpu=1,0"])
    expected = {"head": "csra", "max_iter": 100000, "lr": 1.0, "visiable_gpu": (1, 0), "xla": False}
    assert repr(given) == repr(expected)


def test_general_settings_hold_no_option_of_the_tagger():
    general = vars(parse_flags(["--lr=0.5", "--loss=bce"]).general())
    assert (general["lr"], general.pop("given")) == (0.5, {"lr"})
    assert not [name for name in general if flags.OPTIONS[name].tagger_only]


def test_every_mlimages_flag_is_accepted_with_its_default(capsys):
    lines = (ROOT / "tests/reference/mlimages_flags.txt").read_text().splitlines()
    rows = [line.split("\t") for line in lines if line and not line.startswith("#")]
    config = parse_flags([f"--{name}={default.strip(chr(39))}" for name, _, default in rows])
    assert (config.batch_size, config.visiable_gpu, config.max_iter) == (512, (0,), 1000000)
    assert not config.given & {"lr_decay_step", "snapshot", "log_interval", "test_interval"}
    assert capsys.readouterr().err.count("--drop_rate") == 1


def test_other_spellings():
    config = parse_flags(
        ["--visible_gpu=1,0", "--weight_decay_rate=0.5", "--batch_norm_elipson=0.1", "--FixBlock2"]
    )
    assert (config.visiable_gpu, config.weight_decay) == ((1, 0), 0.5)
    assert (config.batch_norm_epsilon, config.freeze_stages) == (0.1, 2)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--resnet_size=42", "must be one of 18"),
        ("--batch_size=0", "at least 1"),
        ("--batch_size=1.5", "whole number"),
        ("--lr=nan", "finite"),
        ("--epochs=1 --max_iter=2", "not both"),
        ("--visiable_gpu=0,1 --num_gpus=1", "lists 2"),
        ("--visiable_gpu=a", "whole numbers"),
        ("--engine=estimator --xla", "--xla needs --engine=native"),
        ("--ohem=batch --grad_accum_steps=2", "whole batch"),
        ("--keep_best=map", "choose from mAP"),
        ("--epoch=3", "did you mean --epochs"),
        ("--restore", "--pretrain_ckpt"),
    ],
)
def test_bad_flags_are_named(arguments, cause):
    with pytest.raises(UserError, match=cause):
        parse_flags(arguments.split())


def test_help_and_flag_errors_never_import_tensorflow():
    script = """
import sys
from polytag.tools.commands import COMMANDS, dispatch
for name in COMMANDS:
    assert dispatch([name, "--no_such_flag"], "") == 2
    try:
        dispatch([name, "--help"], "")
    except SystemExit as done:
        assert done.code == 0
assert "tensorflow" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "--visiable_gpu" in done.stdout
    assert done.stderr.count("unknown flag") == len(COMMANDS)


def test_unknown_command():
    assert command("fly") == 2
