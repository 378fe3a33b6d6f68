import json
import shutil
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from polytag.data_processing.conversion.class_changes import with_names
from polytag.data_processing.readers.class_lists import ClassList
from polytag.data_processing.records.split import open_split
from tests.helpers import command, contents

TAGS = "image,tags\na.jpg,sea;sky\nb c.jpg,ocean\nsub/café.jpg,sky;=1+1\nd.jpg,sky;sea;ocean\n"


@pytest.fixture(autouse=True)
def _files(photos, monkeypatch):
    monkeypatch.chdir(photos.parent)
    write(tags=TAGS, rename="old,new\nsea,water\nocean,water\n=1+1,\n")


def write(**files):
    for name, text in files.items():
        Path(f"{name}.csv").write_text(text, encoding="utf-8")


def convert(*more, **flags):
    sound = {"images": "photos", "labels": "tags.csv", "output": "data/train"}
    return command("convert", *more, **sound | flags)


def labels(folder="data/train"):
    split = open_split(folder)
    names = split.manifest.classes
    return {r.name: {names[at]: value for at, value in r.labels.items()} for r in split.read()}


def test_corrections_change_the_records_and_say_so(capsys):
    rows = ["a.jpg,sea,0", "b c.jpg,sky,1", "d.jpg,sky,1", "d.jpg,ocean,-1"]
    write(fix="\n".join(["name,class,value", *rows, "gone.jpg,sky,1", "a.jpg,moon,1"]))
    assert convert(corrections="fix.csv") == 0
    assert labels() == {
        "a.jpg": {"sky": 1},
        "b c.jpg": {"ocean": 1, "sky": 1},
        "sub/café.jpg": {"sky": 1, "=1+1": 1},
        "d.jpg": {"sky": 1, "sea": 1, "ocean": -1},
    }
    said = capsys.readouterr().err
    assert "1 tags added, 2 removed and 0 given another value, on 3 images" in said
    assert "1 rows change nothing, and 2 match nothing" in said
    assert "fix.csv, line 6: no listed image is named 'gone.jpg'" in said
    assert "fix.csv, line 7: there is no tag 'moon'" in said
    assert Path("tags.csv").read_text(encoding="utf-8") == TAGS


@pytest.mark.parametrize(
    "content",
    [
        "name,class,value\nsub/café.jpg,'=1+1,0\n".encode("utf-8-sig"),
        "Round 1\r\nValue;Tag;File Name\r\n0,0;=1+1;sub\\Café.JPG\r\n".encode("cp1252"),
        "name\tclass\tvalue\n\nsub/cafe\u0301\t=1+1\tremove\n".encode("utf-16"),
        json.dumps([{"name": "café.jpg", "class": "=1+1", "value": False}]).encode(),
    ],
)
def test_corrections_as_people_save_them(content):
    Path("fix.txt").write_bytes(content)
    assert convert(corrections="fix.txt") == 0
    assert labels()["sub/café.jpg"] == {"sky": 1}


def test_new_names_in_a_workbook():
    book = openpyxl.Workbook()
    for row in (["Old", "New"], ["sea", "ocean"], ["sky", None]):
        book.active.append(row)
    book.save("rename.xlsx")
    assert convert(rename="rename.xlsx") == 0
    assert labels()["a.jpg"] == {"ocean": 1}


