"""`fit`, `calibrate` and `report` on labels from which an estimate is easily wrong."""

from pathlib import Path

import numpy as np
import pytest

import polytag
from tests.awkward import shots
from tests.helpers import command, own_split, read_json
from tests.tagger.fit.test_fit import TAGS, evaluated, fit, labels, write_labels  # noqa: F401

pytestmark = pytest.mark.usefixtures("known_machine", "labels")


def write_verified(known):
    truth = [
        set(row.split(",")[1].split()) for row in Path("train.csv").read_text().splitlines()[1:]
    ]
    rows = [
        f"{n}.png,verification,{tag},{int(tag in tags)}"
        for n, tags in enumerate(truth)
        for tag in TAGS
        if known(n, tag in tags)
    ]
    Path("train.csv").write_text("\n".join(["ImageID,Source,LabelName,Confidence", *rows]))


def test_positives_alone_are_learned_against_the_other_photos(capsys):
    write_verified(lambda _, is_present: is_present)
    assert fit() == 0
    said, stored = capsys.readouterr().out, read_json(Path("m/fit.json"))
    assert stored["estimate"] is None and stored["no_estimate"] in said and "mAP" not in said
    assert "says that a tag is absent" in said and evaluated()["OP@tuned"] > 0.8
    for name, flags in (
        ("calibrate", {}),
        ("evaluate", {"images": "photos", "labels": "train.csv"}),
    ):
        assert command(name, model_dir="m", **flags) == 1
        assert "says that a tag is absent" in capsys.readouterr().err


def test_few_verified_negatives_give_no_precision(labels, capsys):  # noqa: F811
    noisy = np.abs(labels[:60] - (np.random.RandomState(0).rand(60, 3) < 0.25))
    write_labels("train.csv", noisy)
    write_verified(lambda number, is_present: is_present or number % 5 == 0)
    assert fit() == 0
    assert (
        "only on the 67 % of the labels" in (said := capsys.readouterr().out)
        and "are right" not in said
    )
    assert command("calibrate", model_dir="m", precision_target=0.9) == 1
    assert command("calibrate", model_dir="m", recall_target=0.9) == 0
    assert "pooled precision unknown and recall 0.9" in capsys.readouterr().out
    assert command("report", model_dir="m", output="r.html") == 0
    for page in (Path("r.html"), Path("m/report.html")):
        assert "of the labels that are known" in (text := page.read_text("utf-8"))
        assert "gives are right" not in text and '"hasPrecision":false' in text


def write_scenes(scenes, count):
    for scene in range(scenes):
        for number, shot in enumerate(shots(scene, count, 0.04), scene * count):
            shot.save(f"photos/{number}.png")
    tags = np.random.RandomState(0).rand(scenes, 3) < 0.4
    write_labels("train.csv", tags.repeat(count, 0))


def test_bursts_do_not_tell_each_other_their_tags_on_either_side_of_a_split(capsys):
    write_scenes(60, 3)
    header, *rows = Path("train.csv").read_text().splitlines()
    rows = [f"{row},{'val' if n >= 149 else 'train'}" for n, row in enumerate(rows)]
    Path("train.csv").write_text("\n".join([f"{header},set", *rows]))
    assert fit() == 1 and "set looks like a split" in capsys.readouterr().err
    assert fit(split_column="set") == 0
    assert "of the 31 images of val show a scene" in capsys.readouterr().err
    assert read_json(Path("m/metrics.json"))["images"] in (24, 27, 30)  # Whole scenes remain.
    scenes = [int(record.name[:-4]) // 3 for record in own_split("m").read()]
    assert len(set(zip(scenes, np.load("m/groups.npy")["group"], strict=True))) == 50
    assert polytag.load("m").calibrate()["mAP"] < 0.6  # The tags are random.


def test_a_few_clips_make_a_model_but_no_figure(capsys):
    write_scenes(8, 10)
    assert fit() == 0
    assert "fewer than 30 scenes" in capsys.readouterr().out
    assert evaluated("train.csv")["OF1@tuned"] > 0.9
    assert command("calibrate", model_dir="m", precision_target=0.9) == 1
    assert "photos of other scenes" in capsys.readouterr().err


def test_a_model_that_would_give_every_tag_to_every_photo_is_refused(capsys):
    write_labels("train.csv", np.ones((60, 3)))
    assert fit() == 1 and "every training image has every tag" in capsys.readouterr().err
