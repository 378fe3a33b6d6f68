import hashlib

import pytest
from PIL import Image

from tests.awkward import raw_file
from tests.helpers import encoded, xmp_of

RAWS = ["images/cat/red.dng", "images/dog/tan.dng"]


def photo(name, *keywords):
    picture = Image.frombytes("RGB", (8, 8), hashlib.sha256(name.encode()).digest() * 6)
    return encoded(picture, "JPEG", xmp=xmp_of(subject=keywords) if keywords else b"")


def library(folders, every=2):
    """Every so many photos have the keyword `fern`."""
    names = [f"images/{folder}/{at}-{n}.jpg" for at, folder in enumerate(folders) for n in range(8)]
    return {name: photo(name, *["fern"] * (at % every == 0)) for at, name in enumerate(names)}


def test_a_library_gives_each_photo_with_keywords_once_and_passes_over_the_rest(read):
    raw = raw_file(Image.new("RGB", (32, 24), "red"))
    files = {
        "2019/Holiday/a.jpg": photo("a", "fern", "dog"),
        "2019/Holiday/a.jpg.xmp": xmp_of(TagsList=["Places/Bog"], subject=["Bog"]),
        "2019/Holiday/b.JPG": photo("b"),
        "2019/Holiday/b.DNG": raw,
        "2019/Holiday/b.xmp": xmp_of(hierarchicalSubject=["Animals|Dog"]),
        "2019/Holiday/b.MOV": b"\0\0\0\x18ftypqt  ",
        "2019/Holiday/b.AAE": b"<plist/>",
        "2019/Holiday/thumbs/a.jpg": photo("thumb", "fern"),
        "2020/c.dng": raw,
        "2020/c.dng.xmp": xmp_of(subject=["Fern"]).decode().encode("utf-16"),
        "2020/d.jpg": photo("d"),
        "2020/d.jpg.xmp": b"<cut",
        "2020/e.nef": b"no preview",
        "2020/e.xmp": xmp_of(subject=["moss"]),
        "2020/f.jpg": photo("f", "fern"),
        "2020/notes.txt": "a walk",
    }
    found = read({f"images/{name}": data for name, data in files.items()}, "--labels=", [])
    assert found.labels == {
        "a.jpg": {"fern": 1, "Animals": 1, "Dog": 1, "Places": 1, "Bog": 1},
        "b.JPG": {"Animals": 1, "Dog": 1},
        "c.dng": {"fern": 1},
        "f.jpg": {"fern": 1},
    }
    assert "4 of 6 photos have keywords" in found.said
    assert "d.jpg.xmp is passed over" in found.alerts


@pytest.mark.parametrize(
    "folders", [[""], ["Photos"], ["2019", "2020"], ["2019-07 Rome", "2019-08-02 Oslo"]], ids=str
)
def test_folders_that_are_no_classes_leave_the_keywords(read, folders):
    found = read(library(folders) | {"images/todo.txt": "print these"}, "--labels=", [])
    assert list(found.labels.values()) == [{"fern": 1}] * 4 * len(folders)


def test_where_folders_and_keywords_are_both_plausible_a_flag_decides(read):
    files = library(["Rome", "Oslo"])
    assert not read(files, "--labels=", []).labels
    assert read(files, "--labels= --format=xmp", []).labels["0-0.jpg"] == {"fern": 1}
    assert read(files, "--labels= --format=folders", []).labels["0-0.jpg"] == {"Rome": 1}


def test_class_folders_stay_classes_though_a_picture_came_with_keywords(read):
    found = read(library(["cat", "dog"], every=16), "--labels=", [])
    assert found.labels["0-0.jpg"] == {"cat": 1}


def test_in_class_folders_a_raw_file_beside_its_jpeg_counts_once(read):
    files = {name: raw_file(Image.new("RGB", (8, 8), name[-7:-4])) for name in RAWS}
    found = read(files, "--labels=", ["cat/red.jpg"])
    assert found.labels == {"red.jpg": {"cat": 1}, "tan.dng": {"dog": 1}}


def test_two_keywords_with_one_last_name_stay_apart(read):
    paths = {"p1": "plant|other", "p2": "rock|other"}
    files = {
        f"apart/{name}.xmp": xmp_of(hierarchicalSubject=[path]) for name, path in paths.items()
    }
    assert read(files, "--labels=apart").labels == {
        "p1.jpg": {"plant": 1, "plant/other": 1},
        "p2.jpg": {"rock": 1, "rock/other": 1},
    }