@pytest.mark.parametrize(
    ("flag", "text", "cause"),
    [
        ("corrections", "name,tag,score\na.jpg,sea,1", "columns name,class,value"),
        ("corrections", "name,class,value\na.jpg,sea,maybe", "line 2: the value 'maybe'"),
        ("corrections", "name,class,value\na.jpg,sea,", "line 2: a correction needs"),
        ("rename", "sea,water\nsky,air", "columns old,new"),
        ("rename", "old,new\nsea,water\nSea,air", "line 3: 'Sea' has another new name"),
        ("rename", "old,new\nsea,water,salt", "line 2: more cells"),
        ("rename", "old,new\nsea,\nsky,\nocean,\n=1+1,", "drops every tag"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(flag, text, cause, capsys):
    write(bad=text)
    assert convert(**{flag: "bad.csv"}) == 1
    assert cause in capsys.readouterr().err
    assert not Path("data").exists()


def test_the_later_of_two_files_counts():
    write(one="name,class,value\na.jpg,sea,0\na.jpg,sky,0", two="name,class,value\na.jpg,sea,1")
    assert convert("--corrections=one.csv", "--corrections=two.csv") == 0
    assert labels()["a.jpg"] == {"sea": 1}


def test_tags_are_merged_before_they_are_counted(capsys):
    write(rename="old,new\nsea,water\nocean,water\nlake,water")
    assert convert(rename="rename.csv", min_count=3) == 0
    assert open_split("data/train").manifest.positives == [3, 3]
    assert labels()["b c.jpg"] == {"water": 1}
    said = capsys.readouterr().err
    assert "2 merged into 'water'" in said
    assert "dropped 1 tags with fewer than 3 images ('=1+1')" in said
    assert "rename.csv, line 4: there is no tag 'lake'" in said


def test_a_correction_may_use_the_old_name_or_the_new():
    write(fix="name,class,value\na.jpg,sea,0\nd.jpg,sea,0\nsub/café.jpg,water,1")
    assert convert(rename="rename.csv", corrections="fix.csv") == 0
    with_water = {name for name, tags in labels().items() if "water" in tags}
    assert with_water == {"b c.jpg", "d.jpg", "sub/café.jpg"}


def test_a_class_list_may_have_only_the_new_names():
    Path("classes.txt").write_text("water\nsky\n")
    assert convert(rename="rename.csv", classes="classes.txt") == 0
    assert open_split("data/train").manifest.classes == ["water", "sky"]


def test_a_dry_run_says_what_would_change(capsys):
    assert convert("--dry_run", rename="rename.csv") == 0
    assert "1 dropped ('=1+1')" in capsys.readouterr().out
    assert not Path("data").exists()


def test_another_split_gets_the_classes_that_training_kept():
    write(val="image,tags\na.jpg,=1+1;sky\nd.jpg,sea")
    assert convert(min_count=2) == 0
    assert convert(min_count=2, labels="val.csv", output="data/val") == 0
    assert open_split("data/val").manifest.classes == ["ocean", "sea", "sky"]
    assert labels("data/val") == {"a.jpg": {"sky": 1}, "d.jpg": {"sea": 1}}


def test_only_training_images_are_counted():
    write(tags="image,tags,split\na.jpg,x,train\nb c.jpg,x;y,train\nd.jpg,y,test")
    assert convert(min_count=2, split_column="split") == 0
    assert open_split("data/test").manifest.classes == ["x"]


def test_indices_are_not_read_against_classes_that_moved(capsys):
    Path("classes.txt").write_text("rare\nsea\nsky\n")
    Path("train.txt").write_text("a.jpg 0 1 2\nd.jpg 1 2\n")
    Path("val.txt").write_text("a.jpg 1\n")
    assert convert(labels="train.txt", classes="classes.txt", min_count=2) == 0
    assert convert(labels="val.txt", output="data/val") == 1
    assert "the same --classes, --rename and --min_count" in capsys.readouterr().err
    assert convert(labels="val.txt", output="data/val", classes="classes.txt", min_count=2) == 0
    assert labels("data/val") == {"a.jpg": {"sea": 1}}


def test_other_corrections_are_another_conversion(capsys):
    write(fix="name,class,value\na.jpg,sea,0")
    assert convert(corrections="fix.csv") == 0
    before = contents(Path("data"))
    write(fix="name,class,value\na.jpg,sky,0")
    assert convert(corrections="fix.csv") == 1
    assert "--overwrite" in capsys.readouterr().err
    assert contents(Path("data")) == before


def test_edits_move_no_image_between_training_and_validation():
    for number in range(40):
        Image.effect_noise((16, 16), 80).save(f"photos/{number}.png")
    write(tags="image,tags\n" + "".join(f"{n}.png,{['sea', 'sky'][n % 2]}\n" for n in range(40)))
    write(fix="name,class,value\n" + "".join(f"{n}.png,sky,{n % 3 // 2}\n" for n in range(40)))
    assert convert(val_fraction=0.3) == 0
    assert convert(val_fraction=0.3, corrections="fix.csv", output="fixed/train") == 0
    assert labels("data/val").keys() == labels("fixed/val").keys()
    assert labels("data/val") != labels("fixed/val")


def test_a_correction_reaches_an_image_by_the_name_of_its_copy():
    for tag in ("cat", "dog"):
        Path("folders", tag).mkdir(parents=True)
        shutil.copy("photos/a.jpg", f"folders/{tag}/a.jpg")
    write(fix="name,class,value\ndog/a.jpg,dog,0")
    assert command("convert", images="folders", corrections="fix.csv", output="data/train") == 0
    assert labels() == {"cat/a.jpg": {"cat": 1}}


@pytest.mark.parametrize(
    ("old", "unlisted", "merged"),
    [({0: 0.7, 1: -1}, 0, 0.7), ({1: -1}, 0, -1), ({0: 0}, -1, -1), ({0: 0, 1: 0}, -1, 0)],
)
def test_a_merged_tag_is_absent_only_if_all_its_parts_are(old, unlisted, merged):
    assert with_names(ClassList(["a", "b"]), ["c", "c"]).labels(old, unlisted) == {0: merged}


@given(st.lists(st.tuples(st.integers(0, 20), st.sampled_from(["", *"abcd"])), min_size=1))
def test_a_hierarchy_stays_one_whatever_is_merged(rows):
    parents = [above % (at + 1) - 1 for at, (above, _) in enumerate(rows)]
    old = ClassList([str(at) for at in range(len(rows))], parents=parents)
    new = with_names(old, [name for _, name in rows]).classes
    for index in range(len(new.names)):
        for _ in new.names:
            index = new.parents[index] if index >= 0 else index
        assert index == -1


def test_a_filled_in_sheet_joins_labels_of_another_form(capsys):
    Path("classes.txt").write_text("sea\npolar bear\n")
    Path("train.txt").write_text("a.jpg\t0:1\n")
    write(sheet="name,tags,model_note\nd.jpg,polar bear,sea 0.5\nb c.jpg,,x\nsub/café.jpg,-,x\n")
    assert convert(labels="train.txt", classes="classes.txt", add_labels="sheet.csv") == 0
    assert labels() == {"a.jpg": {"sea": 1}, "d.jpg": {"polar bear": 1}, "sub/café.jpg": {}}
    assert "sheet.csv, line 3: blank rows are left out, 1 in all" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("note", "tags"),
    [("polar bear 0.50; sea 0.20", {"polar bear"}), ("sea 0.20", {"polar", "bear"})],
)
def test_a_sheets_columns_may_move_and_its_spaces_follow_the_models_names(note, tags):
    write(sheet=f"Tags,Model note,Name\npolar bear,{note},a.jpg\n,{note},d.jpg\n")
    assert convert(labels="sheet.csv") == 0
    assert labels() == {"a.jpg": dict.fromkeys(tags, 1)}
