"""Data sets that are folders, and the splits that they have."""

from pathlib import Path

import pytest

from polytag.data_processing.records.manifest import read_manifest
from tests.helpers import command, contents

CLASSES = ["fern", "moss", "reed"]
# Each folder has a picture 0.jpg, so that a name alone says nothing.
PARTS = {
    "train": {"0.jpg": ["fern", "moss"], "1.jpg": ["moss"]},
    "valid": {"0.jpg": ["fern"]},
    "test": {"0.jpg": ["reed"]},
}
ROWS = [(part, name, tags) for part, rows in PARTS.items() for name, tags in rows.items()]


def table(part):
    rows = (f"{name},{' '.join(tags)}" for name, tags in PARTS[part].items())
    return "\n".join(["file_name,labels", *rows])


def boxes(tags):
    return "".join(f"{CLASSES.index(tag)} 0.5 0.5 0.1 0.1\n" for tag in tags)


def coco(part):
    rows = list(enumerate(PARTS[part].items()))
    kinds = [{"id": n, "name": c, "supercategory": "plants"} for n, c in enumerate(CLASSES, 1)]
    return {
        "categories": [{"id": 0, "name": "plants", "supercategory": "none"}, *kinds],
        "images": [{"id": n, "file_name": name} for n, (name, _) in rows],
        "annotations": [
            {"image_id": n, "category_id": CLASSES.index(t) + 1} for n, (_, ts) in rows for t in ts
        ],
    }


NAMES = {"data.yaml": "names: [fern, moss, reed]"}
WHOLE = "\n".join(["file_name,labels,set", *(f"{p}/{n},{' '.join(t)},{p}" for p, n, t in ROWS)])
LAYOUTS = {
    "a split column": ({"a.csv": WHOLE}, "--split_column=set"),
    "a split column and bare names": (
        {"a.csv": "\n".join(["file,labels,set", *(f"{n},{' '.join(t)},{p}" for p, n, t in ROWS)])},
        "--split_column=set",
    ),
    "folders in the names": ({"a.csv": WHOLE}, "--split_column=file_name"),
    "metadata at the top": ({"images/metadata.csv": WHOLE}, "--labels="),
    "metadata in each": ({f"images/{p}/metadata.csv": table(p) for p in PARTS}, "--labels="),
    "tables elsewhere": ({f"ann/{p}/a.csv": table(p) for p in PARTS}, "--labels=ann"),
    "a table for each": ({f"images/{p}.csv": table(p) for p in PARTS}, "--labels="),
    "COCO in each": ({f"images/{p}/_annotations.coco.json": coco(p) for p in PARTS}, "--labels="),
    "COCO beside": (
        {f"images/annotations/instances_{p}.json": coco(p) for p in PARTS},
        "--labels=",
    ),
    "captions": ({f"images/{p}/{n}.txt": ", ".join(t) for p, n, t in ROWS}, "--labels="),
    "YOLO": (NAMES | {f"labels/{p}/{n[0]}.txt": boxes(t) for p, n, t in ROWS}, "--labels=labels"),
    "YOLO by its YAML": (NAMES | {f"labels/{p}/{n[0]}.txt": boxes(t) for p, n, t in ROWS}, ""),
    "keys of JSON": (
        {"a.json": {p: [{"file": n, "tags": t} for n, t in PARTS[p].items()] for p in PARTS}},
        "",
    ),
}
IMAGES = [f"{part}/{name}" for part, name, _ in ROWS]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_split_has_its_own_images_and_all_have_one_class_list(layout, read):
    found = read(*LAYOUTS[layout], IMAGES)
    assert found.splits == {
        "train": {"train/0.jpg": {"fern": 1, "moss": 1}, "train/1.jpg": {"moss": 1}},
        "val": {"valid/0.jpg": {"fern": 1}},
        "test": {"test/0.jpg": {"reed": 1}},
    }
    assert [read_manifest(Path("out", name)).classes for name in found.splits] == [CLASSES] * 3
    assert not found.alerts


def test_class_folders_within_split_folders(read):
    found = read({}, images=["Training/cat/a.jpg", "Training/train/b.jpg", "val/cat/c.jpg"])
    assert found.splits == {
        "train": {"Training/cat/a.jpg": {"cat": 1}, "Training/train/b.jpg": {"train": 1}},
        "val": {"val/cat/c.jpg": {"cat": 1}},
    }


