"""A flag that a message names must cure what the message is about.

Each situation stands under some words of its message. The flags with a value are taken from the
message itself, and `cures` has values for those that it names without one.
"""

import ast
import io
import re
import shlex
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import openpyxl
import pytest
from PIL import Image

from tests.data_processing.readers.conftest import FOUR
from tests.data_processing.readers.test_archives import PICTURES, some, tarred
from tests.data_processing.readers.test_keywords import library
from tests.data_processing.readers.test_undone_work import SIX, TASKS, coco
from tests.helpers import ROOT, encoded, flip


class Situation(NamedTuple):
    files: dict
    cures: tuple = ()
    flags: str = ""
    images: list = FOUR
    beside: str = ""  # A flag that the message asks for together with the others.
    before: Any = None


def table(header, *cells, name="t.csv"):
    rows = (f"p{at}.jpg,{own}" for at, own in enumerate(cells, 1))
    return {name: "\n".join([f"image,{header}"] * bool(header) + list(rows))}


def arrays(**named):
    np.savez(buffer := io.BytesIO(), **named)
    return {"a.npz": buffer.getvalue()}


def workbook(**sheets):
    (book := openpyxl.Workbook()).remove(book.active)
    for title, header in sheets.items():
        for row in (["image", header], ["p1.jpg", "fern"], ["p2.jpg", "moss"]):
            (book[title] if title in book else book.create_sheet(title)).append(row)
    book.save(buffer := io.BytesIO())
    return {"a.xlsx": buffer.getvalue()}


def unfinished(convert):
    Path("images/p1.jpg").rename("p1.jpg")
    convert()
    Path("p1.jpg").rename("images/p1.jpg")


def edited(convert):
    convert()
    flip(Path("images/p1.jpg"), 0.04)


def damaged(convert):
    convert()
    flip(next(Path("out/train").glob("part-*")))


def beside_other_classes(convert):
    convert("--labels=o.csv", "--output=out/train")


