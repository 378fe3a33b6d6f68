import itertools
import os
import shutil
import subprocess
import sys

import pytest

from polytag.support.errors import UserError
from polytag.support.ownership import Kind
from polytag.support.replacement import Staging, replacing
from tests.helpers import ROOT, contents

OLD = {"a/key": b"old", "a/gone": b"old", "a/mine": b"mine", "b/key": b"old", "b/sub/x": b"old"}
NEW = {"a/key": b"new", "a/mine": b"mine", "a/more": b"new", "b/key": b"new", "b/sub/x": b"new"}
SWAP = """
import itertools, os, sys, pathlib, polytag
from polytag.support.replacement import Staging, swap_in
root, calls = pathlib.Path(sys.argv[1]), itertools.count()
def fail(event, arguments):
    if event in ("os.rename", "os.remove") and next(calls) == int(sys.argv[2]):
        if sys.argv[3] == "kill":
            os._exit(9)
        raise OSError(28, "No space left on device")
with Staging(root / "a", "x").held() as a, Staging(root / "b", "x").held() as b:
    (b.new / "sub").mkdir()
    for path in (a.new / "key", a.new / "more", b.new / "key", b.new / "sub/x"):
        path.write_text("new")
    sys.addaudithook(fail)
    old = [root / "a/key", root / "a/gone"], [root / "b/key", root / "b/sub/x"]
    swap_in([(a, old[0]), (b, old[1])], last="key")
    os._exit(next(calls) > int(sys.argv[2]))  # 0 if the fault's moment never came.
"""


def visible(folder):
    return {name: data for name, data in contents(folder).items() if "/." not in name}


@pytest.mark.parametrize("fault", ["kill", "error"])
def test_a_swap_that_ends_at_any_point_leaves_all_old_files_or_all_new(tmp_path, fault):
    outcomes = []
    for moment in itertools.count():
        root = tmp_path / str(moment)
        for name, data in OLD.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(data)
        arguments = [sys.executable, "-c", SWAP, root, str(moment), fault]
        status = subprocess.run(arguments, cwd=ROOT, stderr=subprocess.DEVNULL).returncode
        if (root / "a/key").exists():  # To other programs, a folder with its key is whole.
            assert sorted(os.listdir(root / "a"))[-3:] in (
                ["gone", "key", "mine"],
                ["key", "mine", "more"],
            )
        if fault == "kill":
            for folder in ("a", "b") if moment % 2 else ("b", "a"):
                Staging(root / folder, "x").recover()
        outcomes.append([OLD, NEW].index(visible(root)))
        if not status:
            break
    assert outcomes.count(0) > 8 and outcomes[-1] == 1


def test_a_failure_leaves_no_folder_behind(tmp_path):
    with pytest.raises(KeyError), replacing({tmp_path / "a/b/c": Kind("any", bool)}) as (path,):
        path.write_text("half")
        raise KeyError
    assert os.listdir(tmp_path) == []


def test_a_file_that_appears_meanwhile_is_not_replaced(tmp_path):
    outputs = {tmp_path / "result": Kind("a result", lambda path: False)}
    with pytest.raises(UserError, match="is not a result"), replacing(outputs) as (path,):
        path.write_text("ours")
        (tmp_path / "result").write_text("theirs")
    assert contents(tmp_path) == {"result": b"theirs"}


def replace(path, text):
    with replacing({path: Kind("any", bool)}) as (aside,):
        aside.write_text(text)


def test_a_result_that_was_edited_in_its_form_is_left_alone(tmp_path):
    replace(path := tmp_path / "tags.csv", "cat")
    replace(path, "dog")
    path.write_text("fog")
    with pytest.raises(UserError, match="has been changed since"):
        replace(path, "cow")
    path.rename(tmp_path / "mine.csv")
    replace(path, "cow")
    assert {p.name: p.read_text() for p in tmp_path.glob("[!.]*")} == {
        "mine.csv": "fog",
        "tags.csv": "cow",
    }


def test_a_result_without_a_receipt_is_copied_once(tmp_path):
    (path := tmp_path / "tags.csv").write_text("cat")
    replace(path, "dog")
    replace(path, "cow")
    found = {p.name: p.read_text() for p in tmp_path.glob("[!.]*")}
    assert found == {"tags.old.csv": "cat", "tags.csv": "cow"}


def test_a_reader_goes_on_when_the_swap_that_it_waits_for_has_ended(tmp_path, monkeypatch):
    def writer_ends(*_):
        shutil.rmtree(staging.work)
        raise FileNotFoundError(staging.work / "lock")

    (staging := Staging(tmp_path, "result")).work.mkdir()
    staging.journal.write_text("[]")
    monkeypatch.setattr(Staging, "_lock", writer_ends)
    staging.recover()
    assert list(tmp_path.iterdir()) == []
