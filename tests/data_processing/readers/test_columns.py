"""What is taken for labels, what is asked, and what is said."""

import json
import shlex

import pytest

TAGS = {"p1": ["fern", "moss"], "p2": ["moss"], "p3": ["reed", "fern"], "p4": ["reed"]}
RIGHT = {f"{name}.jpg": dict.fromkeys(tags, 1) for name, tags in TAGS.items()}


def table(header, row, long=False):
    """`row` is a template of: name, place, tags (with spaces), first and second tag, and flags."""
    lines = [header]
    for place, (name, tags) in enumerate(TAGS.items()):
        flags = ",".join(str(int(tag in tags)) for tag in ("fern", "moss", "reed"))
        for first in tags if long else tags[:1]:
            parts = {"tags": " ".join(tags), "first": first, "second": "".join(tags[1:])}
            parts |= {"split": ["train", "test"][place % 2], "odd": place % 2}
            lines.append(row.format(name=f"{name}.jpg", place=place, flags=flags, **parts))
    return "\n".join(lines).strip()


@pytest.mark.parametrize(
    "text",
    [
        table("image,tags,source,width,notes", "{name},{tags},web,640,so so"),
        table(",image,fern,moss,reed", "{place},{name},{flags}"),
        table("image,fern,moss,reed,num_labels,taken", "{name},{flags},2,01/02/2024"),
        table("image,label 1,label 2", "{name},{first},{second}"),
        table("file,species,date,photographer", "{name},{first},2024-01-02,Ann", long=True),
        table("filename,width,class,xmin,ymin", "{name},640,{first},1,0", long=True),
        table("id,image_url,tags", "7{place},https://host.example/{name}?w=3,{tags}"),
        table("Bild;Schlagwörter", "{name};{tags}"),
        table("Image Name tags", "{name} {tags}"),
        table("", "{first} {name}", long=True),
        table("", "{name},{tags},2024-01-02 09:10:00"),
        table("image,tags", '"{name}" , "{tags}" '),
    ],
    ids=lambda text: text.partition("\n")[0],
)
def test_a_clear_table_is_read_quietly(text, read):
    found = read({"labels.txt": text})
    assert (found.labels, found.alerts) == (RIGHT, "")


@pytest.mark.parametrize(
    ("text", "flag"),
    [
        (table("image,tags,colour", "{name},{tags},red"), "--label_columns=tags"),
        (table("image,a,b", "{name},{first},{second}"), "--label_columns=a,b"),
        (
            table("image,main_label,more_labels", "{name},{first},{second}"),
            "--label_columns=main_label,more_labels",
        ),
        (
            table("image,fern,moss,reed,n_boxes", "{name},{flags},{odd}"),
            "--label_columns=fern,moss,reed",
        ),
        (table("image,fern,moss,reed,fold", "{name},{flags},{odd}"), "--split_column=none"),
        (table("image,tags,set", "{name},{tags},{split}"), "--split_column=set"),
        (table("", "{name},{tags},{split}"), "--split_column=3"),
        (table("image,label", "{name},{tags}"), "--tag_separator=space"),
        (table("image,tags", "{name},{tags}").replace(" ", "/"), "--tag_separator=/"),
        (table("image,tags", "{name},{tags}").replace(" ", " & "), "--tag_separator=' & '"),
        (
            table("image,a,b", "{name},{first},{second}")
            .replace("a,b", "tag1,tag2")
            .replace(",\n", ",NaN\n"),
            "--cell_values=nan=no",
        ),
        (
            table("image,label,score", "{name},{first},1", long=True) + "\np4.jpg,fern,0",
            "--value_column=score",
        ),
        (
            table("image,label,ok", "{name},{first},yes", long=True) + "\np4.jpg,fern,no",
            "--value_column=ok",
        ),
        (table("image,tags,score", "{name},{tags},0.{place}1"), "--value_column=none"),
        (table("", "{name} 1{place} 20 30 40 {first}", long=True), "--label_columns=6"),
    ],
    ids=lambda value: value.partition("\n")[0],
)
def test_a_doubt_names_the_flag_that_settles_it(text, flag, read):
    assert flag in read({"labels.txt": text}).alerts
    settled = read({"labels.txt": text}, flag)
    assert (settled.labels, settled.alerts) == (RIGHT, "")


