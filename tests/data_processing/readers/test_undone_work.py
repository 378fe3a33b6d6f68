import json

import pytest

SIX = [f"p{number}.jpg" for number in range(1, 7)]
DONE = {"p1.jpg": {"fern": 1}, "p2.jpg": {"moss": 1}, "p3.jpg": {}, "p4.jpg": {"fern": 1}}
TASKS = [
    {"image": name, "id": at}
    | ({"annotator": 1, "annotation_id": at} if name in DONE else {})
    | ({"choice": next(iter(DONE[name]))} if DONE.get(name) else {})
    for at, name in enumerate(SIX, 1)
]


def delimited(mark):
    titles = ["annotation_id", "annotator", "choice", "id", "image"]
    rows = [titles, *([str(task.get(title, "")) for title in titles] for task in TASKS)]
    return "\n".join(map(mark.join, rows))


def coco(tags):
    return {
        "images": [{"id": at, "file_name": f"p{at}.jpg"} for at in range(1, len(tags) + 1)],
        "categories": [{"id": 1, "name": "fern"}],
        "annotations": [{"image_id": at, "category_id": 1} for at, n in enumerate(tags, 1) if n],
    }


def cvat(tags):
    images = (
        f'<image name="p{at}.jpg">' + '<tag label="fern"/>' * count + "</image>"
        for at, count in enumerate(tags, 1)
    )
    return f"<annotations>{''.join(images)}</annotations>"


@pytest.mark.parametrize(
    "files", [{"a.csv": delimited(",")}, {"a.tsv": delimited("\t")}, {"a.json": TASKS}], ids=list
)
def test_a_task_without_an_annotation_is_left_out_and_an_empty_answer_is_not(read, files):
    found = read(files, images=SIX)
    assert found.labels == DONE
    assert "2 tasks" in found.alerts
    stated = read(files, "--cell_values=missing=no", SIX)
    assert stated.labels == DONE | {"p5.jpg": {}, "p6.jpg": {}}


@pytest.mark.parametrize(("name", "make"), [("a.json", coco), ("a.xml", cvat)])
def test_an_export_that_ends_in_empty_pictures_stops_until_a_flag_decides(read, name, make):
    files = {name: make([1, 1, 1, 1, 0, 0])}
    assert "2 of 6 pictures have no annotation" in (found := read(files, images=SIX)).alerts
    assert not found.labels
    assert sorted(read(files, "--cell_values=missing=unknown", SIX).labels) == SIX[:4]
    assert read(files, "--cell_values=missing=no", SIX).labels["p6.jpg"] == {}


def test_a_few_scattered_empty_pictures_are_counted_and_kept(read):
    tags = [int(at % 15 != 3) for at in range(30)]
    found = read({"a.json": coco(tags)}, images=[f"p{at}.jpg" for at in range(1, 31)])
    assert (len(found.labels), found.alerts) == (30, "")
    assert "2 of 30 pictures have no annotation" in found.said


ANSWERS = [
    *[("p1.jpg", 1, ["fern", "moss"]), ("p2.jpg", 1, ["moss"]), ("p3.jpg", 2, ["reed"])],
    *[("p1.jpg", 2, ["fern"]), ("p2.jpg", 2, ["moss", "reed"]), ("p1.jpg", 3, ["fern"])],
    *[("p4.jpg", 1, ["reed"]), ("p4.jpg", 2, ["reed"])],
]


def as_tasks():
    tasks = {name: {"data": {"image": name}, "annotations": []} for name, _, _ in ANSWERS}
    for name, who, tags in ANSWERS:
        result = [{"from_name": "what", "value": {"choices": tags}}]
        tasks[name]["annotations"].append({"completed_by": who, "result": result})
    return json.dumps(list(tasks.values()))


@pytest.mark.parametrize(
    "content",
    [
        "image,rater,tags\n" + "".join(f"{n},{w},{' '.join(t)}\n" for n, w, t in ANSWERS),
        "image,annotator,label\n" + "".join(f"{n},{w},{t}\n" for n, w, ts in ANSWERS for t in ts),
        as_tasks(),
    ],
    ids=["a row per answer", "a row per tag", "Label Studio"],
)
def test_the_majority_of_annotators_wins_and_a_tie_is_unknown(read, content):
    found = read({"labels": content})
    assert found.labels == {
        "p1.jpg": {"fern": 1},
        "p2.jpg": {"moss": 1, "reed": -1},
        "p3.jpg": {"reed": 1},
        "p4.jpg": {"reed": 1},
    }
    assert "disagree on 2 of the 3 images" in found.said


def test_a_tie_between_the_values_of_a_group_leaves_it_open(read):
    rows = "p1.jpg,1,fern\np1.jpg,2,moss\np2.jpg,1,moss\np3.jpg,1,reed\np4.jpg,2,fern"
    found = read({"a.csv": f"image,annotator,species\n{rows}"})
    assert found.labels["p1.jpg"] == {"fern": -1, "moss": -1, "reed": -1}
