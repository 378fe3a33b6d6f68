"""Random label sets, written in every form and spelling, are read back the same."""

import csv
import io
import json
import random
import shlex
from dataclasses import dataclass
from xml.sax.saxutils import escape, quoteattr

import openpyxl
import pyarrow.parquet
import pytest

TAGS = ["fern", "tall grass", "forêt", "train", "photo", "R&B", "it's", "date", "x_ray", "no"]
STEMS = ["p{}", "IMG {}", "sub/é{}", "00{}"]


@dataclass
class Sample:
    random: random.Random
    classes: list
    tags: dict  # By the image's name, without its ending.

    def rows(self):
        """With each name in one of its spellings."""
        spell = self.random.choice(["{}.jpg", "{}", "/old/{}.jpg", "s3://b/{}.png"]).format
        slash = self.random.choice("//\\")
        return [(spell(stem).replace("sub/", f"sub{slash}"), t) for stem, t in self.tags.items()]

    def long_rows(self):
        return [(name, c, int(c in tags)) for name, tags in self.rows() for c in self.classes]

    def flags(self, tags, yes=1, no=0):
        return [yes if name in tags else no for name in self.classes]

    def indices(self, tags):
        return [self.classes.index(tag) for tag in tags]

    def text(self, text):
        text = text.replace("\n", self.random.choice(["\n", "\r\n", "\r\n\r\n"]))
        return text.encode(self.random.choice(["utf-8", "utf-8-sig", "utf-16"]))

    def json(self, content):
        options = {
            "indent": self.random.choice([None, 1]),
            "ensure_ascii": self.random.random() < 0.5,
        }
        return self.text(json.dumps(content, **options))

    def delimited(self, rows):
        stream, choice = io.StringIO(), self.random.choice
        dialect = {
            "delimiter": choice(",;\t"),
            "quoting": choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
        }
        csv.writer(stream, lineterminator="\n", **dialect).writerows(rows)
        return self.text(stream.getvalue())

    def table(self, header, rows, flags=""):
        """In one of the containers, perhaps with a title and a column of facts."""
        kind = self.random.choice(["csv", "csv", "xlsx", "json", "jsonl", "parquet"])
        if self.random.random() < 0.5:
            header, rows = ["taken", *header], [["2024-03-05 09:10", *row] for row in rows]
        objects = [dict(zip(header, row, strict=True)) for row in rows]
        lines = [["My photos"], []] * self.random.randint(0, 1) + [header, *rows]
        buffer = io.BytesIO()
        if kind == "xlsx":
            book = openpyxl.Workbook()
            for line in lines:
                book.active.append(line)
            book.save(buffer)
        elif kind == "parquet":
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(objects), buffer)
        elif kind == "jsonl":
            buffer.write(self.text("\n".join(map(json.dumps, objects))))
        else:
            buffer.write(self.delimited(lines) if kind == "csv" else self.json(objects))
        return {f"labels.{kind}": buffer.getvalue()}, flags

    def with_classes(self, files, flags=""):
        name, content = self.random.choice(
            [
                ("classes.txt", self.text("\n".join(self.classes))),
                ("classes.csv", self.delimited([("id", "name"), *enumerate(self.classes)])),
                ("classes.json", self.json(self.classes)),
                ("classes.yaml", self.text("names:\n" + "".join(f"- {c}\n" for c in self.classes))),
            ]
        )
        return files | {name: content}, f"{flags} --classes={name}"

    def per_image(self, folder, ending, write):
        files = {f"{folder}/{stem}{ending}": write(stem, tags) for stem, tags in self.tags.items()}
        return files, f"--labels={folder}"


FORMS = []


def form(function):
    FORMS.append(function)
    return function


@form
def separated_tags(s):
    mark = s.random.choice(["|", ";", ", ", "#"])
    rows = [(name, mark.join(tags)) for name, tags in s.rows()]
    return s.table(["Image", "Tags"], rows, shlex.quote(f"--tag_separator={mark.strip()}"))


@form
def written_out_lists(s):
    spell = s.random.choice(
        [repr, json.dumps, lambda t: repr(tuple(t)), lambda t: repr(set(t))]
        + [lambda t: json.dumps({"choices": t}), lambda t: repr(dict.fromkeys(t, 1.0))]
    )
    return s.table(["file_name", "labels"], [(name, spell(tags)) for name, tags in s.rows()])


@form
def named_pairs(s):
    rows = [(n, ";".join(f"{c}:{int(c in tags)}" for c in s.classes)) for n, tags in s.rows()]
    return s.table(["image", "tags"], rows, "--tag_separator=';'")


@form
def class_columns(s):
    yes, no, flags = s.random.choice(
        [(1, 0, ""), (True, False, ""), ("Yes", "No", ""), ("x", "", "")]
        + [(1, -1, "--cell_values=-1=no"), ("seen", "", "--cell_values=seen=yes,blank=no")]
    )
    rows = [[name, *s.flags(tags, yes, no)] for name, tags in s.rows()]
    return s.table(["filename", *s.classes], rows, flags)


@form
def numbered_columns(s):
    rows = [[name, *[*tags, "", "", ""][:3]] for name, tags in s.rows()]
    return s.table(["path", "label1", "label2", "label3"], rows)


@form
def long_table(s):
    return s.table(["image", "class_name", "score"], s.long_rows(), "--value_column=score")


@form
def open_images(s):
    return s.table(["ImageID", "LabelName", "Confidence"], s.long_rows())


