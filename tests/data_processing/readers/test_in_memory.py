"""A table or a mapping in Python is read as its file is."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from polytag import UserError
from polytag.api.arguments import as_given
from polytag.data_processing.sources.annotations import Annotations
from polytag.data_processing.sources.labelled_photos import read_photos
from polytag.settings.commands import EVALUATE
from tests.helpers import coloured_images

NAMES = ["0.png", "1.png", "2.png"]
TAGS = [["sea lion", "sky"], ["sky"], []]
EXPECTED = [{"sea lion": 1, "sky": 1}, {"sky": 1}, {}]
PIXELS = coloured_images(3)[0]


@pytest.fixture(autouse=True)
def _photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, pixels in zip(NAMES, PIXELS, strict=True):
        Image.fromarray(pixels).save(name)


def read(labels, images=None, **flags):
    """Returns the labels that are not 0, for each of PIXELS that was read."""
    annotations = as_given(EVALUATE, labels, images, model_dir="m", **flags)[Annotations]
    (split,) = read_photos(annotations, None).values()
    found = {}
    for record in split.read():
        pixels = np.array(Image.open(io.BytesIO(record.image)))
        (place,) = [at for at, each in enumerate(PIXELS) if np.array_equal(each, pixels)]
        values = zip(split.manifest.classes, record.dense(split.class_num).tolist(), strict=True)
        found[place] = {name: value for name, value in values if value}
    return [found[place] for place in sorted(found)]


def contents():
    return [Path(name).read_bytes() for name in NAMES]


def pictures():
    return list(map(Image.fromarray, PIXELS))


FORMS = {
    "pandas": lambda: [pd.DataFrame({"image": NAMES, "tags": TAGS})],
    "pandas, filtered": lambda: [pd.DataFrame({"image": NAMES, "tags": TAGS}, index=[7, 3, 9])],
    "pandas, by index": lambda: [pd.DataFrame({"tags": TAGS}, index=NAMES)],
    "pandas, named index": lambda: [pd.DataFrame({"file": NAMES, "tags": TAGS}).set_index("file")],
    "pandas, objects": lambda: [
        pd.DataFrame({"path": map(Path, NAMES), "tags": [set(TAGS[0]), np.array(TAGS[1]), np.nan]})
    ],
    "pandas, PIL": lambda: [pd.DataFrame({"tags": TAGS, "x": pd.Series(pictures(), dtype=object)})],
    "pandas, a column": lambda: [pd.Series(TAGS, index=NAMES)],
    "pandas, two columns": lambda: [pd.Series(TAGS, [2, 1, 0]), pd.Series(NAMES, [2, 1, 0])],
    "pandas, booleans": lambda: [
        pd.DataFrame({"image": NAMES, "sea lion": [True, False, False], "sky": [1.0, 1.0, 0.0]})
    ],
    "polars": lambda: [pl.DataFrame({"image": NAMES, "tags": TAGS})],
    "polars, lazy": lambda: [pl.LazyFrame({"image": contents(), "tags": TAGS})],
    "polars, PIL": lambda: [
        pl.DataFrame({"tags": TAGS, "image": pl.Series(pictures(), dtype=pl.Object)})
    ],
    "arrow": lambda: [pa.table({"image": NAMES, "tags": TAGS})],
    "arrow, a stream": lambda: [pa.table({"image": NAMES, "tags": TAGS}).to_reader()],
    "arrow, two columns": lambda: [pa.chunked_array([TAGS]), pa.array(contents())],
    "arrow, stored images": lambda: [
        pa.table({"image": [{"bytes": each, "path": "a.png"} for each in contents()], "tags": TAGS})
    ],
    "arrow, stored paths": lambda: [
        pa.table({"image": [{"bytes": None, "path": name} for name in NAMES], "tags": TAGS})
    ],
    "mapping": lambda: [dict(zip(NAMES, TAGS, strict=True))],
    "mapping of paths": lambda: [{Path(n).absolute(): t for n, t in zip(NAMES, TAGS, strict=True)}],
    "mapping of bytes": lambda: [dict(zip(contents(), TAGS, strict=True))],
    "mapping of columns": lambda: [{"image": pictures(), "tags": TAGS}],
    "lists": lambda: [TAGS, (Image.open(name) for name in NAMES)],
    "arrays": lambda: [TAGS, PIXELS],
    "a table beside images": lambda: [pd.DataFrame({"id": [5, 6, 7], "tags": TAGS}), pictures()],
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_images_and_labels(form):
    assert read(*FORMS[form]()) == EXPECTED


@pytest.mark.parametrize("reader", [pd.read_csv, pl.read_csv])
@pytest.mark.parametrize(
    "text",
    [
        "image,tags\n0.png,sea sky\n1.png,sky\n2.png,",
        "image,label\n0.png,sea lion\n1.png,sky\n2.png,sea lion",
        "image,tags\n0.png,sea sky\n,\n1.png,sky\n\n",
        "file,sea,sky,width\n0,1,-1,24\n1,0.5,1,24\n2,0,0,24",
        "image,tags\n0.png,\"['sea', 'sky']\"\n1.png,['sky']\n2.png,[]",
        "image,tag\n0.png,sea\n0.png,sky\n1.png,sky",
        "name,tags,model_note\n0.png,sea; sky,\n1.png,,sea 0.9\n2.png,-,",
    ],
)
def test_a_frame_is_read_as_the_file_that_it_came_from(reader, text):
    Path("labels.csv").write_text(text)
    assert read(reader("labels.csv")) == read("labels.csv", ".")


@given(st.lists(st.sets(st.sampled_from(["a b", "c,d", "é", "=1", "x"])), min_size=3, max_size=3))
def test_lists_of_tags_come_through_unchanged(tags):
    frame = pd.DataFrame({"image": NAMES, "tags": [[*each, "all"] for each in tags]})
    assert read(frame) == [dict.fromkeys([*each, "all"], 1) for each in tags]


def test_class_labels_of_hugging_face_get_their_names():
    feature = {"_type": "List", "feature": {"_type": "ClassLabel", "names": ["sea lion", "sky"]}}
    about = {"huggingface": json.dumps({"info": {"features": {"labels": feature}}})}
    assert (
        read(pa.table({"image": contents(), "labels": [[0, 1], [1], []]}, metadata=about))
        == EXPECTED
    )


def test_a_row_that_is_left_out_takes_its_image_with_it():
    sheet = {"name": pictures(), "tags": ["", "sky", "-"], "model_note": [""] * 3}
    assert read(sheet) == EXPECTED[1:]


def test_flags_take_lists():
    frame = pd.DataFrame({"image": NAMES, "a": [1, 0, 0], "b": [0, 1, 0], "c": [1, 1, 1]})
    assert read(frame, label_columns=["a", "b"]) == [{"a": 1}, {"b": 1}, {}]
    assert read([[0, 1], [1], []], NAMES, classes=["sea lion", "sky"]) == EXPECTED


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (lambda: [TAGS, NAMES[:2]], "2 images, but labels for 3"),
        (lambda: [TAGS], "labels cannot be"),
        (lambda: [7], "labels cannot be 7"),
        (lambda: ["labels.csv", NAMES], "images must be a folder"),
        (lambda: [{"image": NAMES, "tags": TAGS[:2]}], "differ in length"),
        (lambda: [pd.DataFrame([["0.png", 1, 0]], columns=["image", "a", "a"])], "named 'a'"),
        (lambda: [pd.DataFrame({"image": [], "tags": []})], "lists no images"),
        (lambda: [{}], "lists no images"),
        (lambda: [pd.DataFrame({"image": [None, "1.png"], "tags": ["a", "b"]})], "row 0: "),
        (lambda: [TAGS, [*pictures()[:2], 5]], "row 2: a int"),
        (lambda: [TAGS, [*contents()[:2], None]], "1 of 3 images were rejected"),
    ],
)
def test_bad_input_is_named(arguments, cause):
    with pytest.raises(UserError, match=cause):
        read(*arguments())