TAGS, CLASSES = table("tags", "fern", "moss", "fern", "reed"), {"c.txt": "fern\nmoss\nreed"}
IN_FOLDERS = ["fern/p1.jpg", "fern/p2.jpg", "moss/p3.jpg", "moss/p4.jpg"]
IN_SPLITS = ["train/p1.jpg", "train/p2.jpg", "test/p3.jpg", "test/p4.jpg"]
VOC = "<annotation><filename>p2.jpg</filename><object><name>a</name></object></annotation>"
SPLIT = table("tags,set", "fern,train", "moss,train", "fern,val", "moss,val")
DIM = [encoded(Image.fromarray(np.uint16([[0, high]] * 2)), "PNG") for high in (900, 60_000)]
LATE = [{"image": "p1.jpg", "tags": ["fern"]}] * 1000 + [
    {"image": "p2.jpg", "tags": [], "b": ["a"]}
]
NO_LABELS, LABELS = "--labels=", ("--labels=t.csv",)
S = Situation
SITUATIONS = {
    "YAML is read only as": S(
        {"c.yaml": "names: [fern, moss, reed]"} | TAGS, ("--classes=c.yaml --labels=t.csv",)
    ),
    "do not fit 8 bits": S(arrays(x=np.full((2, 4, 4), 999), y=[0, 1]), ("--pixel_range=0,999",)),
    "x_NAME and y_NAME": S(arrays(x_a=np.ones((2, 4, 4), "u1"), y_a=[0, 1]), ("--split=a",)),
    "blank cells are taken as unknown": S(table("fern,moss", "1,", ",1", "1,0", ",1")),
    "cells of -1 are taken": S(table("fern,moss", "1,-1", "-1,1", "1,0", "-1,1")),
    "which columns are classes": S(
        table("fern,moss", "1,0", "0,1", "1,so-so", "0,1"),
        ("--cell_values=so-so=unknown", "--label_columns=fern"),
    ),
    "ignoring the numbers in": S(table("", "fern,17", "moss,23", "fern,17", "reed,40")),
    "looks like a column for each of": S(
        table("", "1,0,0", "0,1,1", "1,1,0", "0,0,1") | CLASSES, beside="--classes=c.txt"
    ),
    "may be each row's value, or no label": S(
        table("", "fern,1", "moss,0", "fern,1", "reed,1"), beside="--label_columns=2"
    ),
    "looks like boxes": S({"t.csv": "p1.jpg,3,4,5,6,2\np1.jpg,2,4,7,8,3\np2.jpg,3,4,5,9,2"}),
    "which may hold labels": S(table("label,soil", "fern,peat", "moss,clay", "fern,clay")),
    "the labels may be the tags in": S(
        table("plant,wet", "fern,1", "moss,0", "fern,1"), beside="--label_columns=plant"
    ),
    "is taken as a class. If it is none": S(
        table("fern,moss,glare", "1,0,0.2", "0,1,0.3", "1,1,0.7")
    ),
    "as there is no other column": S(table("author", "Monet", "Klimt", "Monet")),
    "has no column of labels": S(
        table("year,width", "2019,8", "2020,8"), ("--label_columns=year",)
    ),
    "may be each row's value, 0 being a no": S(table("label,score", "fern,1", "moss,0.2")),
    "(beside ": S(
        {"t.csv": "image,label,score\np1.jpg,fern,1\np1.jpg,moss,0\np2.jpg,moss,1"},
        beside="--label_columns=label",
    ),
    "gives them their row's labels too": S(table("back,tags", "p3.jpg,fern", "p4.jpg,moss")),
    "cannot be among": S(
        {"t.csv": "name,shot\nfern,p1\nmoss,p2"}, ("--image_column=shot",), "--label_columns=name"
    ),
    "cannot tell which of the columns": S(
        table("plant,soil", "fern,peat", "moss,clay"),
        ("--cell_values=fern=yes,peat=no,moss=no,clay=yes",),
    ),
    "If it is several, give %s; ": S(table("tags", "fern#moss", "moss", "fern")),
    "is taken as several tags": S(table("tags", "polar bear", "sea lion", "fox")),
    "tags are separated by": S(table("tags", "fern;moss", "moss|reed", "fern")),
    "is taken as one tag. If it is several, give %s'": S(
        table("tags", "fern;moss", "moss|fern", "fern"), flags="--tag_separator=';'"
    ),
    "is not train, val or test": S(
        table("tags,fold", "fern,0", "moss,1"), flags="--split_column=fold"
    ),
    "where the tags are": S(
        {"t.json": [{"image": "p1.jpg", "tags": {"fern": "seen", "moss": 0}, "also": ["a"]}]},
        ("--cell_values=seen=yes", "--label_columns=also"),
    ),
    "for unknown; --cell_values says what it means'": S(
        table("label,v", "fern,1", "moss,seen"), ("--cell_values=seen=yes",), "--value_column=v"
    ),
    "rows without a value are taken": S(
        table("label,v", "fern,1", "moss,"), flags="--value_column=v"
    ),
    "looks like 0/1 flags for": S(table("tags", "1 0 1", "0 1 0") | CLASSES, ("--classes=c.txt",)),
    "takes such images as without tags": S(
        {"t.json": [{"image": "p1.jpg", "tags": ["a"]}, {"image": "p2.jpg"}]}
    ),
    "is not read;": S({"images/t.csv": TAGS["t.csv"]}, flags=NO_LABELS, images=IN_FOLDERS),
    "has pictures without labels": S(
        {f"images/a{n}.tar": tarred(some(PICTURES, n, n + 2)) for n in (1, 2)} | TAGS,
        LABELS,
        NO_LABELS,
        [],
    ),
    "has no class folders": S(TAGS, LABELS, NO_LABELS),
    "is taken as the only class": S({}, images=[f"all/{name}" for name in IN_FOLDERS]),
    "files beside the pictures are not read": S(
        {f"images/{name[:-3]}txt": "a, b" for name in IN_FOLDERS},
        flags=NO_LABELS,
        images=IN_FOLDERS,
    ),
    "is sorted by date": S({}, images=["2019/a/p1.jpg", "2020/b/p2.jpg"]),
    "learns the keywords": S(library(["Rome", "Oslo"]), flags=NO_LABELS, images=[]),
    "learns those": S(library(["cat", "dog"], 16), flags=NO_LABELS, images=[]),
    "the lists are named after splits": S(
        {"l/train.txt": "p1.jpg 0\np2.jpg 1", "l/test.txt": "p3.jpg 0"}, flags="--labels=l"
    ),
    "and no labels in them": S(TAGS, ("--labels=t.csv --split_column=none",), NO_LABELS, IN_SPLITS),
    "holds different annotations": S(
        table("tags", "a", name="l/a.csv") | table("b,c", "1,0", name="l/b.csv"),
        ("--labels=l/a.csv",),
        "--labels=l",
    ),
    "goes by the files' own names": S({"l/p1.xml": VOC}, flags="--labels=l"),
    "have no file in": S({"images/p1.txt": "fern, moss"}, flags="--labels=images"),
    "looks like a split.": S(SPLIT),
    "name the labels' field in one": S(
        {"t.json": {"a": [{"image": "p1.jpg", "b": ["fern"]}], "c": [{"d": 1}]}},
        ("--label_columns=b",),
    ),
    "is new here": S({"t.json": LATE}, ("--label_columns=tags,b",)),
    "reading the sheet": S(workbook(one="tags", two="tags"), ("--sheet=two",)),
    "have other columns": S(workbook(train="tags", test="label"), ("--sheet=test",)),
    "save it as UTF-8, or give": S(
        {"t.csv": "image,tags\np1.jpg,é\n".encode() + b"p2.jpg,\xe9"}, ("--encoding=cp1252",)
    ),
    "reading it as Windows-1252": S(
        {"t.csv": "image,tags\np1.jpg,café".encode("cp1252")}, ("--encoding=cp1252",)
    ),
    "is full of control characters": S(
        {"t.csv": TAGS["t.csv"].encode("utf-32-be")}, ("--encoding=utf-32-be",)
    ),
    "If nobody has looked at them": S({"t.json": coco([1, 0, 1, 1])}),
    "have no annotation and are left out": S({"t.json": TASKS}, images=SIX),
    "looks like an unfinished job": S({"t.json": coco([1, 1, 0, 0])}),
    "images were rejected": S(TAGS, ("--max_rejected=0.5",), images=FOUR[1:]),
    "have been edited since": S(TAGS, ("--overwrite",), before=edited),
    "already holds records": S(TAGS, ("--overwrite",), before=lambda convert: convert("--seed=1")),
    "holds an unfinished conversion": S(TAGS, ("--overwrite",), before=unfinished),
    "convert again with": S(TAGS, ("--overwrite",), before=damaged),
    "has no labels; if that is meant": S(table("tags", "", "") | CLASSES, ("--classes=c.txt",)),
    "with a column of parents": S(
        TAGS | {"c.txt": "0\ta\t-1\tfern\n1\tb\t0\tmoss\n2\tc\t0\treed"},
        ("--classes=c.txt",),
        "--expand_hierarchy",
    ),
    "the images lie in folders of splits": S(
        {"t.csv": "image,tags\n" + "".join(f"{name},a\n" for name in IN_SPLITS)}, images=IN_SPLITS
    ),
    "leave it out, or give": S(SPLIT, flags="--split_column=set --val_fraction=0.5"),
    "would go among the pictures": S(
        SPLIT, ("--output=out/train",), "--split_column=set --output=images/train", IN_SPLITS
    ),
    "a split beside the output; give both": S(
        TAGS
        | table("tags", "fern", name="o.csv")
        | {"r.csv": "old,new\nmoss,\nreed,", "s.csv": "old,new\nmoss,"},
        ("--rename=r.csv",),
        "--output=out/val --rename=s.csv",
        before=beside_other_classes,
    ),
    "the labels have none of the classes": S(
        TAGS | table("tags", "oak", name="o.csv") | {"c.txt": "fern\nmoss\nreed\noak"},
        ("--classes=c.txt",),
        "--output=out/val --min_count=1",
        before=beside_other_classes,
    ),
    "keeps it so), but looks like": S(
        table("tags", "fern", "nan") | {"c.txt": "fern\nnan"}, ("--classes=c.txt",)
    ),
    "class indices beside class names": S(
        {"t.json": [{"image": "p1.jpg", "tags": [1]}]} | table("tags", "fern") | CLASSES,
        ("--classes=c.txt",),
        "--add_labels=t.csv",
    ),
    "settles both": S(
        table("tags", "fern moss", "moss") | {"c.csv": "name,class,value\np1.jpg,moss,0"},
        ("--corrections=c.csv",),
        "--one_of=fern,moss",
    ),
    "the folder that the listed names are": S(TAGS, ("--images=images",), "--images="),
    "Say which values are black and white": S(
        {"images/a/1.png": DIM[0], "images/b/2.png": DIM[1], "images/b/3.png": DIM[1]},
        flags=NO_LABELS,
        images=[],
    ),
    "the name fits several files": S(
        {"t.csv": "image,tags\np1,a"}, ("--image_ending=png",), images=["p1.jpg", "p1.png"]
    ),
}
# These are about a wrong flag or the machine, and not about how to read a file.
NO_ADVICE = (
    *(
        "needs a column of tags",
        "has no filled --sheet",
        "fewer --workers",
        "tasks would --overwrite",
    ),
    "--xmp needs",
)
ROOMS = ("readers", "conversion", "sources", "images", "keywords")
_FLAG = re.compile(r"--(\w+)=('[^']*'|\S*[^\s.,;)])")
_OF_A_MESSAGE = re.compile(r"(Error|BadCell|NoLabels|log\.warning|\.error)$")