@pytest.mark.parametrize("title", ["split", "count", "source", "shot"])
def test_a_split_count_source_or_date_never_becomes_a_class(title, read):
    cell = {"split": "{split}", "count": "1{place}", "source": "web", "shot": "2024-01-02"}[title]
    found = read({"labels.csv": table(f"image,{title}", "{name}," + cell)})
    assert f"no column of labels, only {title}" in found.alerts


def test_a_class_may_have_the_name_of_a_split_or_a_fact(read):
    found = read({"labels.csv": "image,train,date,Scottish Fold\np1.jpg,1,0,0\np2.jpg,0,1,1\n"})
    assert found.labels == {"p1.jpg": {"train": 1}, "p2.jpg": {"date": 1, "Scottish Fold": 1}}
    assert not found.alerts


@pytest.mark.parametrize("title", ["Id", "landmark_id", "pose", "name"])
def test_the_only_other_column_holds_the_labels_whatever_its_title(title, read):
    found = read({"labels.csv": f"image,{title}\np1.jpg,w_7\np2.jpg,w_7\n"})
    assert found.labels == {"p1.jpg": {"w_7": 1}, "p2.jpg": {"w_7": 1}}
    assert f"--label_columns={title} keeps it so" in found.alerts


def test_names_of_several_words_are_not_split_silently(read):
    text = "image,tags\np1.jpg,polar bear\np2.jpg,cat\n"
    assert "--tag_separator=none" in read({"labels.csv": text}).alerts
    assert read({"labels.csv": text}, "--tag_separator=none").labels["p1.jpg"] == {"polar bear": 1}


@pytest.mark.parametrize(
    "cell", ["fern:0.5 moss", "fern=50%;moss", "fern (0.5), moss (1)", "fern:0,5 moss:1"]
)
def test_confidences_follow_their_names(cell, read):
    found = read({"labels.tsv": f"image\ttags\np1.jpg\t{cell}\n"})
    assert found.labels == {"p1.jpg": {"fern": 0.5, "moss": 1}}


@pytest.mark.parametrize("columns", ["3-5", "3-", "FERN,4,reed"])
def test_label_columns_go_by_title_position_and_range(columns, read):
    text = table("image,other,fern,moss,reed", "{name},{odd},{flags}")
    assert read({"labels.csv": text}, f"--label_columns={columns}").labels == RIGHT


def test_values_may_be_a_list_beside_the_list_of_tags(read):
    row = {"image": "p1.jpg", "found": [{"what": "fern", "p": 0.5}, {"what": "moss", "p": 0}]}
    found = read({"a.jsonl": row}, "--label_columns=found.what --value_column=found.p")
    assert found.labels == {"p1.jpg": {"fern": 0.5}}


def test_a_class_without_a_column_follows_its_children(read):
    files = {
        "a.csv": "image,fern\np1.jpg,1\np2.jpg,0",
        "c.tsv": "0\ta\t-1\tplant\n1\tb\t0\tfern\n2\tc\t-1\trock",
    }
    found = read(files, "--classes=c.tsv --expand_hierarchy").labels
    assert found == {"p1.jpg": {"plant": 1, "fern": 1, "rock": -1}, "p2.jpg": {"rock": -1}}


def test_flags_go_by_place_and_numbers_by_id(read):
    classes = {"c.csv": "id,name\n1,fern\n2,moss\n3,reed"}
    assert read({"a.csv": table("", "{name},{flags}")} | classes, "--classes=c.csv").labels == RIGHT
    assert read({"a.txt": "p1.jpg 3"} | classes, "--classes=c.csv").labels == {
        "p1.jpg": {"reed": 1}
    }
    assert "whose ids begin at 1" in read({"a.txt": "p1.jpg 0"} | classes, "--classes=c.csv").alerts


