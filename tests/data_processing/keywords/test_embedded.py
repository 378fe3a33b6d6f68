import pillow_heif
import pytest
from PIL import Image

from polytag.data_processing.keywords.embedded import embedded_keywords
from tests.awkward import raw_file
from tests.helpers import exiftool

PICTURE = Image.new("RGB", (64, 64), "green")
FLAT = [("café",), ("R&D <1>",)]
WAYS = {
    "XMP": ("jpg png tif heic webp dng", ["-subject=café", "-subject=R&D <1>"], FLAT),
    "IPTC": ("jpg png tif", ["-iptc:keywords=café", "-iptc:keywords=R&D <1>"], FLAT),
    "Windows": ("jpg png tif heic", ["-xpkeywords=café;R&D <1>"], FLAT),
    "Lightroom": (
        "jpg",
        ["-hierarchicalsubject=Music|AC/DC", "-subject=Music", "-subject=AC/DC", "-subject=a|b"],
        [("Music", "AC/DC"), ("a|b",)],
    ),
    "digiKam": (
        "jpg",
        ["-tagslist=動物/犬", "-tagslist=AC/DC", "-subject=犬", "-subject=AC/DC"],
        [("動物", "犬"), ("AC/DC",)],
    ),
    "darktable": (
        "jpg",
        ["-hierarchicalsubject=darktable|format|jpg", "-subject=jpg", "-subject=fern"],
        [("fern",)],
    ),
    "a guess": ("jpg", ["-tagslist=polytag/fern", "-iptc:keywords=fern", "-subject=fern"], []),
    "spoilt by IPTC": ("jpg", ["-subject=犬", "-iptc:keywords=?"], [("犬",)]),
}


def save(path):
    if path.suffix == ".heic":
        pillow_heif.from_pillow(PICTURE).save(path)
    elif path.suffix == ".dng":
        path.write_bytes(raw_file(PICTURE))
    else:
        PICTURE.save(path)
    return path


@pytest.mark.parametrize("way", WAYS)
def test_keywords_that_exiftool_wrote_are_read(way, tmp_path):
    endings, flags, expected = WAYS[way]
    paths = [save(tmp_path / f"a.{ending}") for ending in endings.split()]
    assert not any(map(embedded_keywords, paths))
    exiftool("-m", *flags, *paths)
    assert {p.name: embedded_keywords(p) for p in paths} == {p.name: expected for p in paths}


@pytest.mark.parametrize("data", [b"", b"\xff\xd8\xff\xe1", b"II*\0\xff", b"\x89PNG", b"text"])
def test_a_broken_file_has_none(data, tmp_path):
    (path := tmp_path / "a.jpg").write_bytes(data)
    assert embedded_keywords(path) == []


def test_a_failing_disk_is_not_taken_for_a_photo_without_keywords(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(5, "Input/output error")

    monkeypatch.setattr("polytag.data_processing.keywords.embedded._iptc", fail)
    with pytest.raises(OSError, match="Input/output"):
        embedded_keywords(save(tmp_path / "a.jpg"))
