import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from lxml import etree
from PIL import Image

from polytag.data_processing.keywords.fields import LIGHTROOM, plain_name
from polytag.data_processing.keywords.keyword_classes import KeywordClasses, as_keywords
from polytag.data_processing.keywords.photo_keywords import GuessWriter, PhotoKeywords
from polytag.data_processing.keywords.sidecar import Sidecar
from polytag.data_processing.keywords.xmp import Property, Xmp
from polytag.data_processing.readers.photo_files import library_photos
from tests.helpers import command, contents, exiftool, xmp_of

FERN, DOG = ("fern",), ("Animals", "Dog")
EDITED = b"""<?xpacket begin="" id="W5M0MpCehiHzreSzNTczkc9d"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/"><!-- a note -->
<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
<rdf:Description rdf:about="" xmlns:xmp="http://ns.adobe.com/xap/1.0/" xmp:Rating="4"
 xmp:Label="two&#10;lines" xmlns:dc="http://purl.org/dc/elements/1.1/">
<dc:subject><rdf:Bag><rdf:li>moss</rdf:li></rdf:Bag></dc:subject>
<dc:title><rdf:Alt><rdf:li xml:lang="x-default"> Bog </rdf:li></rdf:Alt></dc:title>
</rdf:Description></rdf:RDF></x:xmpmeta>
<?xpacket end="w"?>"""


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (8, 8)).save("a.jpg", xmp=xmp_of(subject=["own"]))


def guess(*tags, name="a.jpg"):
    (writer := GuessWriter()).write_beside(Path(name), tags)
    return writer.counts


def learned():
    photo = PhotoKeywords(Path(), next(library_photos(Path())))
    return photo.keywords, photo.deleted


def seen(path="a.jpg.xmp"):
    found = json.loads(exiftool("-j", "-struct", path))[0]
    return [found.get(name) for name in ("Subject", "HierarchicalSubject", "TagsList")]


def test_exiftool_reads_the_guesses_beside_the_photos_own_keywords():
    photo = Path("a.jpg").read_bytes()
    guess(DOG, ("Animals",), ("<R&D>",), ("AC/DC",), ("a|b",), ("犬",), ("Own",))
    assert seen() == [
        ["own", "Dog", "<R&D>", "AC/DC", "a|b", "犬"],
        [
            "own",
            *(f"polytag|{t}" for t in ("Animals|Dog", "<R&D>", "AC/DC", "a¦b", "犬")),
            "polytag",
        ],
        ["own", *(f"polytag/{t}" for t in ("Animals/Dog", "<R&D>", "AC\u2215DC", "a|b", "犬"))],
    ]
    assert learned() == ([("own",)], [])
    assert Path("a.jpg").read_bytes() == photo


def test_a_rerun_replaces_only_the_guesses_and_all_can_be_taken_back():
    (sidecar := Path("a.xmp")).write_bytes(EDITED)
    sidecar.chmod(0o640)
    assert guess(FERN)["changed"] == 1
    assert guess(FERN)["changed"] == 0
    guess(DOG)
    assert seen(sidecar)[:2] == [["moss", "Dog"], ["own", "moss", "polytag", "polytag|Animals|Dog"]]
    assert learned() == ([("own",), ("moss",)], [])
    assert command("remove_guesses", images=".") == 0
    parser = etree.XMLParser(remove_blank_text=True)
    trees = (
        etree.fromstring(each, parser).getroottree() for each in (EDITED, sidecar.read_bytes())
    )
    assert len({etree.tostring(tree, method="c14n") for tree in trees}) == 1
    assert (sidecar.stat().st_mode & 0o777, Path("a.jpg.xmp").exists()) == (0o640, False)


def test_a_sidecar_of_nothing_but_guesses_goes_with_them():
    before = contents(Path())
    guess()
    assert contents(Path()) == before
    guess(FERN)
    assert command("remove_guesses", images=".") == 0
    assert contents(Path()) == before


@pytest.mark.parametrize(
    "deletion",
    [
        ["-tagslist-=polytag/Animals/Dog"],
        ["-subject-=Dog"],
        # darktable writes two of the lists anew, with all names of a path in the flat one.
        [
            *("-hierarchicalsubject-=polytag|Animals|Dog", "-subject=own"),
            *("-subject=polytag", "-subject=fern"),
        ],
    ],
)
def test_a_deleted_guess_stays_deleted_and_is_a_negative(deletion):
    guess(DOG, FERN)
    exiftool(*deletion, "a.jpg.xmp")
    assert learned() == ([("own",)], [DOG])
    guess(DOG, FERN, (*DOG, "Pug"))
    assert seen()[::2] == [["own", "fern"], ["own", "polytag/fern"]]
    assert command("remove_guesses", images=".") == 0
    assert learned() == ([("own",)], [DOG])


