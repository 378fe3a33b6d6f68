"""Other files of the kinds in `cases`. Each gives the same labels, without a flag or a warning."""

import csv
import io
import json

import pytest

TAGS = {"p1.jpg": ["fern", "moss"], "p2.jpg": ["moss"], "p3.jpg": ["reed"], "p4.jpg": ["fern"]}
EXPECTED = {name: dict.fromkeys(tags, 1) for name, tags in TAGS.items()}
NAMES = ["fern", "moss", "reed"]
BOX = {"name": "rect", "x": 1, "y": 1, "width": 3, "height": 4}


def rows(make):
    return [make(name, tags) for name, tags in TAGS.items()]


def lines(objects):
    return "\n".join(map(json.dumps, objects))


def numbers(tags):
    return list(map(NAMES.index, tags))


def as_csv(*cells):
    csv.writer(text := io.StringIO()).writerows(cells)
    return text.getvalue()


def via(name, tags):
    regions = [{"shape_attributes": BOX, "region_attributes": {"plant": tag}} for tag in tags]
    return f"{name}700", {"filename": name, "size": 700, "regions": regions, "file_attributes": {}}


def via_ticked(name, tags):
    ticked = json.dumps({"plants": dict.fromkeys(tags, True)})
    return name, 700, ticked, 0, 0, "{}", "{}"


def fiftyone(name, tags):
    found = [{"_cls": "Classification", "tags": [], "label": tag} for tag in tags]
    truth = {"_cls": "Classifications", "classifications": found}
    return {"_id": {"$oid": name[:2]}, "filepath": name, "tags": [], "ground_truth": truth}


def labelbox(name, tags):
    objects = [{"name": tag, "bounding_box": {"top": 1.5, "left": 2.5}} for tag in tags]
    labels = [{"label_kind": "Default", "id": name[:2], "annotations": {"objects": objects}}]
    return {"data_row": {"external_id": name}, "projects": {"x1": {"labels": labels}}}


def sagemaker(name, tags):
    boxes = [{"class_id": number, "top": 1, "left": 2} for number in numbers(tags)]
    about = {"class-map": dict(zip(map(str, numbers(tags)), tags, strict=True))}
    return {
        "source-ref": f"s3://made-up/{name}",
        "bog": {"annotations": boxes},
        "bog-metadata": about,
    }


VIA_TITLES = (
    *("filename", "file_size", "file_attributes", "region_count", "region_id"),
    *("region_shape_attributes", "region_attributes"),
)
FILES = {
    "VIA": {"a.json": dict(rows(via))},
    "VIA's project": {
        "a.json": {"_via_settings": {"ui": {}}, "_via_img_metadata": dict(rows(via))}
    },
    "VIA's check boxes": {"a.csv": as_csv(VIA_TITLES, *rows(via_ticked))},
    "FiftyOne's samples": {"a.json": {"samples": rows(fiftyone)}},
    "FiftyOne's labels": {
        "a.json": {
            "classes": NAMES,
            "labels": dict(rows(lambda n, t: (n[:2], [{"label": at} for at in numbers(t)]))),
        }
    },
    "Labelbox's objects": {"a.ndjson": lines(rows(labelbox))},
    "SageMaker's boxes": {"a.manifest": lines(rows(sagemaker))},
    "KITTI": dict(
        rows(lambda n, t: (f"l/{n[:2]}.txt", "".join(f"{tag} 0.0 0 -1.5 6.1 1.7\n" for tag in t)))
    ),
    "DOTA with a header": dict(
        rows(
            lambda n, t: (
                f"l/{n[:2]}.txt",
                "gsd:0.1\n" + "".join(f"1.0 0.0 5.0 0.0 5.0 3.0 1.0 3.0 {tag} 0\n" for tag in t),
            )
        )
    ),
    **{
        f"wide {mark}": {"a.csv": as_csv(("image", "tags"), *rows(lambda n, t: (n, mark.join(t))))}  # noqa: B023
        for mark in "，、；"
    },
    "Roboflow's names": {
        "a.json": dict(rows(lambda n, t: (f"{n[:2]}_jpg.rf.{'0a' * 16}.jpg", t))),
    },
    "an upload's prefix": {"a.json": dict(rows(lambda n, t: (f"images/0a1b2c3d__{n}", t)))},
}


@pytest.mark.parametrize("kind", FILES)
def test_export(kind, read):
    found = read(FILES[kind], f"--labels={next(iter(FILES[kind])).partition('/')[0]}")
    assert (found.labels, found.alerts) == (EXPECTED, "")


@pytest.mark.parametrize(
    "rows",
    [
        [*rows(labelbox), labelbox("p5.jpg", []) | {"projects": {"x1": {"labels": []}}}],
        [*rows(sagemaker), {"source-ref": "p5.jpg", "bog-metadata": {"failure-reason": "late"}}],
    ],
    ids=["Labelbox", "SageMaker"],
)
def test_a_row_that_was_never_labelled_is_left_out(rows, read):
    assert read({"a.jsonl": lines(rows)}, images=[*TAGS, "p5.jpg"]).labels == EXPECTED


@pytest.mark.parametrize(("mark", "odd"), [(" ", ":|"), (" ", "a;b"), (",", "|_|"), ("|", ";)")])
def test_one_odd_tag_does_not_choose_the_separator(mark, odd, read):
    lists = [["hat", "scarf"], ["scarf", "boots"], ["boots", "hat"], ["hat"], ["scarf", odd]]
    names = [f"p{number}.jpg" for number in range(5)]
    table = as_csv(("image", "tags"), *zip(names, map(mark.join, lists), strict=True))
    assert read({"a.csv": table}, images=names).labels["p4.jpg"] == {"scarf": 1, odd: 1}


@pytest.mark.parametrize(
    ("listed", "file", "is_found"),
    [
        ("/data/upload/1/0a1b2c3d-bog_1.jpg", "bog (1).jpg", True),
        ("/data/upload/1/bog_x7Kd9Qa.jpg", "bog.jpg", True),
        (f"bog-1-_jpg.rf.{'0a' * 16}.jpg", "bog (1).jpg", True),
        ("20190101-bog.jpg", "bog.jpg", False),
        ("tile_1.jpg", "tile_-1.jpg", False),
    ],
)
def test_only_what_an_upload_does_to_a_name_is_undone(listed, file, is_found, read):
    found = read({"a.csv": f"image,tags\n{listed},fern"}, images=[file])
    assert list(found.labels) == [file] * is_found
