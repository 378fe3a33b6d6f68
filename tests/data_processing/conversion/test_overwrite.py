import io
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from polytag.data_processing.records.split import open_split
from tests.helpers import ROOT, as_flags, command, contents, files_limited_to, flip

KILLED_AT = """
import itertools, os, sys, polytag
from polytag.tools.commands import dispatch
calls = itertools.count(1)
def kill(event, arguments):
    if event == "os.rename" and sys.argv[1] in str(arguments[1]) and next(calls) == 3:
        os._exit(9)
sys.addaudithook(kill)
dispatch(["convert", *sys.argv[2:]], "")
"""


@pytest.fixture
def flags(tmp_path):
    """Those of a finished conversion."""
    random = np.random.RandomState(0)
    for n in range(30):
        Image.fromarray(random.randint(0, 256, (32, 32, 3), np.uint8)).save(tmp_path / f"{n}.png")
    (tmp_path / "list.txt").write_text("".join(f"{n}.png\t{n % 3}\n" for n in range(30)))
    flags = {"images": tmp_path, "labels": tmp_path / "list.txt", "output": tmp_path / "data/train"}
    flags |= {"val_fraction": 0.3, "shard_size": 5}
    assert command("convert", **flags) == 0
    return flags


def records(data):
    return [list(open_split(data / name).read()) for name in ("val", "train")]


def test_images_that_do_not_decode_leave_the_old_records(flags, tmp_path, capsys):
    before = contents(tmp_path / "data")
    for n in range(10):
        (tmp_path / f"{n}.png").write_text("<html>")
    assert command("convert", **flags, overwrite=True) == 1
    assert contents(tmp_path / "data") == before
    listing = Path(capsys.readouterr().err.rpartition("See ")[2].partition(";")[0])
    assert "not an image" in listing.read_text()
    shutil.rmtree(listing.parent)


def test_a_full_disk_leaves_the_old_records(flags, tmp_path):
    before = contents(tmp_path / "data")
    with files_limited_to(10_000):
        status = command("convert", **flags, overwrite=True, seed=1)
    assert status == 1 and contents(tmp_path / "data") == before


@pytest.mark.parametrize("target", ["part-", "/old/", "data/train/part-", "data/val/"])
def test_a_kill_leaves_the_old_records_and_a_rerun_gives_the_new(flags, tmp_path, target):
    before, again = records(tmp_path / "data"), flags | {"overwrite": True, "seed": 1}
    arguments = [sys.executable, "-c", KILLED_AT, target, *as_flags(**again, workers=1)]
    assert subprocess.run(arguments, cwd=ROOT).returncode == 9
    assert records(tmp_path / "data") == before
    assert command("convert", **again) == 0
    shutil.move(tmp_path / "data", tmp_path / "replaced")
    assert command("convert", **again) == 0
    assert contents(tmp_path / "replaced") == contents(tmp_path / "data")


def test_other_peoples_records_are_never_replaced(flags, tmp_path, capsys):
    shutil.copy(next(tmp_path.glob("data/val/part-*")), tmp_path / "data/val/theirs.tfrecords")
    before = contents(tmp_path / "data")
    assert command("convert", **flags, overwrite=True) == 1
    assert "theirs.tfrecords" in capsys.readouterr().err and contents(tmp_path / "data") == before


@pytest.mark.parametrize("name", ["part-00001*", "index.npy", "manifest.json", "fingerprints.npy"])
def test_a_rerun_names_damage_and_overwrite_mends_it(flags, tmp_path, capsys, name):
    before, (path,) = contents(tmp_path / "data"), tmp_path.glob(f"data/train/{name}")
    flip(path, b'"most_tags": ' if name == "manifest.json" else 0.9)
    assert command("convert", **flags) == 1 and f"{path} is damaged" in capsys.readouterr().err
    assert command("convert", **flags, overwrite=True) == 0
    assert contents(tmp_path / "data") == before


def test_a_shard_damaged_between_two_tasks_is_written_again(flags, tmp_path):
    flags |= {"output": tmp_path / "tasks/train", "task_count": 2}
    assert command("convert", **flags, task_index=0) == 0
    flip(next(tmp_path.glob("tasks/train/part-00000*")))
    assert [command("convert", **flags, task_index=index) for index in (0, 1)] == [0, 0]
    assert contents(tmp_path / "tasks") == contents(tmp_path / "data")


def test_running_out_of_memory_is_not_blamed_on_the_picture(flags, monkeypatch, capsys):
    def exhausted(*_, **__):
        raise MemoryError

    monkeypatch.setattr(Image, "open", exhausted)
    assert command("convert", **flags | {"val_fraction": 0}, overwrite=True) == 1
    assert ".png: out of memory" in capsys.readouterr().err


@pytest.mark.parametrize("task_count", [1, 2], ids=["finished", "unfinished"])
def test_a_photo_that_is_edited_but_keeps_its_size_and_time_is_noticed(
    tmp_path, task_count, capsys
):
    def paint(red):
        for number in range(2):
            Image.new("RGB", (4, 4), (red, number, 0)).save(path := tmp_path / f"{number}.bmp")
            os.utime(path, (0, 0))

    paint(10)
    (tmp_path / "list.txt").write_text("0.bmp\t0\n1.bmp\t1\n")
    flags = {"images": tmp_path, "labels": tmp_path / "list.txt", "output": tmp_path / "out/train"}
    flags |= {"shard_size": 1}
    for _ in range(2):
        assert command("convert", **flags, task_count=task_count) == 0
    paint(200)
    if task_count == 1:
        assert command("convert", **flags) == 1
        assert "edited since; --overwrite" in capsys.readouterr().err
    assert command("convert", **flags, overwrite=task_count == 1) == 0
    images = [Image.open(io.BytesIO(r.image)) for r in open_split(flags["output"]).read()]
    assert [image.getpixel((0, 0))[0] for image in images] == [200, 200]
