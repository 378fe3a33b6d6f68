"""predict and extract_features, in several tasks and after a kill."""

import shutil

import pytest
from PIL import Image

from polytag.tagger.inference import batch_job
from tests.helpers import coloured_images, command, contents, flip


@pytest.fixture
def run(trained, tmp_path, monkeypatch):
    """Runs a command on 14 files in parts of 4, of which the whole second one is unreadable."""
    monkeypatch.setattr(batch_job, "default_shard_size", lambda _: 4)
    monkeypatch.setattr(batch_job, "_PART_MULTIPLE", 1)
    (photos := tmp_path / "photos").mkdir()
    for number, pixels in enumerate(coloured_images(14)[0]):
        Image.fromarray(pixels).save(photos / f"{number:02d}.png")
    for number in (4, 5, 6, 7, 9):
        (photos / f"{number:02d}.png").write_text("<html>")

    def start(result, name="predict", **flags):
        (tmp_path / result).parent.mkdir(exist_ok=True)
        places = {"model_dir": trained, "images": photos, "result": tmp_path / result}
        return command(name, **places, batch_size=3, **flags)

    return start


def kill_at_the_last_piece(run, monkeypatch, result):
    def write(pieces, path, *rest, original=batch_job.Pieces.write):
        if path.name.startswith("0000003"):
            raise SystemExit
        original(pieces, path, *rest)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(batch_job.Pieces, "write", write)
        run(result)


@pytest.mark.parametrize(("name", "file"), [("predict", "r.csv"), ("extract_features", "r.npy")])
def test_tasks_in_any_order_give_the_result_of_one(run, tmp_path, name, file):
    assert run(f"one/{file}", name) == 0
    for task in (2, 0, 1):
        assert not (tmp_path / "many" / file).exists()
        assert run(f"many/{file}", name, task_index=task, task_count=3) == 0
    assert contents(tmp_path / "many") == contents(tmp_path / "one")
    assert len((tmp_path / f"one/{file}.unreadable.tsv").read_text().splitlines()) == 6


def test_a_rerun_makes_only_missing_and_damaged_pieces(run, tmp_path, monkeypatch, capsys):
    kill_at_the_last_piece(run, monkeypatch, "parts/r.jsonl")
    flip(next(tmp_path.glob("parts/.r.jsonl.pieces/0000000-*")))
    assert run("parts/r.jsonl") == run("whole/r.jsonl") == 0
    assert "8 of the 14 images were done already" in capsys.readouterr().err
    assert contents(tmp_path / "parts") == contents(tmp_path / "whole")


def test_pieces_of_other_pictures_or_flags_are_not_reused(run, tmp_path, monkeypatch, capsys):
    kill_at_the_last_piece(run, monkeypatch, "a/r.jsonl")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert run("a/r.jsonl", threshold=0) == 0
    assert "done already" not in capsys.readouterr().err
    shutil.copy(tmp_path / "photos/01.png", tmp_path / "photos/00.png")
    assert run("b/r.jsonl") == 0
    assert "8 of the 14 images were done already" in capsys.readouterr().err


def test_a_task_must_be_one_of_the_count(run, capsys):
    assert run("out/r.csv", task_index=2, task_count=2) == 2
    assert "--task_index must be from 0 to 1" in capsys.readouterr().err