def test_a_train_beside_a_car_is_a_class(read):
    found = read({}, images=["train/a.jpg", "car/b.jpg"])
    assert (found.labels, found.alerts) == ({"a.jpg": {"train": 1}, "b.jpg": {"car": 1}}, "")


def test_a_picture_that_is_missing_from_train_is_not_taken_from_test(read):
    found = read(LAYOUTS["metadata in each"][0], "--labels= --max_rejected=0.5", IMAGES[1:])
    assert list(found.splits["train"]) == ["train/1.jpg"]


def test_a_test_split_without_labels_is_left_out(read):
    files = {"images/train.csv": table("train"), "images/test.csv": "file_name\n0.jpg"}
    found = read(files, "--labels=", IMAGES)
    assert list(found.splits) == ["train"]
    assert "the test split is left out" in found.alerts


def test_a_class_that_one_split_has_no_column_for_is_unknown_there(read):
    files = {"a/train.csv": "image,cat,dog\np1.jpg,1,0", "a/test.csv": "image,cat\np2.jpg,1"}
    assert read(files, "--labels=a").splits["test"] == {"p2.jpg": {"cat": 1, "dog": -1}}


def test_all_splits_split_their_tags_alike(read):
    files = {"a/train.csv": "image,tags\np1.jpg,a;b c", "a/test.csv": "image,tags\np2.jpg,b c"}
    assert read(files, "--labels=a").splits["test"] == {"p2.jpg": {"b c": 1}}


def test_an_image_in_two_splits_is_held_out(read):
    found = read(
        {"a.csv": "image,tags,set\np1,a,train\np2,a,train\np1,b,test"}, "--split_column=set"
    )
    assert found.splits == {"train": {"p2.jpg": {"a": 1}}, "test": {"p1.jpg": {"a": 1, "b": 1}}}
    assert "'p1.jpg', are in several splits" in found.alerts


@pytest.mark.parametrize(
    ("title", "cells", "flags", "held_out"),
    [
        ("is_valid", ("False", "True"), "", "val"),
        ("is_training_image", ("1", "0"), "", "test"),
        ("fold", ("3", "0"), "--cell_values=0=val,*=train", "val"),
    ],
)
def test_other_spellings_of_a_split(title, cells, flags, held_out, read):
    files = {"a.csv": f"image,tags,{title}\np1,a,{cells[0]}\np2,a,{cells[1]}"}
    found = read(files, f"--split_column={title} {flags}")
    assert {name: list(rows) for name, rows in found.splits.items()} == {
        "train": ["p1.jpg"],
        held_out: ["p2.jpg"],
    }


def test_an_unknown_split_is_refused_by_its_line(read):
    found = read({"a.csv": "image,tags,set\np1,a,train\np2,a,later"}, "--split_column=set")
    assert "line 3: the split 'later' is not train, val or test" in found.alerts


def test_one_split_can_be_asked_for(read):
    found = read({"a.csv": WHOLE}, "--split_column=set --split=validation", IMAGES)
    assert found.splits == {"train": {"valid/0.jpg": {"fern": 1}}}


def test_a_validation_split_is_made_from_train_alone_and_a_rerun_changes_nothing(read):
    rows = [f"{n}.png,a,{'test' if n < 5 else 'train'}" for n in range(15)]
    flags = "--split_column=set --val_fraction=0.2"
    found = read(
        {"a.csv": "\n".join(["image,tags,set", *rows])}, flags, [r.split(",")[0] for r in rows]
    )
    assert {name: len(rows) for name, rows in found.splits.items()} == {
        "train": 8,
        "val": 2,
        "test": 5,
    }
    assert sorted(found.splits["test"]) == [f"{n}.png" for n in range(5)]
    before = contents(Path("out"))
    assert (
        command("convert", *flags.split(), images="images", labels="a.csv", output="out/train") == 0
    )
    assert contents(Path("out")) == before


def test_val_fraction_does_not_replace_a_val_split(read):
    assert (
        "--val_fraction cannot"
        in read({"a.csv": WHOLE}, "--split_column=set --val_fraction=0.5", IMAGES).alerts
    )


def test_records_are_not_written_among_the_pictures(read):
    found = read(LAYOUTS["metadata in each"][0], "--labels= --output=images/train", IMAGES)
    assert "among the pictures" in found.alerts
    assert not list(Path("images").rglob("part-*"))


