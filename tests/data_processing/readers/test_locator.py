import unicodedata
import urllib.parse

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from polytag.data_processing.readers.locator import Locator
from polytag.data_processing.sources.pictures import find_pictures
from tests.helpers import command


def tree(root, *names):
    for number, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2), number).save(root / name, "PNG")
    return root


@pytest.fixture(scope="module")
def locator(tmp_path_factory):
    names = "part 1/Pré (3).png", "part 1/000340.png", "part_2/deep/0007.JPG", "other.jpg"
    return Locator(tree(tmp_path_factory.mktemp("images"), *names))


@given(
    file=st.sampled_from(["part 1/Pré (3).png", "part 1/000340.png", "part_2/deep/0007.JPG"]),
    prefix=st.sampled_from(["", "/mnt/old/", "C:\\Users\\x\\", "gs://b/", "https://h.example/i/"]),
    ending=st.sampled_from(["", ".jpg", ".PNG", ".dcm"]),
    slips=st.sets(st.sampled_from(["bare", "zeros", "quoted", "upper", "decomposed", "backslash"])),
)
def test_slips_in_any_combination_lead_to_the_file(locator, file, prefix, ending, slips):
    folder, _, stem = file[:-4].rpartition("/")
    name = ("" if "bare" in slips else folder + "/") + stem.lstrip("0" * ("zeros" in slips))
    name = name.upper() if "upper" in slips else name
    name = unicodedata.normalize("NFD" if "decomposed" in slips else "NFC", name)
    name = urllib.parse.quote(name) if "quoted" in slips else name
    name = name.replace("/", "\\") if "backslash" in slips else name
    assert locator.find(prefix + name + ending).name == file


@pytest.mark.parametrize(
    "listed",
    [
        "https://h.example/other.jpg?signature=a.png",
        "/data/local-files/?d=photos%2Fother.jpg",
        "/data/upload/3/8f2a1c3d-other.jpg",
    ],
)
def test_the_addresses_of_labelling_tools(locator, listed):
    assert locator.find(listed).name == "other.jpg"


@pytest.mark.parametrize(
    ("files", "listed", "expected"),
    [
        (["a/1.jpg", "b/1.jpg"], "/old/b/1.jpg", "b/1.jpg"),
        (["photos/1.jpg", "masks/1.png"], "1.jpg", "photos/1.jpg"),
        (["train/cat/1.jpg", "test/cat/1.jpg"], "train/1.jpg", "train/cat/1.jpg"),
        (["1.jpg", "a/@eaDir/1.png", "#recycle/1.png", "1.txt"], "gs://b/1.png", "1.jpg"),
        ([f"clip{n}/img/1.jpg" for n in range(80)], "/old/clip70/img/1.jpg", "clip70/img/1.jpg"),
    ],
)
def test_the_closest_of_namesakes_is_taken(tmp_path, files, listed, expected):
    assert Locator(tree(tmp_path, *files)).find(listed).name == expected


@pytest.mark.parametrize("listed", ["cats/1.jpg", "/old/cats/1.jpg", "cats/3.jpg"])
def test_a_missing_photo_is_not_its_namesake_in_another_folder(tmp_path, listed):
    assert Locator(tree(tmp_path, "cats/2.jpg", "dogs/1.jpg", "3.jpg")).find(listed).size == -1


@pytest.mark.parametrize(
    ("files", "listed"),
    [(["a/1.jpg", "b/1.jpg"], "1.jpg"), (["1.jpg", "1.png"], "1"), (["007.jpg", "07.jpg"], "7")],
)
def test_the_candidates_of_an_ambiguous_name_are_named(tmp_path, files, listed):
    found = Locator(tree(tmp_path, *files)).find(listed)
    assert found.size == -1
    assert ", ".join(files) in found.problem


def test_an_ending_settles_a_name(tmp_path):
    assert Locator(tree(tmp_path, "1.jpg", "1.png"), ending="PNG").find("1").name == "1.png"


@pytest.mark.parametrize("lost", ["gone/1.jpg", "here/1.png", "here/01.jpg"])
def test_two_listed_images_never_share_a_file(tmp_path, converted, lost):
    (tmp_path / "labels.csv").write_text(f"image,tags\n{lost},cat\nhere/1.jpg,dog\n")
    images = tree(tmp_path / "images", "here/1.jpg")
    found = converted(images=images, labels=tmp_path / "labels.csv", max_rejected=0.5)
    assert found == {"here/1.jpg": {"dog": 1}}
    assert f"{lost}\tmissing file; here/1.jpg" in (converted.output / "rejected.tsv").read_text()


def test_two_spellings_of_one_image_are_merged(tmp_path, converted):
    (tmp_path / "labels.csv").write_text("image,tags\ns3://b/here/1.jpg,cat\n1,dog\n")
    found = converted(
        images=tree(tmp_path / "images", "here/1.jpg"), labels=tmp_path / "labels.csv"
    )
    assert found == {"here/1.jpg": {"cat": 1, "dog": 1}}


def test_an_ambiguous_name_is_rejected_with_its_candidates(tmp_path, capsys):
    (tmp_path / "labels.csv").write_text("image,tags\n1.jpg,cat\n")
    flags = {"images": tree(tmp_path / "in", "a/1.jpg", "b/1.jpg"), "output": tmp_path / "out"}
    assert command("convert", **flags, labels=tmp_path / "labels.csv") == 1
    assert (
        "line 2: '1.jpg': the name fits several files: a/1.jpg, b/1.jpg" in capsys.readouterr().err
    )


def test_prediction_passes_over_thumbnails_and_bins(tmp_path):
    junk = "@eaDir/a.jpg/SYNOFILE_THUMB_M.jpg", "#recycle/b.jpg", "$RECYCLE.BIN/c.jpg"
    pictures = find_pictures(str(tree(tmp_path, "a.jpg", *junk, "@Recycle/d.jpg")))
    assert [picture.name for picture in pictures] == ["a.jpg"]


def test_prediction_searches_only_below_a_stated_root(tmp_path):
    (tree(tmp_path, "deep/a.jpg") / "list.txt").write_text("a.jpg\n")
    searched, plain = (find_pictures(str(tmp_path / "list.txt"), r) for r in (str(tmp_path), ""))
    assert next(iter(searched)).path == tmp_path / "deep/a.jpg"
    assert not next(iter(plain)).path.exists()