@pytest.mark.parametrize(
    ("kept", "deleted"),
    [([], []), (["polytag", "polytag|earlier"], []), (["polytag"], [FERN])],
    ids=["unread", "an earlier run's", "read"],
)
def test_darktable_deletes_only_the_guesses_that_it_has_read(kept, deleted):
    guess(FERN)
    (xmp := Xmp(Path("a.jpg.xmp").read_bytes())).set_values(LIGHTROOM.xmp, ["own", *kept])
    xmp.set_values(Property("darktable", "http://darktable.sf.net/", "xmp_version"), ["5"])
    Path("a.jpg.xmp").write_bytes(xmp.encoded())
    assert learned() == ([("own",)], deleted)


@pytest.mark.parametrize("flag", ["-subject+=fern", "-tagslist+=fern"])
def test_a_guess_that_the_user_adds_as_their_own_is_learned_and_kept(flag):
    guess(FERN)
    exiftool(flag, "a.jpg.xmp")
    assert learned() == ([("own",), FERN], [])
    assert guess(FERN)["guesses"] == 0
    assert learned() == ([("own",), FERN], [])


def test_the_copy_of_a_keyword_does_not_outlive_the_keyword():
    guess(FERN)
    Image.new("RGB", (8, 8)).save("a.jpg")
    assert learned() == ([], [])


@pytest.mark.parametrize(
    "data",
    [EDITED[:300], b"", b"<html/>", b'<!DOCTYPE x [<!ENTITY e "e">]>' + xmp_of()],
    ids=["cut", "empty", "no XMP", "entities"],
)
def test_a_sidecar_that_cannot_be_parsed_is_left_alone_and_named(data, capsys):
    Path("a.jpg.xmp").write_bytes(data)
    before = contents(Path())
    assert guess(FERN)["left alone"] == 1
    assert contents(Path()) == before
    assert "a.jpg.xmp is left alone" in capsys.readouterr().err


def test_a_sidecar_that_changes_meanwhile_is_not_overwritten():
    sidecar = Sidecar(Path("a.jpg.xmp"))
    Path("a.jpg.xmp").write_bytes(EDITED)
    with pytest.raises(ValueError, match="another program"):
        sidecar.update([FERN], [], [])
    assert Path("a.jpg.xmp").read_bytes() == EDITED


@pytest.mark.parametrize(
    ("files", "written"),
    [
        ("b.CR2", "b.CR2.xmp b.xmp"),
        ("b.CR2 b.JPG", "b.CR2.xmp b.JPG.xmp b.xmp"),
        ("b.CR2 b.XMP", "b.XMP"),
        ("b.jpg b.png b.xmp", "b.jpg.xmp"),
    ],
)
def test_the_sidecars_have_the_names_that_programs_look_for(files, written):
    for name in files.split():
        Path(name).write_bytes(xmp_of())
    guess(FERN, name=files.split()[0])
    assert sorted(p.name for p in Path().iterdir() if b"fern" in p.read_bytes()) == written.split()


NAMES = st.text("aAb/|<& 犬\n", min_size=1, max_size=3).map(plain_name).filter(bool)
PATHS = st.lists(st.lists(NAMES, min_size=1, max_size=3).map(tuple), max_size=4, unique=True)


@given(PATHS, PATHS, PATHS)
def test_no_guess_changes_what_is_learned(own, first, second):
    with tempfile.TemporaryDirectory() as folder:
        (picture := Path(folder, "a.jpg")).touch()
        texts = ["|".join(name.replace("|", "¦") for name in path) for path in own]
        picture.with_suffix(".xmp").write_bytes(xmp_of(hierarchicalSubject=texts))

        def keywords():
            photo = PhotoKeywords(Path(folder), next(library_photos(Path(folder))))
            return set(photo.keywords), photo.deleted

        before = keywords()
        for tags in (first, second, []):
            GuessWriter().write_beside(picture, tags)
            assert keywords() == before


@given(PATHS)
def test_a_class_is_written_back_as_the_keyword_that_it_came_from(paths):
    tags = KeywordClasses(paths)
    keywords = as_keywords(tags.classes.names, tags.classes.parents)
    for path in paths:
        assert tags.names(keywords[tags.names(path)[0]]) == tags.names(path)
