import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from polytag.data_processing.records.manifest import read_manifest
from polytag.data_processing.records.split import open_split
from polytag.support.errors import UserError
from tests.helpers import ROOT, as_flags, command, contents, wait_for


@pytest.fixture(scope="module")
def collection(tmp_path_factory):
    """600 rows sorted by class. Three rows share a product, and every tenth image has a copy."""
    folder, random = tmp_path_factory.mktemp("collection"), np.random.RandomState(0)
    rows = ["image,tags,product"]
    for n in range(600):
        if n % 10 == 9:
            shutil.copy(folder / f"{n - 9}.png", folder / f"{n}.png")
        else:
            Image.fromarray(random.randint(0, 256, (64, 64, 3), np.uint8)).save(folder / f"{n}.png")
        rows.append(f"{n}.png,c{n // 60}{' rare' * (n in (0, 300))},p{n // 3}")
    (folder / "labels.csv").write_text("\n".join(rows))
    return {"images": folder, "labels": folder / "labels.csv", "shard_size": 10}


def test_kill_and_rerun_and_three_tasks_give_the_same_files(collection, tmp_path):
    flags = collection | {"val_fraction": 0.2, "max_side": 32}

    def start(name, **more):
        arguments = as_flags(**flags, output=tmp_path / name / "train", **more)
        return subprocess.Popen([sys.executable, "-m", "tools.convert", *arguments], cwd=ROOT)

    assert start("whole").wait() == 0
    killed = start("killed")
    wait_for(lambda: len(list(tmp_path.glob("killed/train/.converting/*.json"))) > 3, killed)
    killed.kill()
    killed.wait()
    with pytest.raises(UserError, match="unfinished"):
        open_split(tmp_path / "killed/train")
    receipt = next(tmp_path.glob("killed/train/.converting/[0-9]*.json"))
    shard = next(tmp_path.glob(f"killed/train/part-{int(receipt.stem):05d}-*"))
    written = shard.stat().st_mtime_ns
    assert start("killed").wait() == 0 and shard.stat().st_mtime_ns == written
    tasks = [start("tasks", task_index=index, task_count=3) for index in range(3)]
    assert [task.wait() for task in tasks] == [0, 0, 0]
    assert (
        contents(tmp_path / "whole")
        == contents(tmp_path / "killed")
        == contents(tmp_path / "tasks")
    )


def test_the_split_keeps_copies_and_groups_together(collection, tmp_path, capsys):
    assert (
        command(
            "convert",
            **collection,
            output=tmp_path / "train",
            val_fraction=0.2,
            group_column="Product",
        )
        == 0
    )
    train, val = (list(open_split(tmp_path / name).read()) for name in ("train", "val"))
    assert len(train) + len(val) == 600 and abs(len(val) - 120) <= 6
    for key in (lambda record: record.image, lambda record: int(record.name[:-4]) // 3):
        assert not set(map(key, train)) & set(map(key, val))
    assert min(read_manifest(tmp_path / "train").positives) > 0
    assert min(read_manifest(tmp_path / "val").positives[:10]) > 0  # All but the rare one.
    assert len({min(record.labels) for record in train[:10]}) > 3  # Shuffled across shards.
    shutil.copytree(tmp_path / "val", tmp_path / "test")
    assert command("describe", tmp_path / "val", plot=tmp_path / "plot.png") == 0
    printed = capsys.readouterr().out
    assert "overlap with train: 0" in printed and f"overlap with test: {len(val)} " in printed
    assert f"duplicates (the same bytes): {len(val) - len({r.image for r in val})} " in printed
    assert Image.open(tmp_path / "plot.png").width > 500


def test_rejections_are_listed_and_bounded(photos, tmp_path, capsys):
    (tmp_path / "list.txt").write_text("a.jpg\t0\nd.jpg\t1\na.jpg\t1\n=gone.jpg\t0\n")
    flags = {"images": photos, "labels": tmp_path / "list.txt", "output": tmp_path / "train"}
    assert command("convert", **flags) == 1
    assert "1 of 3 images were rejected" in capsys.readouterr().err
    assert command("convert", **flags, max_rejected=0.5) == 0
    assert read_manifest(tmp_path / "train").counts == {
        "listed": 4,
        "kept": 2,
        "merged": 1,
        "rejected": 1,
    }
    assert (
        (tmp_path / "train/rejected.tsv")
        .read_text()
        .splitlines()[1]
        .startswith("'=gone.jpg\tmissing file")
    )


def test_existing_output_and_the_second_splits_classes(photos, tmp_path, capsys):
    def convert(rows, split, **flags):
        (tmp_path / "labels.csv").write_text("image,tags\n" + rows)
        return command(
            "convert",
            images=photos,
            labels=tmp_path / "labels.csv",
            output=tmp_path / "data" / split,
            **flags,
        )

    assert convert("a.jpg,cat dog", "train") == 0
    (tmp_path / "data/train/notes.txt").write_text("mine")
    before = contents(tmp_path / "data")
    assert (
        convert("a.jpg,cat dog", "train"),
        convert("d.jpg,cat", "train"),
        convert("d.jpg,eel", "val"),
    ) == (0, 1, 1)
    assert convert("gone.jpg,cat", "train", overwrite=True) == 1
    assert (
        "line 2: class 'eel' is not among" in capsys.readouterr().err
        and contents(tmp_path / "data") == before
    )
    assert convert("d.jpg,dog", "val") == 0 and read_manifest(tmp_path / "data/val").classes == [
        "cat",
        "dog",
    ]
    assert convert("d.jpg,cat", "train", overwrite=True, layout="mlimages") == 0
    assert [record.name for record in open_split(tmp_path / "data/train").read()] == ["d.jpg"]
    assert (tmp_path / "data/train/notes.txt").exists()
