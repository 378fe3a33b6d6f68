import csv
import io
import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import polytag
from polytag.data_processing.readers import open_reader
from polytag.data_processing.readers.class_files import read_class_list
from polytag.data_processing.readers.columns.cell_values import CellValues
from polytag.data_processing.readers.columns.tag_cells import TagCells
from polytag.data_processing.readers.read_options import ReadOptions
from polytag.data_processing.readers.tables.delimited import split_entry
from polytag.data_processing.readers.text import TextFile, number
from polytag.data_processing.records.manifest import read_manifest
from polytag.data_processing.records.split import open_split
from polytag.support import limits
from polytag.support.errors import UserError
from polytag.tagger.model.loading import load_model
from tests.helpers import command, train

TAGS = {
    "a.jpg": {"cat": 1, "dog": 1},
    "b c.jpg": {"dog": 1},
    "sub/café.jpg": {"cat": 1},
    "d.jpg": {},
}
SOFT = TAGS | {"b c.jpg": {"cat": -1, "dog": 0.8}}
TABLES = {
    "tags": (
        [
            ["Image", "tags"],
            ["a.jpg", "cat dog"],
            ["b c", "dog"],
            ["sub\\café.jpg", "cat cat"],
            ["d", ""],
        ],
        TAGS,
    ),
    "quoted": (
        [
            ["filename", "labels"],
            ["a.jpg", "cat, dog"],
            ["b c.jpg", "dog"],
            ["sub/café.jpg", "cat"],
            ["d.jpg", ""],
            ["a.jpg", "cat"],
        ],
        TAGS,
    ),
    "lists": (
        [
            ["path", "labels"],
            ["a.jpg", "['cat', 'dog']"],
            ["b c.jpg", '["dog"]'],
            ["sub/café.jpg", "[cat]"],
            ["d.jpg", "[]"],
        ],
        TAGS,
    ),
    "bars": (
        [["a.jpg", "cat|dog"], ["b c.jpg", "dog"], ["sub/café.jpg", "cat"], ["d.jpg", ""]],
        TAGS,
    ),
    "columns": (
        [
            ["filename", "cat", "dog"],
            ["a.jpg", 1, 1],
            ["b c.jpg", "", 0.8],
            ["sub/café.jpg", 1, 0],
            ["d.jpg", 0, 0],
        ],
        SOFT,
    ),
    "open images": (
        [
            ["ImageID", "Source", "LabelName", "Confidence"],
            ["a", "human", "cat", 1],
            ["b c", "machine", "dog", 0.8],
            ["a", "human", "dog", 1],
            ["sub/café", "human", "dog", 0],
        ],
        {
            "a.jpg": {"cat": 1, "dog": 1},
            "b c.jpg": {"cat": -1, "dog": 0.8},
            "sub/café.jpg": {"cat": -1},
        },
    ),
    "list": (
        [["a.jpg", "0:1", "1"], ["b c.jpg", "0:-1", "1:0.8"], ["sub/café.jpg", "0:1.0"], ["d.jpg"]],
        {
            name: {str(int(tag == "dog")): v for tag, v in tags.items()}
            for name, tags in SOFT.items()
        },
    ),
}
SAVES = {
    "plain": {},
    "excel": {"encoding": "utf-8-sig", "lineterminator": "\r\n"},
    "unicode text": {"encoding": "utf-16", "delimiter": "\t", "lineterminator": "\r\n"},
    "utf-16 without a mark": {"encoding": "utf-16-le"},
    "european": {"encoding": "cp1252", "delimiter": ";", "decimal": ","},
    "old mac": {"lineterminator": "\r", "quoting": csv.QUOTE_ALL},
    "title and blanks": {"title": True},
    "upper case": {"upper": True},
}


def saved(rows, encoding="utf-8", decimal=".", title=False, upper=False, **dialect):
    rows = [[str(cell).replace("0.8", f"0{decimal}8") for cell in row] for row in rows]
    if upper and ".jpg" not in rows[0][0]:
        rows[0] = [cell if cell in ("cat", "dog") else cell.upper() for cell in rows[0]]
    if title:
        rows = [["My photos", ""], [], *rows[:2], ["", ""], *rows[2:], []]
    text = io.StringIO(newline="")
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue().encode(encoding)


