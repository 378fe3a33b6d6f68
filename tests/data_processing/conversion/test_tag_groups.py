"""Which tags become a group, and what that makes of the labels."""

from pathlib import Path

import pytest
from PIL import Image

from polytag.data_processing.records.split import open_split
from tests.helpers import command

SHOP = "image,season,dept\n0.png,Fall,Men\n1.png,Summer,Women\n2.png,,Men\n3.png,Winter,Men"


@pytest.fixture(autouse=True)
def _photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in range(4):
        Image.new("RGB", (8, 8), (60 * number, 0, 0)).save(f"{number}.png")


def convert(text, *flags):
    Path("tags.csv").write_text(text)
    return command("convert", *flags, images=".", labels="tags.csv", output="d/train", workers=1)


def converted(text, *flags):
    """Returns the groups, and each image's labels that are not 0."""
    assert convert(text, *flags) == 0
    names = (split := open_split("d/train")).manifest.classes
    groups = {frozenset(names[at] for at in group) for group in split.manifest.one_of}
    rows = {r.name[0]: zip(names, r.dense(len(names)), strict=True) for r in split.read()}
    return groups, {name: {tag: v for tag, v in row if v} for name, row in rows.items()}


def test_columns_make_groups_and_a_blank_is_unknown_for_its_own():
    groups, labels = converted(SHOP, "--label_columns=season,dept")
    assert groups == {frozenset(["Fall", "Summer", "Winter"]), frozenset(["Men", "Women"])}
    assert labels["2"] == {"Fall": -1, "Summer": -1, "Winter": -1, "Men": 1}
    assert labels["0"] == {"Fall": 1, "Men": 1}


def test_a_value_with_a_space_stays_one_tag_of_its_group():
    colours = ["Navy Blue", "Blue", "Off White", "White"]
    rows = (f"{n}.png,{colour},{'Men' if n else 'Women'}" for n, colour in enumerate(colours))
    groups = converted("\n".join(["image,colour,dept", *rows]), "--label_columns=2-")[0]
    assert frozenset(colours) in groups


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        (SHOP, ["--label_columns=season,dept", "--one_of=none"]),
        (SHOP, ["--label_columns=season", "--cell_values=blank=no"]),
        ("image,defect\n0.png,dent\n1.png,rust\n2.png,", []),
        ("image,tags\n0.png,cat\n1.png,dog\n2.png,dog", []),
        ("image,label\n0.png,cat\n1.png,dog\n2.png,dog\n2.png,cat", []),
        ("image,label1,label2\n0.png,cat,sun\n1.png,dog,rain\n2.png,dog,", []),
        ("image,a,b\n0.png,cat,dog\n1.png,dog,sun\n2.png,sun,", ["--label_columns=a,b"]),
    ],
)
def test_other_tables_have_no_group_and_no_unknown_label(text, flags):
    groups, labels = converted(text, *flags)
    assert groups == set()
    assert -1 not in labels["2"].values()


def test_rows_that_break_a_stated_group_are_named(capsys):
    text = "image,tags\n0.png,cat;sun\n1.png,cat;dog\n2.png,sun\n3.png,dog"
    groups, labels = converted(text, "--one_of=cat,dog")
    said = capsys.readouterr().err
    assert "line 3: '1.png' has 'cat' and 'dog' of --one_of=cat,dog" in said
    assert "line 4: '2.png' has no tag of --one_of=cat,dog" in said
    assert (groups, labels["2"]) == ({frozenset(["cat", "dog"])}, {"cat": -1, "dog": -1, "sun": 1})


@pytest.mark.parametrize(
    ("groups", "cause"),
    [
        (["Fall"], "two tags or more"),
        (["Fall,Autumn"], "there is no tag 'Autumn'"),
        (["Fall,Men", "Men,Winter"], "'Men' is also in"),
    ],
)
def test_an_impossible_group_is_refused(groups, cause, capsys):
    assert convert(SHOP, "--label_columns=season,dept", *(f"--one_of={g}" for g in groups))
    assert cause in capsys.readouterr().err


def test_edits_keep_a_group_one():
    Path("c.csv").write_text("name,class,value\n0.png,Summer,1\n1.png,Summer,0")
    Path("r.csv").write_text("old,new\nWinter,")
    labels = converted(SHOP, "--label_columns=season", "--corrections=c.csv", "--rename=r.csv")[1]
    assert labels["0"] == {"Summer": 1}
    assert labels["1"] == {"Fall": -1}
    assert labels["3"] == {}  # Its season was dropped, and it is known to have no other.


def test_a_correction_keeps_the_hierarchy():
    Path("k.csv").write_text("0\ta\t-1\tanimal\n1\td\t0\tdog\n2\tp\t1\tpoodle\n3\ts\t-1\tsun")
    Path("c.csv").write_text("name,class,value\n0.png,dog,0\n1.png,poodle,1")
    flags = "--classes=k.csv", "--expand_hierarchy", "--corrections=c.csv"
    labels = converted("image,tags\n0.png,poodle\n1.png,sun", *flags)[1]
    assert (set(labels["0"]), set(labels["1"])) == ({"animal"}, {"animal", "dog", "poodle", "sun"})
