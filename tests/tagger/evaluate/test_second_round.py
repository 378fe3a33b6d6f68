"""evaluate --against, calibrate's targets and predict --uncertain, on the shipped model."""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import polytag
from polytag.data_processing.records.seen_images import SeenImages
from tests.helpers import (
    CLASSES,
    ROOT,
    as_flags,
    coloured_images,
    command,
    contents,
    convert_arrays,
    flip,
    own_split,
    read_csv,
    read_json,
)

pytestmark = pytest.mark.usefixtures("known_machine")


@pytest.fixture(autouse=True)
def _here(shipped, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(shipped, tmp_path / "copy"))


def evaluated(**flags):
    sound = {"model_dir": "model", "images": "photos", "labels": "test.csv", "result": "r.json"}
    assert command("evaluate", **sound | flags) == 0
    return read_json(Path("r.json"))


def refit(**flags):
    return command("fit", images="photos", labels="train.csv", model_dir="model", **flags)


def test_an_export_is_measured_like_its_model_and_without_tensorflow():
    flags = as_flags(model_dir=Path("onnx").absolute(), result=Path("onnx.json").absolute())
    flags += as_flags(images=Path("photos").absolute(), labels=Path("test.csv").absolute())
    script = "import sys, polytag.tools.evaluate as e; e.main(sys.argv[1:])\n"
    script += "assert 'tensorflow' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, *flags], cwd=ROOT, check=True)
    export, model = read_json(Path("onnx.json")), evaluated()
    for key in ("mAP", "CF1@tuned", "CF1@5", "top1", "trained_on_images"):
        assert export[key] == pytest.approx(model[key], abs=1e-4), key


def test_both_sides_know_the_photos_that_they_trained_on(capsys):
    lines = [Path(f"{name}.csv").read_text().splitlines() for name in ("test", "train")]
    Path("mixed.csv").write_text("\n".join(lines[0] + lines[1][1:8]))
    found = evaluated(labels="mixed.csv", against="onnx")
    assert (found["trained_on_images"], found["against"]["trained_on_images"]) == (7, 7)
    assert "mAP" in found["against"]["in_sample"]
    assert found["difference"] == pytest.approx({"mAP": 0, "low": 0, "high": 0}, abs=1e-3)
    assert "onnx trained on 7 of the 27 images" in capsys.readouterr().err


def test_models_with_other_tags_are_compared_on_those_that_they_share(capsys):
    Path("rename.csv").write_text("old,new\ngreen,cool\nblue,cool\n=1+1,\n")
    rows = [f"{n}.png,red,{n % 2}" for n in range(50)]
    Path("spoil.csv").write_text("\n".join(["name,class,value", *rows]))
    assert refit(rename="rename.csv", corrections="spoil.csv") == 0
    found = evaluated(against="model/previous")
    assert list(found["difference_by_tag"]) == ["red", "<script>"]
    assert (found["only_in_model"], found["against"]["only_in_model"]) == (["cool"], [])
    red = found["difference_by_tag"]["red"]
    assert red["low"] < red["difference"] == red["AP"] - red["other_AP"] < red["high"] < 0
    assert "model/previous is better than model, by more than noise" in capsys.readouterr().out

    found = evaluated(against="onnx", rename="rename.csv")
    merged, old = found["difference_by_tag"], found["against"]
    assert old["mAP"] == pytest.approx(np.mean([tag["other_AP"] for tag in merged.values()]))
    assert "CF1@tuned" not in old
    assert list(merged) == ["red", "cool", "<script>"]
    assert merged["cool"]["other_AP"] > 0.95

    Path("indices.txt").write_text("60.png 0 1\n61.png 2\n")
    assert command("evaluate", model_dir="model", images="photos", labels="indices.txt") == 1
    assert "merged or dropped" in capsys.readouterr().err


def test_a_trained_model_and_its_saved_model_know_their_images_without_the_records(trained, data):
    description = read_json(trained / "model.json")
    description["flags"]["data_dir"] = "gone"
    del description["checksum"]
    (trained / "model.json").write_text(json.dumps(description))
    assert command("export", "--keep_exemplars", model_dir=trained, output="saved") == 0
    flags = {"data_dir": data, "eval_split": "train,val", "result": "r.json"}
    assert command("evaluate", model_dir="saved", against=trained, **flags) == 0
    found = read_json(Path("r.json"))
    assert (found["trained_on_images"], found["against"]["trained_on_images"]) == (44, 44)
    held_out = found["other_splits"]["val"]
    assert held_out["trained_on_images"] == 0
    assert held_out["CF1@crossfit"] == pytest.approx(held_out["against"]["CF1@crossfit"], abs=0.03)
    assert held_out["difference"]["mAP"] == pytest.approx(0, abs=0.01)