def count(records, value):
    return sum(v == value for labels in records.values() for v in labels.values())


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("form", TABLES)
def test_tables_however_they_are_saved(form, save, photos, converted, tmp_path):
    rows, expected = TABLES[form]
    (tmp_path / "labels.csv").write_bytes(saved(rows, **SAVES[save]))
    assert converted(images=photos, labels=tmp_path / "labels.csv") == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_json_xml_and_spaced_lists(encoding, photos, converted, tmp_path):
    def write(name, text):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text.replace("\n", "\r\n\r\n").encode(encoding))

    rows = [{"File_Name": name, "labels": list(tags)} for name, tags in TAGS.items()]
    write("a.jsonl", "\n".join(json.dumps(row, ensure_ascii=False) for row in rows))
    ids = {"cat": 3, "dog": 17}
    coco = {
        "images": [{"id": name, "file_name": name} for name in TAGS],
        "annotations": [
            {"image_id": name, "category_id": ids[tag]} for name in TAGS for tag in TAGS[name]
        ],
        "categories": [{"id": key, "name": name} for name, key in ids.items()],
    }
    write("coco.json", json.dumps(coco, ensure_ascii=False))
    for place, (name, tags) in enumerate(TAGS.items()):
        objects = "".join(
            f"<object><name>{tag}</name><part><name>paw</name></part></object>" for tag in tags
        )
        write(
            f"voc/{place}.xml",
            '<?xml version="1.0" '
            f'encoding="UTF-8"?>\n<annotation><filename>{name}</filename>{objects}</annotation>',
        )
    write("lists/1.txt", "a.jpg 0 1:1\nb c.jpg  1\n")
    write("lists/2.txt", "sub/café.jpg 0\nd.jpg")
    write("classes.txt", "cat\ndog\n")
    for labels in ("a.jsonl", "coco.json", "voc"):
        assert converted(images=photos, labels=tmp_path / labels) == TAGS
    assert (
        converted(images=photos, labels=tmp_path / "lists", classes=tmp_path / "classes.txt")
        == TAGS
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a.jpg\t0:1\nd.jpg\t1:1.5", "line 2: the label value '1:1.5'"),
        ("a.jpg\t0:1\nd.jpg\tcat", "line 2: 'cat' is not a class index"),
        ("a.jpg\t99999999:1", "limit of 1,000,000 classes"),
        ('image,tags\na.jpg,"cat\nd.jpg,dog', "line 2: a quotation mark"),
        ("image,tags\na.jpg,cat,dog", "line 2: more cells"),
        ("image,tags\n,cat", "line 2: the image's name is missing"),
        ("image,tags\na.jpg,cat;dog\nd.jpg,cat|dog", "line 3: tags are separated by"),
        ("image,cat,dog\na.jpg,1,0\nd.jpg,1,7", "line 3: the label value '7' of 'dog'"),
        ("image,cat,dog\na.jpg,1,0\nd.jpg,1", "line 3: 2 cells"),
        ("image,tags\na,cat dog\nb,cat eel\nc,cat\nd,x;y", "line 5: tags are separated by ' '"),
        ("a.jpg,1,0,0\nd.jpg,0,0,1", "no header"),
        ('{"file_name": "a.jpg", "labels": []}\n{"file_name": ', "line 2: not JSON"),
        ('{"file_name": "a.jpg", "labels": [0, 1, 1]}', "0/1 flags"),
        ('{"file_name": "a.jpg", "labels": ' + "[" * 200 + "]" * 200 + "}", "limit of 100"),
        ('{"images": \n' + "[" * 100_000, "limit of 100"),
        ("<a>" * 100_000, "limit of 100"),
        ('<!DOCTYPE a [<!ENTITY b "c">]><annotation>&b;</annotation>', "not usable XML"),
        ("a.jpg " + "x" * limits.MAX_LINE_CHARACTERS, "line 1: longer than the limit"),
        ("", "is empty"),
    ],
    ids=lambda value: value[:25],
)
def test_bad_files_are_refused_by_place_and_cause(text, cause, photos, tmp_path, capsys):
    (tmp_path / "bad.txt").write_text(text)
    assert (
        command("convert", images=photos, labels=tmp_path / "bad.txt", output=tmp_path / "out") == 1
    )
    message = capsys.readouterr().err.splitlines()[-1]
    assert cause in message and "bad.txt" in message and not (tmp_path / "out").exists()


