"""`fit`, `history` and `revert` over several versions of the shipped model."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import polytag
from polytag.support import replacement
from polytag.tagger.model.folder import TaggerFolder
from tests.helpers import command, own_tags, read_json

pytestmark = pytest.mark.usefixtures("known_machine")
PHOTOS = [f"photos/{number}.png" for number in range(50, 60)]


@pytest.fixture(autouse=True)
def _here(shipped, tmp_path, monkeypatch):
    only = shutil.ignore_patterns("savedmodel", "onnx", "litert", "weights")
    monkeypatch.chdir(shutil.copytree(shipped, tmp_path / "copy", ignore=only))
    Path("rename.csv").write_text("old,new\nblue,green\n")
    Path("c.csv").write_text("name,class,value\n" + "".join(f"{n}.png,red,1\n" for n in range(6)))


def run(name, *arguments, **flags):
    assert command(name, *arguments, model_dir="model", **flags) == 0


def state(place="model"):
    tagger = polytag.load(place)
    target = read_json(Path(place, "thresholds.json")).get("target")
    return tagger.scores(PHOTOS).tolist(), tagger.thresholds, target, own_tags(place)


def test_a_refit_keeps_its_edits_and_a_revert_and_its_undoing_are_exact(capsys):
    first = state()
    run("fit", rename="rename.csv", corrections="c.csv", precision_target=0.8)
    second = state()
    assert second[2] == {"measure": "precision", "value": 0.8, "per_tag": False}
    assert "blue" not in second[1]
    assert all("red" in second[3][f"{n}.png"] for n in range(6))
    run("fit")
    said = "--rename=rename.csv --corrections=c.csv --precision_target=0.8"
    assert said in capsys.readouterr().err
    assert list(TaggerFolder("model").versions()) == [1, 2]  # Nothing has changed.

    run("revert")
    run("fit")
    assert state() == first
    run("revert", to=2)
    run("fit", "--fresh", images="photos", labels="train.csv")
    assert state() == first
    run("revert")
    assert state() == state("model/previous-2") == second

    capsys.readouterr()
    run("history")
    lines = capsys.readouterr().out.splitlines()
    places = [line.split()[2].strip("(),") for line in lines if line.startswith("version")]
    assert places == [*(f"model/previous-{n}" for n in range(1, 5)), "model/previous", "current"]
    assert {"  - c.csv: 6 corrections", "  - reverted to version 2", "  - --fresh"} <= set(lines)
    assert f"mAP {polytag.load('model').estimate['mAP']:.3f}, target precision 0.8" in lines[-2]
    assert len({path.stat().st_ino for path in Path("model").rglob("backbone.*")}) == 1
    assert [command("revert", model_dir="model", to=n) for n in (6, 7)] == [1, 1]


def test_a_target_out_of_reach_is_not_claimed_and_is_tried_again(capsys):
    rows = Path("train.csv").read_text().splitlines()
    names, tags = zip(*(row.split(",", 1) for row in rows[1:]), strict=True)
    mixed = map(",".join, zip(names, np.random.RandomState(0).permutation(tags), strict=True))
    Path("mixed.csv").write_text("\n".join([rows[0], *mixed]))
    run("fit", labels="mixed.csv", precision_target=0.95)
    assert "this model is tuned for F1" in capsys.readouterr().err
    assert state()[2] is None
    run("fit", labels="train.csv")
    assert state()[2]["value"] == 0.95
    run("fit", precision_target="")
    assert state()[2] is None


def test_all_but_the_model_folder_may_be_gone(capsys):
    run("fit")  # Until then, this copy of the folder would fall back on the original's photos.
    shutil.rmtree("photos"), os.remove("train.csv")
    run("fit", corrections="c.csv")
    assert "photos, which was --images, is gone" in capsys.readouterr().err
    for place in ("model", "model/previous"):
        assert command("calibrate", model_dir=place, recall_target=0.8) == 0
    run("report", output="r.html")
    assert "On 50 photos" in Path("r.html").read_text("utf-8")


def test_a_deleted_version_keeps_its_number_and_frees_its_copies():
    shutil.copy("test.csv", "train.csv")
    for own in (owns := [Path("model/records"), Path("model/previous notes")]):
        own.mkdir()
    run("fit")
    assert all(map(Path.exists, owns))
    shutil.rmtree("model/previous")
    run("fit", min_count=1)
    assert list(TaggerFolder("model").versions()) == [2, 3]
    assert [path.name for path in Path("model/small_copies").iterdir()] == ["pack-000002.tfrecords"]
    assert command("fit", model_dir="model/previous") == 1


def test_a_revert_that_is_killed_at_any_move_leaves_all_versions_whole(monkeypatch):
    run("fit", corrections="c.csv")
    run("revert")
    move, killed = replacement._move, []

    def copying(source, target):
        """The copy is what a kill at this moment would leave."""
        killed.append(shutil.copytree("model", f"killed{len(killed)}"))
        move(source, target)

    def versions(place):
        found = TaggerFolder(place).versions().items()
        return {n: [path.read_bytes() for path in folder.files()] for n, folder in found}

    before = versions("model")
    monkeypatch.setattr(replacement, "_move", copying)
    run("revert")
    monkeypatch.setattr(replacement, "_move", move)
    assert len(killed) > 20
    assert all(versions(place) == before for place in killed)
    assert command("revert", model_dir=killed[-1]) == 0
    assert own_tags(killed[-1]) == own_tags("model")