@pytest.mark.usefixtures("cold_cache")
def test_resized_copies_of_training_photos_are_marked_and_the_others_measured_apart(capsys):
    clean, rows = evaluated(), Path("train.csv").read_text().splitlines()[1:11]
    for number in range(10):
        Image.open(f"photos/{number}.png").resize((72, 60)).save(f"photos/big{number}.png")
    Path("test.csv").write_text(
        "\n".join([Path("test.csv").read_text(), *(f"big{r}" for r in rows)])
    )
    found = evaluated()
    assert (clean["trained_on_images"], found["trained_on_images"]) == (0, 10)
    assert "mAP" in found["in_sample"] and found["unseen"]["in_sample"] == []
    assert found["unseen"]["mAP"] == pytest.approx(clean["mAP"])
    assert "test.csv, without those it trained on: mAP" in capsys.readouterr().out
    assert polytag.load("model").calibrate(images="photos", labels="test.csv")["images"] == 20


def test_a_large_training_set_is_known_by_a_sample(tmp_path):
    images = np.random.RandomState(0).randint(0, 2**64, 400_000, np.uint64)
    SeenImages.of(images).write(tmp_path)
    seen = SeenImages.read(tmp_path)
    assert (seen.count, seen.is_whole) == (400_000, False)
    assert seen.among(images[:4000]).mean() == pytest.approx(0.25, abs=0.03)


def test_a_target_needs_no_data_and_reaches_prediction_and_exports(capsys):
    assert command("calibrate", model_dir="model", precision_target=0.9, per_tag=True) == 0
    tuned, said = read_json(Path("model/thresholds.json")), capsys.readouterr().out
    assert tuned["out_of_reach"] == ["=1+1"]  # It is given at random.
    assert "1 tags cannot reach it, and are no longer given: '=1+1'" in said
    given = polytag.load("model").tag([f"photos/{n}.png" for n in range(50, 70)])
    assert {tag for tags in given for tag in tags} == set(CLASSES[:4])
    assert evaluated()["OP@tuned"] > 0.85

    # On the training photos the model itself is never wrong, which must not count.
    flags = {"images": "photos", "labels": "train.csv", "precision_target": 0.9, "per_tag": True}
    assert command("calibrate", model_dir="model", **flags) == 0
    assert read_json(Path("model/thresholds.json"))["thresholds"] == tuned["thresholds"]
    assert refit() == 0
    assert "--precision_target=0.9 --per_tag" in capsys.readouterr().err
    again = read_json(Path("model/thresholds.json"))
    assert (again["target"], again["out_of_reach"]) == (tuned["target"], ["=1+1"])


def test_other_records_in_the_default_place_do_not_go_before_the_models_own(data, trained):
    images, labels = coloured_images(40, seed=7)
    for name in ("train", "val"):
        convert_arrays(f"data/train/{name}", images, 1 - labels)
    for model, own in ((Path("model"), 50), (trained, 21)):
        assert polytag.load(model).calibrate()["images"] == own
        assert command("report", model_dir=model, output=(page := Path(f"{own}.html"))) == 0
        assert f"On {own} photos" in page.read_text("utf-8")


def test_damaged_scores_and_two_targets_change_no_thresholds(capsys):
    before = Path("model/thresholds.json").read_bytes()
    assert command("calibrate", model_dir="model", precision_target=0.9, recall_target=0.9) == 2
    flip(Path("model/out_of_sample.npy"))
    assert command("calibrate", model_dir="model", recall_target=0.9) == 1
    assert "out_of_sample.npy is damaged" in capsys.readouterr().err
    assert Path("model/thresholds.json").read_bytes() == before


def test_the_sheet_has_new_photos_once_and_goes_back_into_a_fit(capsys):
    for number in (3, 55):
        Image.open(f"photos/{number}.png").resize((48, 40)).save(f"photos/copy{number}.png")
    shutil.copy("photos/60.png", "photos/same60.png")
    flags = {"model_dir": "model", "images": "photos", "result": "sheet.csv", "uncertain": 30}
    assert command("predict", **flags) == 0
    assert "only 20 new photos" in capsys.readouterr().err
    rows = read_csv(Path("sheet.csv"))
    assert sorted(int(row["name"].strip("copysame.ng")) for row in rows) == list(range(50, 70))
    assert refit(add_labels="sheet.csv") == 1
    assert "not filled in" in capsys.readouterr().err

    rows[0]["tags"], rows[1]["tags"] = "red; blue", "-"
    with open("sheet.csv", "w", encoding="utf-8-sig", newline="") as stream:
        csv.writer(stream).writerows([list(rows[0]), *(row.values() for row in rows)])
    filled = contents(Path())["sheet.csv"]
    assert command("predict", **flags) == 1
    assert Path("sheet.csv").read_bytes() == filled
    assert refit(add_labels="sheet.csv") == 0
    labels = {record.name: record.positives() for record in own_split("model").read()}
    assert (len(labels), labels[rows[0]["name"]], labels[rows[1]["name"]]) == (52, [0, 2], [])


def test_a_report_on_other_photos_still_searches_the_training_labels():
    flags = {"images": "photos", "labels": "test.csv", "output": "r.html"}
    assert command("report", model_dir="model", **flags) == 0
    found, own = (read_csv(Path(f"{page}.suspects.csv")) for page in ("r", "model/report"))
    assert {row["split"] for row in found} == {"test.csv", "train"}
    in_training = [(row["name"], row["tag"]) for row in found if row["split"] == "train"]
    assert set(in_training[:5]) == {(row["name"], row["tag"]) for row in own[:5]}