def test_class_folders_merge_copies(photos, converted, tmp_path):
    for source, target in (
        ("a.jpg", "cat/x.jpg"),
        ("a.jpg", "dog/y.jpg"),
        ("d.jpg", "dog/deep/x.jpg"),
        ("d.jpg", "dog/.hidden"),
    ):
        (tmp_path / "tree" / target).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(photos / source, tmp_path / "tree" / target)
    assert converted(images=tmp_path / "tree") == {
        "cat/x.jpg": {"cat": 1, "dog": 1},
        "dog/deep/x.jpg": {"dog": 1},
    }
    assert read_manifest(converted.output).counts == {
        "listed": 3,
        "kept": 2,
        "merged": 1,
        "rejected": 0,
    }


def test_real_annotations(real_data, converted, tmp_path):
    def summary(**flags):
        found = converted(**flags)
        return (
            len(found),
            len(read_manifest(converted.output).classes),
            count(found, 1),
            count(found, -1),
        )

    corel, voc, coco = (real_data / name for name in ("corel5k", "voc100", "coco16"))
    assert summary(
        images=corel / "images", labels=corel / "train.txt", classes=corel / "classes.txt"
    ) == (4500, 260, 15223, 0)
    assert sum(not record.labels for record in open_split(converted.output).read()) == 7
    assert summary(images=voc / "JPEGImages", labels=voc / "Annotations") == (100, 20, 149, 15)
    assert summary(images=coco / "images", labels=coco / "instances_train2017_small.json") == (
        16,
        80,
        88,
        0,
    )
    for row in range(500):
        Image.new("L", (1, 1)).save(tmp_path / f"train_{row}.jpg")
    assert summary(images=tmp_path, labels=real_data / "planet/train_v2_first500.csv") == (
        500,
        17,
        1430,
        0,
    )


def test_real_class_lists_and_hierarchy(real_data, photos, converted, tmp_path):
    path = real_data / "mlimages/dictionary_and_semantic_hierarchy.txt"
    classes = read_class_list(TextFile(path))
    assert (len(set(classes.names)), classes.parents.count(-1)) == (11166, 4)
    assert len({name.rsplit(" (n", 1)[0] for name in classes.names}) == 10873
    imagenet = read_class_list(TextFile(real_data / "mlimages/imagenet2012_dictionary.txt"))
    assert (len(set(imagenet.names)), imagenet.names[0]) == (1000, "tench Tinca tinca")
    (tmp_path / "list.txt").write_text("a.jpg\t2367:0.9")
    found = converted(
        images=photos, labels=tmp_path / "list.txt", classes=path, expand_hierarchy=True
    )
    assert found["a.jpg"] == {classes.names[i]: 0.9 for i in (2367, 2172, 1831, 1054, 1041, 865, 2)}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("0\tn0\t1\ta\n1\tn1\t0\tb", "cycle"),
        ("0\tn0\t-1\ta\n1\tn1\t5\tb", "line 2: the parent 5"),
        ("0\tn0\t-1\ta\n2\tn2\t0\tb", "line 2: index 2 is out of range"),
        ("0\ta\n0\tb", "line 2: index 0 is also on line 1"),
    ],
)
def test_bad_class_lists(text, cause, tmp_path):
    (tmp_path / "classes.txt").write_text(text)
    with pytest.raises(UserError, match=cause):
        read_class_list(TextFile(tmp_path / "classes.txt"))


def test_a_class_tables_header_names_its_columns(tmp_path):
    (tmp_path / "c.csv").write_text("Name;Note;Parent;Index\nbear;x;1;0\nanimal, wild;;-1;1E+00")
    classes = read_class_list(TextFile(tmp_path / "c.csv"))
    assert (classes.names, classes.parents) == (["bear", "animal, wild"], [1, -1])