def test_a_stated_image_column_holds_for_a_table_of_numbers(read):
    files = {"a.lst": "5\t1\t0\t0\t007\n6\t0\t1\t1\t008", "c.txt": "fern\nmoss\nreed"}
    found = read(files, "--classes=c.txt --image_column=5", ["007.jpg", "008.jpg"])
    assert found.labels == {"007.jpg": {"fern": 1}, "008.jpg": {"moss": 1, "reed": 1}}


def test_a_tag_named_like_a_title_makes_no_header(read):
    found = read({"a.csv": "sub\\x,cat\nsub\\y,photo"}, images=["sub/x.jpg", "sub/y.jpg"])
    assert found.labels == {"x.jpg": {"cat": 1}, "y.jpg": {"photo": 1}}


def test_a_field_that_comes_late_is_pointed_out_and_can_be_chosen(read):
    rows = [{"image": "p1.jpg", "fern": 1}] * 1000 + [{"image": "p2.jpg", "fern": 0, "moss": 1}]
    files = {"a.jsonl": "\n".join(map(json.dumps, rows))}
    assert "line 1001: the field 'moss' is new here" in read(files).alerts
    assert read(files, "--label_columns=fern,moss").labels["p2.jpg"] == {"moss": 1}


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--label_columns=tag", "no column 'tag' for --label_columns; its columns: image, tags"),
        ("--label_columns=9", "no column '9'"),
        ("--label_columns=image", "names the images"),
        ("--cell_values=x", "'x' must be a cell, `=`"),
        ("--cell_values=x=maybe", "'x=maybe' must be"),
        ("--split_column=tags", "no column of labels"),
    ],
)
def test_a_flag_that_does_not_fit_is_refused(flag, cause, read):
    assert cause in read({"labels.csv": table("image,tags", "{name},{tags}")}, flag).alerts


def test_a_suggested_flag_keeps_a_title_as_text(read):
    title = "$(touch x); it's"
    alerts = read({"labels.csv": table(f"image,tags,{title}", "{name},{tags},red")}).alerts
    suggested = alerts.partition("labels. ")[2].partition(" reads all")[0]
    assert shlex.split(suggested) == [f"--label_columns=tags,{title}"]


def test_a_dry_run_says_what_was_understood_and_writes_nothing(read):
    rows = [f"p{n % 4 + 1}.jpg,t{n % 11} all,{n}" for n in range(44)] + ["gone.jpg,rare,1"]
    found = read({"labels.csv": "\n".join(["image,tags,width", *rows])}, "--dry_run")
    assert found.splits == {}
    assert found.said.splitlines()[1:] == [
        "columns: image: image; tags: tags; tags are split at ' '",
        "ignored: width (--label_columns chooses the labels)",
        "5 images and 13 classes",
        "most frequent tags: 'all' 4, 't0' 4, 't1' 4, 't10' 4, 't2' 4",
        "least frequent tags: 't6' 4, 't7' 4, 't8' 4, 't9' 4, 'rare' 1",
        "example: labels.csv, line 2: 'p1.jpg' has 't0', 'all'",
        "no file for 1 of 45 rows, such as labels.csv, line 46: 'gone.jpg'",
    ]


@pytest.mark.parametrize(("yes", "blank"), [("1", ""), ("1.0", "NaN"), ("TRUE", "")])
def test_among_ones_alone_a_blank_is_no(yes, blank, read):
    found = read(
        {"a.csv": f"image,cat,dog\np1,{yes},{blank}\np2,{blank},{yes}\np3,{blank},{blank}"}
    )
    assert found.labels == {"p1.jpg": {"cat": 1}, "p2.jpg": {"dog": 1}, "p3.jpg": {}}
    assert not found.alerts


def test_beside_blanks_a_typed_cell_stays_unknown(read):
    found = read({"a.csv": "image,cat,dog\np1,1,n/a\np2,,1"})
    assert found.labels == {"p1.jpg": {"cat": 1, "dog": -1}, "p2.jpg": {"dog": 1}}


def test_one_zero_far_down_makes_the_blanks_unknown(read):
    found = read({"a.csv": "image,cat,dog\n" + "p1,1,\n" * 1200 + "p2,0,1"})
    assert found.labels == {"p1.jpg": {"cat": 1, "dog": -1}, "p2.jpg": {"dog": 1}}
