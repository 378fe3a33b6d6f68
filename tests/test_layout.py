"""Imports point one way, and the trainer knows nothing of the tagger."""

import ast
import re
import subprocess
import sys

import pytest

from polytag.flags import OPTIONS
from tests.helpers import ROOT

_BELOW_TRAINING = {"support", "flags", "settings", "data_processing", "evaluation"}
_BELOW_PRODUCT = _BELOW_TRAINING | {"training", "models", "losses"}
MAY_IMPORT = {
    "support": set(),
    "flags": {"support"},
    "models": {"support"},
    "losses": {"support", "models"},
    "data_processing": {"support"},
    "evaluation": {"support", "data_processing"},
    "settings": {"support", "flags", "evaluation", "data_processing"},
    "training": _BELOW_TRAINING - {"flags"},
    "tagger": _BELOW_PRODUCT,
    "api": _BELOW_PRODUCT | {"tagger"},
    "train": _BELOW_PRODUCT | {"tagger"},
    "tools": _BELOW_PRODUCT | {"tagger"},
}
# Each room of tagger/ may import those of an earlier line.
TAGGER_ROOMS = [
    ["datasets"],
    ["model"],
    ["inference"],
    ["evaluate"],
    ["train"],
    ["fit"],
    ["label"],
    ["export", "server", "doctor"],
]


def files(room):
    return sorted((ROOT / room).rglob("*.py")) or [ROOT / f"{room}.py"]


def imported(path):
    """Dotted names, wherever in the file they are imported."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            yield from (
                f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names
            )


def test_every_room_has_a_rule():
    assert {path.parent.name for path in ROOT.glob("*/__init__.py")} - {"benchmarks"} < set(
        MAY_IMPORT
    )


@pytest.mark.parametrize("room", MAY_IMPORT)
def test_imports_point_one_way(room):
    for path in files(room):
        used = {name.split(".")[1] for name in imported(path) if name.startswith("polytag.")}
        assert used <= MAY_IMPORT[room] | {room}, path


def test_every_part_of_the_tagger_is_in_a_room():
    found = {path.stem for path in (ROOT / "tagger").glob("[!_.]*")}
    assert found == {room for line in TAGGER_ROOMS for room in line}
    assert len(list((ROOT / "tagger").glob("*.py"))) <= 3


@pytest.mark.parametrize("place", range(len(TAGGER_ROOMS)), ids=lambda at: TAGGER_ROOMS[at][0])
def test_a_room_of_the_tagger_imports_only_earlier_ones(place):
    earlier = {room for line in TAGGER_ROOMS[:place] for room in line}
    for room in TAGGER_ROOMS[place]:
        for path in files(f"tagger/{room}"):
            names = (name for name in imported(path) if name.startswith("polytag.tagger."))
            assert {name.split(".")[2] for name in names} <= earlier | {room}, path


@pytest.mark.parametrize("room", ["api", "tagger", "data_processing", "evaluation", "settings"])
def test_only_commands_parse_a_command_line_and_print(room):
    for path in files(room):
        assert not [n for n in imported(path) if n.startswith(("absl", "polytag.support.cli"))], (
            path
        )
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "print":
                streams = [ast.unparse(each.value) for each in node.keywords if each.arg == "file"]
                assert streams and not streams[0].startswith("sys."), path


def test_no_code_asks_for_a_head_by_its_name():
    for path in (*files("tagger"), *files("tools"), *files("api"), *files("train")):
        assert not re.search(r'[=!]= "kernel"', path.read_text()), path


@pytest.mark.parametrize("room", ["models", "losses"])
def test_models_and_losses_know_no_files_or_flags(room):
    forbidden = ("absl", "pathlib", "os", "polytag.support.files", "polytag.support.cli")
    assert [
        name for path in files(room) for name in imported(path) if name.startswith(forbidden)
    ] == []


def test_training_names_neither_the_tagger_nor_its_options():
    options = "|".join(name for name, option in OPTIONS.items() if option.tagger_only)
    pattern = (
        rf"config\.({options})\b|\bConfig\b|(?i:resnet|\btagger|logits|exemplar|\bvpl|\bmining)"
    )
    for path in files("training"):
        assert not re.search(pattern, path.read_text()), path


def test_settings_evaluation_and_conversion_do_without_tensorflow():
    rooms = (
        "settings",
        "evaluation",
        "data_processing/conversion",
        "data_processing/images",
        "data_processing/readers",
        "data_processing/sources",
        "data_processing/records",
    )
    modules = [
        ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for room in rooms
        for path in files(room)
    ]
    script = "".join(f"import polytag.{module}\n" for module in modules)
    subprocess.run(
        [sys.executable, "-c", script + "import sys; assert 'tensorflow' not in sys.modules"],
        cwd=ROOT,
        check=True,
    )