def test_a_column_of_single_labels_keeps_its_spaces(photos, converted, tmp_path):
    (tmp_path / "labels.csv").write_text("file,label\na.jpg,polar bear\nd.jpg,cat")
    assert converted(images=photos, labels=tmp_path / "labels.csv")["a.jpg"] == {"polar bear": 1}


def test_grey_arrays_are_lossless_and_train(tiny, tmp_path):
    images = np.random.RandomState(0).randint(0, 256, (16, 9, 7), np.uint8)
    polytag.convert_arrays(images, np.arange(16) % 3, tmp_path / "data/train", val_fraction=0.25)
    for record in open_split(tmp_path / "data/train").read():
        assert np.array_equal(Image.open(io.BytesIO(record.image)), images[int(record.name)])
        assert record.labels == {int(record.name) % 3: 1}
    train(data_dir=tmp_path / "data", model_dir=tmp_path / "model", max_iter=2)
    config = load_model(tmp_path / "model").config
    assert (config.image_channels, config.loss, config.min_crop_area) == (1, "softmax", 0.05)
    with pytest.raises(UserError, match="without loss"):
        polytag.convert_arrays(images / 7, np.zeros(16), tmp_path / "other/train")


WORDS = st.text(st.characters(categories=["L", "N"]), min_size=1, max_size=6)
PHRASES = st.lists(WORDS, min_size=1, max_size=3).map(" ".join)


@given(
    PHRASES,
    st.lists(st.tuples(st.integers(0, 99), st.sampled_from(["", ":1", ":0.5", ":-1"]))),
    st.sampled_from(["\t", " ", "  "]),
)
def test_list_lines_round_trip(stem, labels, gap):
    tokens = [f"{index}{value}" for index, value in labels]
    assert split_entry(gap.join([f"{stem}.jpg", *tokens])) == (f"{stem}.jpg", tokens)


@given(st.lists(PHRASES), st.sampled_from([",", ";", "|"]))
def test_tag_cells_round_trip(tags, mark):
    for cell in (
        mark.join(tags),
        f"{mark} ".join(tags),
        repr(tags),
        json.dumps(tags, ensure_ascii=False),
    ):
        assert TagCells(CellValues(), separator=mark).labels(cell) == [(tag, 1) for tag in tags]


@given(st.floats(-1, 1), st.sampled_from(".,"))
def test_numbers_round_trip(value, mark):
    assert number(repr(value).replace(".", mark)) == value


@given(
    st.lists(st.from_regex(r"[a-zéж][a-z ,]{0,6}x", fullmatch=True), min_size=1, unique=True),
    st.sampled_from(["{1}", "{0}\t{1}"]),
)
def test_class_lists_round_trip(tmp_path, names, form):
    (tmp_path / "classes.txt").write_text(
        "\n".join(form.format(*pair) for pair in enumerate(names)), encoding="utf-16"
    )
    assert read_class_list(TextFile(tmp_path / "classes.txt")).names == names


PIECES = [
    "a.jpg",
    "image",
    "tags",
    "cat",
    "0",
    "1",
    "3:1",
    "-",
    ":",
    ",",
    ";",
    "\t",
    " ",
    '"',
    "'",
    "\n",
    "\n",
    "[",
    "]",
    "{",
    "}",
    "<",
    "é",
    "²",
    "\0",
    "\\",
]


@pytest.mark.parametrize(
    "name", ["", "classes", "list", "tags", "columns", "openimages", "jsonl", "coco", "voc"]
)
@given(text=st.lists(st.sampled_from(PIECES), max_size=30).map("".join))
def test_no_text_crashes_a_reader(tmp_path, name, text):
    path = tmp_path / "any.txt"
    path.write_text(text, encoding="utf-8")
    try:
        if name == "classes":
            assert read_class_list(TextFile(path)).names
        else:
            reader = open_reader(path, ReadOptions(tmp_path), name)[1]
            assert all(entry.name for entry in reader.entries())
    except UserError as error:
        assert "any.txt" in str(error)
