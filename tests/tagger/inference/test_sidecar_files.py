"""A library goes through `fit` and `predict --xmp`, and again."""

import json
import shutil
from pathlib import Path

import pytest

from polytag.data_processing.keywords.sidecar import Sidecar
from polytag.tagger.model.folder import TaggerFolder
from tests.helpers import CLASSES, coloured_images, command, contents, own_split, own_tags, xmp_of


@pytest.mark.usefixtures("known_machine")
def test_a_library_is_learned_and_tagged_and_a_deleted_guess_is_a_negative(
    shipped, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    folder = Path(shutil.copytree(shipped / "photos", "library/2019/Holiday"))
    (folder / "clip.mov").write_bytes(b"a video")
    for number, labels in enumerate(coloured_images(70)[1][:40]):
        paths = [f"Colours|{name}" for name, on in zip(CLASSES, labels, strict=True) if on]
        (folder / f"{number}.xmp").write_bytes(xmp_of(hierarchicalSubject=paths))
    before = contents(folder)
    assert command("fit", images="library", model_dir="m", pretrain_ckpt=shipped / "weights") == 0
    assert "listed_share" in str(TaggerFolder("m").read_fit())
    tags = own_tags("m")
    assert command("predict", "--xmp", model_dir="m", images="library") == 0
    assert "70 images, 0 unreadable" in capsys.readouterr().err
    assert command("predict", "--xmp", model_dir="m", images="library", result="tags.jsonl") == 0
    assert "0 sidecars changed" in capsys.readouterr().err
    after = contents(folder)
    assert all(after[name] == data for name, data in before.items() if ".xmp" not in str(name))
    rows = map(json.loads, Path("tags.jsonl").read_text().splitlines())
    row = next(r for r in rows if len(r["tags"]) > 1 and int(Path(r["name"]).stem) >= 40)
    sidecar, given = Path("library", row["name"] + ".xmp"), list(row["tags"])[1:]
    assert Sidecar(sidecar).guessed == [("Colours", tag) for tag in given]

    sidecar.write_text(sidecar.read_text().replace(f"<rdf:li>{given[0]}</rdf:li>", ""))
    assert command("fit", model_dir="m") == 0
    assert own_tags("m") == tags | {row["name"]: set()}
    (record,) = (each for each in own_split("m").records if each.name == row["name"])
    names = own_split("m").manifest.classes
    assert (record.labels, record.unlisted) == ({names.index(given[0]): 0}, -1)


def test_records_have_no_sidecars(shipped, data, capsys):
    assert command("predict", "--xmp", model_dir=shipped / "onnx", images=data / "train") == 2
    assert "--xmp needs photos that are files" in capsys.readouterr().err