@form
def vectors(s):
    spell = s.random.choice([repr, lambda flags: " ".join(map(str, flags))])
    rows = [(name, spell(s.flags(tags))) for name, tags in s.rows()]
    return s.with_classes(*s.table(["image", "target"], rows))


@form
def tags_without_header(s):
    return {"labels.csv": s.delimited([name, *tags] for name, tags in s.rows())}, ""


@form
def flags_without_header(s):
    rows = [[place, *s.flags(tags), name] for place, (name, tags) in enumerate(s.rows())]
    return s.with_classes({"a.lst": s.delimited(rows)}, f"--image_column={len(rows[0])}")


@form
def index_list(s):
    gap, value = s.random.choice(" \t"), s.random.choice(["", ":1", ":1.0"])
    rows = ([f"{stem}.jpg", *(f"{i}{value}" for i in s.indices(t))] for stem, t in s.tags.items())
    return s.with_classes({"list.txt": s.text("\n".join(map(gap.join, rows)))})


@form
def json_shapes(s):
    rows = s.rows()
    indexed = [{"img_path": name, "gt_label": s.indices(tags)} for name, tags in rows]
    content = s.random.choice(
        [
            dict(rows),
            rows,
            {name: {"tags": tags, "width": 8} for name, tags in rows},
            {"metainfo": {"classes": s.classes}, "data_list": indexed},
            {"image": [name for name, _ in rows], "labels": [tags for _, tags in rows]},
            [{"image": name, "objects": {"category": tags}} for name, tags in rows],
            [{"image": name, "objects": [{"label": t} for t in tags]} for name, tags in rows],
        ]
    )
    return {"labels.json": s.json(content)}, ""


@form
def coco(s):
    rows = list(enumerate(s.rows()))
    content = {
        "images": [{"id": n, "file_name": name} for n, (name, _) in rows],
        "annotations": [
            {"image_id": n, "category_id": 3 * i} for n, (_, t) in rows for i in s.indices(t)
        ],
        "categories": [{"id": 3 * i, "name": name} for i, name in enumerate(s.classes)],
    }
    return {"coco.json": s.json(content)}, ""


@form
def label_studio(s):
    key = s.random.choice(["choices", "rectanglelabels", "taxonomy"])

    def task(name, tags):
        value = {key: [["all", tag] for tag in tags] if key == "taxonomy" else tags}
        skipped = {"was_cancelled": True, "result": [{"value": {"choices": ["wrong"]}}]}
        done = {"result": [{"from_name": "kind", "value": value}]}
        return {"data": {"image": name}, "annotations": [skipped, done], "predictions": [skipped]}

    return {"export.json": s.json([task(*row) for row in s.rows()])}, ""


@form
def cvat(s):
    shape = s.random.choice(["tag", "box", "polygon"])
    images = (
        f"<image name={quoteattr(name)}>\n"
        + "".join(f"<{shape} label={quoteattr(tag)}/>" for tag in tags)
        + "</image>"
        for name, tags in s.rows()
    )
    return {"a.xml": s.text(f"<annotations>{''.join(images)}</annotations>")}, ""


@form
def voc(s):
    def write(stem, tags):
        objects = "".join(f"<object><name>{escape(tag)}</name></object>\n" for tag in tags)
        name = s.random.choice([f"{stem.rpartition('/')[2]}.jpg", "renamed.jpg", ""])
        return s.text(f"<annotation><filename>{name}</filename>{objects}</annotation>")

    return s.per_image("xml", ".xml", write)


@form
def voc_image_sets(s):
    def lines(tag):
        return "".join(f"{stem} {1 if tag in t else -1:2}\n" for stem, t in s.tags.items())

    return {f"Main/{tag}_train.txt": s.text(lines(tag)) for tag in s.classes}, "--labels=Main"


@form
def labelme(s):
    def write(stem, tags):
        flags = {name: name in tags[:1] for name in s.classes}
        shapes = [{"label": tag} for tag in tags[1:]]
        return s.json({"flags": flags, "shapes": shapes, "imagePath": f"..\\images\\{stem}.jpg"})

    return s.per_image("json", ".json", write)


@form
def yolo(s):
    def write(_, tags):
        return s.text("".join(f"{index} 0.5 0.5 0.25 1\n" for index in s.indices(tags)))

    return s.with_classes(*s.per_image("labels", ".txt", write))


@form
def captions(s):
    mark, ending = s.random.choice([", ", "\n"]), s.random.choice([".txt", ".jpg.txt", ".caption"])
    return s.per_image("images", ending, lambda _, tags: s.text(mark.join(tags)))


@form
def json_beside(s):
    wrap = s.random.choice([list, lambda tags: {"width": 8, "tags": tags}])
    return s.per_image("images", ".json", lambda _, tags: s.json(wrap(tags)))


@pytest.mark.parametrize("write", FORMS, ids=lambda function: function.__name__)
def test_labels_come_back(write, read):
    for seed in range(12):
        chance = random.Random(f"{write.__name__} {seed}")
        classes, stem = chance.sample(TAGS, 4), chance.choice(STEMS)
        tags = {stem.format(n): chance.sample(classes, chance.randint(0, 3)) for n in range(1, 7)}
        tags[stem.format(7)] = classes[:3]
        found = read(*write(Sample(chance, classes, tags)), [f"{name}.jpg" for name in tags])
        expected = {f"{name}.jpg": dict.fromkeys(own, 1) for name, own in tags.items()}
        assert found.splits == {"train": expected}, (seed, found.said)