def test_image_sets_keep_their_splits_and_difficult_is_unknown(read):
    parts = {"train": "p1  1\np2  0\n", "val": "p3 -1\n", "trainval": "p1  1\np2  0\np3 -1\n"}
    files = {f"Main/tall_grass_{part}.txt": text for part, text in parts.items()}
    found = read(files | {"Main/train.txt": "p1\np2\n"}, "--labels=Main")
    assert found.splits == {
        "train": {"p1.jpg": {"tall_grass": 1}, "p2.jpg": {"tall_grass": -1}},
        "val": {"p3.jpg": {}},
    }


def test_a_picture_without_a_file_is_background_for_yolo_and_left_out_for_captions(read):
    images = ["p1.jpg", "p2.jpg"]
    found = read(NAMES | {"labels/p1.txt": boxes(["moss"])}, "--labels=labels", images)
    assert found.labels == {"p1.jpg": {"moss": 1}, "p2.jpg": {}}
    left_out = read({"images/p1.txt": "moss"}, "--labels=", images)
    assert (list(left_out.labels), "p2.jpg" in left_out.alerts) == (["p1.jpg"], True)
    assert (
        read({"images/p1.txt": "moss"}, "--labels= --cell_values=missing=no", images).labels
        == found.labels
    )


def test_a_task_that_nobody_did_is_not_an_image_without_tags(read):
    done = [{"result": [{"value": {"choices": ["cat"]}}]}]
    tasks = [{"data": {"image": f"p{n}.jpg"}, "annotations": a} for n, a in ((1, done), (2, []))]
    found = read({"a.json": tasks})
    assert found.labels == {"p1.jpg": {"cat": 1}}
    assert "have no annotation and are left out" in found.alerts


def test_cvat_attributes_are_pointed_out_and_can_be_chosen(read):
    box = '<box label="cat"><attribute name="asleep">true</attribute></box>'
    files = {"a.xml": f'<annotations><image name="p1.jpg">{box}</image></annotations>'}
    assert "--label_columns=labels,asleep" in read(files).alerts
    assert read(files, "--label_columns=labels,asleep").labels == {
        "p1.jpg": {"cat": 1, "asleep": 1}
    }


def test_a_file_that_names_another_picture_than_its_own_is_pointed_out(read):
    xml = "<annotation><filename>p1.jpg</filename><object><name>cat</name></object></annotation>"
    assert "--image_column=stem" in read({"xml/p2.xml": xml}, "--labels=xml").alerts
    assert list(read({"xml/p2.xml": xml}, "--labels=xml --image_column=stem").labels) == ["p2.jpg"]


@pytest.mark.parametrize(
    ("files", "images", "flag"),
    [
        ({}, ["fern+moss/a.jpg", "moss/b.jpg", "fern/c.jpg"], "--tag_separator=+"),
        ({}, ["all/fern/a.jpg", "all/moss/b.jpg"], "--images=images/all"),
        ({"images/fern/a.txt": "moss"}, ["fern/a.jpg", "moss/b.jpg"], "--labels=images"),
        ({"images/a.csv": "image,tags"}, ["fern/a.jpg", "moss/b.jpg"], "--labels=images/a.csv"),
    ],
)
def test_folders_that_may_not_be_the_classes_are_pointed_out(files, images, flag, read):
    assert flag in read(files, "--labels=", images).alerts


def test_a_training_split_alone_goes_to_the_output(read):
    files = {"images/obj_train_data/a.txt": boxes(["moss"]), "images/obj.names": "fern\nmoss"}
    found = read(files, "--labels= --output=out/mine", ["obj_train_data/a.jpg"])
    assert found.splits == {"mine": {"obj_train_data/a.jpg": {"moss": 1}}}


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("image,tags,set\n" + "p1,a,train\n" * 1200 + "p2,b,test", "--split_column=set keeps"),
        ("image,tags\ntrain/p1.jpg,a\ntest/p2.jpg,b", "--split_column=image keeps"),
        ("image,tags\np1.jpg,a\np2.jpg,b", "a file of its own"),
        ("train/p1.jpg\t0:1\ntest/p2.jpg\t1:1", "a file of its own"),
    ],
    ids=["a column", "folders", "bare names", "a list"],
)
def test_test_photos_are_trained_on_only_on_request(text, advice, read):
    images = ["train/p1.jpg", "test/p2.jpg"]
    stopped = read({"a.csv": text}, images=images)
    assert not stopped.splits and advice in stopped.alerts
    assert len(read({"a.csv": text}, "--split_column=none", images).splits["train"]) == 2