def message(found, words):
    """Returns the warning or the error that has these words."""
    words = words.partition("%s")[0].rstrip("'")
    return next((line for line in found.alerts.splitlines() if words in line), "")


@pytest.mark.parametrize("words", SITUATIONS)
def test_each_flag_that_a_message_names_cures_it(words, read):
    files, cures, flags, images, beside, before = SITUATIONS[words]
    text = message(found := read(files, flags, images, before), words)
    assert text, found.said
    named = [match[0] for match in _FLAG.finditer(text) if match[2] != "NAME"]
    named = [flag for flag in named if flag not in (*flags.split(), beside)]
    assert all(shlex.split(cure)[0].partition("=")[0] in text for cure in cures)
    assert named or cures
    for cure in (*named, *cures):
        found = read(files, f"{flags} {beside} {cure}", images, before)
        assert found.labels and not message(found, words), (cure, found.said)


def test_every_message_that_names_a_flag_has_a_situation():
    untested = []
    for path in sorted(
        p for room in ROOMS for p in (ROOT / "data_processing" / room).rglob("*.py")
    ):
        calls = (each for each in ast.walk(ast.parse(path.read_text())) if type(each) is ast.Call)
        for call in (call for call in calls if _OF_A_MESSAGE.search(ast.unparse(call.func))):
            text = ast.unparse(call).partition("(")[2]
            is_advice = re.search(r"--[a-z]|flag\(", text) and not re.match(r"f?['\"]--", text)
            if is_advice and not any(words in text for words in (*SITUATIONS, *NO_ADVICE)):
                untested.append(f"{path.name}:{call.lineno}")
    assert untested == []
