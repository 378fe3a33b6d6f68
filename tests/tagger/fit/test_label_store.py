"""A fit's first step, over several runs: flags, sources and photos. No model is fitted here."""

import io
import os
import shutil
import sqlite3
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from polytag.api.arguments import as_given
from polytag.data_processing.images import small_copy
from polytag.data_processing.records.split import open_split
from polytag.data_processing.sources.annotations import Annotations
from polytag.settings.command_flags import Stated
from polytag.settings.commands import FIT, FitOptions
from polytag.settings.config import Config
from polytag.support.errors import UserError
from polytag.tagger.fit import library
from polytag.tagger.fit.budget import Budget
from polytag.tagger.fit.remembered import recall
from polytag.tagger.fit.stored_data import stored_splits
from polytag.tagger.model.folder import TaggerFolder
from polytag.tagger.model.label_store import DECIDED, Decision, LabelStore
from polytag.tagger.model.memory import VersionFile
from tests.helpers import command, contents, read_csv

ROWS = {"0.jpg": "cat", "1.jpg": "dog", "2.png": "cat;puppy", "3.png": "bird"}
LISTED = {name: set(tags.split(";")) for name, tags in ROWS.items()}
FIRST = {"images": "photos", "labels": "tags.csv", "max_rejected": 0.5}


def photo(name, seed, size=(32, 24), **more):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.RandomState(seed).randint(0, 256, (size[1], size[0], 3), np.uint8)
    Image.fromarray(pixels).save(name, **more)


def write(name, header, *rows):
    Path(name).write_text("\n".join([header, *rows]), "utf-8")
    return name


def listing(rows, name="tags.csv"):
    return write(name, "image,tags", *(f"{image},{tags}" for image, tags in rows.items()))


def corrections(*rows, name="c.csv"):
    return write(name, "name,class,value", *rows)


def tags_in(split):
    return {r.name: {split.manifest.classes[at] for at in r.positives()} for r in split.read()}


def stored(labels=None, images=None, **flags):
    """Returns the training split, and remembers as a fit would."""
    given = as_given(FIT, labels, images, model_dir="m", workers=1, **flags)
    request = recall(given[Config], given[Annotations], given[FitOptions], given[Stated])
    with stored_splits(request, folder := TaggerFolder("m"), Budget(10)) as splits:
        VersionFile(request.version + 1, "", [], request.memory).write(folder.version, folder.path)
        return splits["train"]


def learned(**flags):
    return tags_in(stored(**flags))


@pytest.fixture(autouse=True)
def _library(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    for seed, name in enumerate([*ROWS, "4.jpg", "5.jpg"]):
        photo(f"photos/{name}", seed)
    listing(ROWS)


@pytest.fixture
def work(monkeypatch):
    """Counts the files that are read, and those that are decoded."""
    counts = {"read": 0, "decoded": 0}

    def counted(key, function):
        return lambda *given: counts.update({key: counts[key] + 1}) or function(*given)

    monkeypatch.setattr(library, "read_file", counted("read", library.read_file))
    monkeypatch.setattr(small_copy, "decoded", counted("decoded", small_copy.decoded))
    return counts


def test_flags_are_remembered_replaced_and_cleared():
    write("r.csv", "old,new", "puppy,dog"), write("r2.csv", "old,new", "bird,")
    merged = LISTED | {"2.png": {"cat", "dog"}}
    assert learned(**FIRST, rename="r.csv") == learned() == merged
    assert learned(min_count=2) == learned() == merged | {"3.png": set()}
    assert learned(rename="r2.csv", min_count="") == LISTED | {"3.png": set()}
    assert learned(rename="") == learned() == LISTED


def test_a_swap_of_names_is_not_applied_twice():
    flags = FIRST | {"rename": write("r.csv", "old,new", "cat,dog", "dog,cat")}
    assert learned(**flags)["0.jpg"] == learned(**flags)["0.jpg"] == learned()["0.jpg"] == {"dog"}


def test_corrections_add_up_outlast_their_files_and_apply_once():
    learned(**FIRST, corrections=corrections("0.jpg,dog,1", "1.jpg,dog,0"))
    learned(corrections=corrections("0.jpg,dog,0", name="later.csv"))
    assert learned(corrections="c.csv") == LISTED | {"1.jpg": set()}
    expected = LISTED | {"1.jpg": set(), "3.png": {"bird", "cat"}}
    assert learned(corrections=corrections("3.png,cat,1")) == expected
    os.remove("c.csv"), os.remove("later.csv")
    assert learned() == expected
    assert learned(corrections="") == LISTED


def test_a_correction_follows_its_merged_tag_to_another_name():
    write("r.csv", "old,new", "puppy,canine", "dog,canine")
    learned(**FIRST, rename="r.csv", corrections=corrections("0.jpg,canine,1"))
    write("r.csv", "old,new", "puppy,hound", "dog,hound")
    assert learned()["0.jpg"] == {"cat", "hound"}


def test_a_second_sheet_under_the_same_name_adds_to_the_first():
    learned(**FIRST, add_labels=listing({"4.jpg": "fish"}, "more.csv"))
    listing({"5.jpg": "cat"}, "more.csv")
    assert learned() == LISTED | {"4.jpg": {"fish"}, "5.jpg": {"cat"}}
    listing({"4.jpg": "dog"}, "more.csv")
    assert learned(add_labels="more.csv") == LISTED | {"4.jpg": {"dog"}, "5.jpg": {"cat"}}


def test_a_changed_label_reads_no_image_and_a_new_photo_is_decoded_once(work):
    stored(**FIRST)
    assert work == {"read": 4, "decoded": 4}
    listing(ROWS | {"1.jpg": "bird"})
    assert learned()["1.jpg"] == {"bird"}
    assert work == {"read": 4, "decoded": 4}
    listing({"4.jpg": "cat", "2.png": "dog"})
    assert learned() == {"4.jpg": {"cat"}, "2.png": {"dog"}}
    assert work == {"read": 5, "decoded": 5}


def give_keyword(path):
    if path.suffix == ".png":
        (notes := PngImagePlugin.PngInfo()).add_text("Keywords", "holiday")
        Image.open(path).save(path, pnginfo=notes, compress_level=1)
    else:
        data = path.read_bytes()
        path.write_bytes(data[:2] + b"\xff\xfe\x00\x09holiday" + data[2:])


@pytest.mark.parametrize("name", ["0.jpg", "2.png", "4.jpg"])
@pytest.mark.parametrize(
    "steps", ["rename", "move", "keyword rename", "retouch", "retouch . rename"]
)
def test_a_photo_keeps_its_labels_though_no_table_is_updated(name, steps):
    added, path = listing({"4.jpg": "cat"}, "more.csv"), Path("photos", name)
    before = stored(**FIRST, add_labels=added, corrections=corrections(f"{name},bird,1"))
    expected = tags_in(before)
    for step in steps.split():
        if step == "keyword":
            give_keyword(path)
        elif step == "retouch":
            Image.open(path).point(lambda value: value // 2).save(path)
        elif step == ".":
            stored()
        else:
            Path("photos/2019").mkdir()
            path = path.rename(Path("photos/2019", name if step == "move" else f"x{path.suffix}"))
    expected[path.relative_to("photos").as_posix()] = expected.pop(name)
    assert tags_in(after := stored()) == learned() == expected
    is_same = set(after.fingerprints()) == set(before.fingerprints())
    assert is_same == (steps in ("rename", "move"))


def test_decisions_stay_with_their_photos_when_all_are_numbered_anew():
    added = listing({"4.jpg": "fish"}, "more.csv")
    learned(**FIRST, add_labels=added, corrections=corrections("0.jpg,bird,1"))
    for old, new in (("0", "x"), ("4", "0"), ("1", "4"), ("x", "1")):
        os.rename(f"photos/{old}.jpg", f"photos/{new}.jpg")
    listing({"1.jpg": "cat", "4.jpg": "dog", "3.png": "bird"})
    expected = {"1.jpg": {"cat", "bird"}, "4.jpg": {"dog"}, "0.jpg": {"fish"}, "3.png": {"bird"}}
    assert learned() == learned() == expected


def test_another_photo_under_an_old_name_gets_none_of_its_corrections():
    learned(**FIRST, corrections=corrections("0.jpg,bird,1", "1.jpg,bird,1"))
    os.rename("photos/0.jpg", "photos/9.jpg"), photo("photos/0.jpg", 99), os.remove("photos/1.jpg")
    listing(ROWS | {"9.jpg": "cat"})
    assert "1.jpg" not in (found := learned())
    assert (found["0.jpg"], found["9.jpg"]) == ({"cat"}, {"cat", "bird"})
    photo("photos/1.jpg", 98)
    assert learned()["1.jpg"] == {"dog"}
    for seed, name in enumerate(ROWS):
        photo(f"others/{name}", 50 + seed)
    listing(ROWS)
    assert learned(images="others") == LISTED


def test_a_photo_that_changes_its_class_folder_takes_its_corrections_along():
    for seed, name in enumerate(["cat/a.png", "cat/b.png", "dog/c.png", "sun/d.png"]):
        photo(f"sorted/{name}", seed)
    shutil.copy("sorted/dog/c.png", "sorted/sun/e.png")
    learned(images="sorted", corrections=corrections("cat/a.png,sun,1"))
    os.rename("sorted/cat/a.png", "sorted/dog/z.png")
    found = learned()
    assert (len(found), found["dog/z.png"], found["dog/c.png"]) == (
        4,
        {"dog", "sun"},
        {"dog", "sun"},
    )


@pytest.mark.parametrize("carry", [shutil.move, shutil.copytree])
def test_a_folder_that_moves_with_its_data_uses_the_data_that_moved(carry, monkeypatch, work):
    learned(**FIRST, corrections=corrections("0.jpg,bird,1"))
    monkeypatch.chdir("..")
    monkeypatch.chdir(carry("project", "elsewhere"))
    listing(ROWS | {"1.jpg": "cat"})
    assert learned() == LISTED | {"0.jpg": {"cat", "bird"}, "1.jpg": {"cat"}}
    assert work["decoded"] == 4


@pytest.mark.parametrize("gone", ["photos", "tags.csv", "classes.txt"])
def test_a_source_that_is_gone_is_named_and_no_label_is_lost(gone, capsys):
    first = stored(**FIRST, classes=write("classes.txt", "puppy", "dog", "cat", "bird"))
    os.rename(gone, "away")
    found = stored(corrections=corrections("0.jpg,bird,1"))
    assert f"warning: {gone}, which was --" in capsys.readouterr().err
    assert tags_in(found) == LISTED | {"0.jpg": {"cat", "bird"}}
    assert found.manifest.classes == first.manifest.classes


def test_many_missing_photos_stop_it_and_find_their_labels_again():
    expected = learned(**FIRST, corrections=corrections("0.jpg,bird,1"))
    os.remove("c.csv"), os.rename("photos", "away"), os.mkdir("photos")
    with pytest.raises(UserError, match="4 of 4 images were rejected"):
        stored()
    assert learned(images="away") == expected


def test_labels_and_images_from_python_are_refitted_from_the_store():
    images = [np.asarray(Image.open(f"photos/{name}")) for name in ROWS]
    first = learned(labels=list(map(sorted, LISTED.values())), images=images)
    assert learned(corrections=corrections("row 0,dog,1")) == first | {"row 0": {"cat", "dog"}}
    split = stored([["bird"], ["cat"]], images[:2], classes=["dog", "cat", "bird"])
    assert tags_in(split) == learned() == {"row 0": {"bird", "dog"}, "row 1": {"cat"}}
    assert stored().manifest.classes == ["dog", "cat", "bird"]


def test_paths_from_python_are_found_again_from_another_working_folder(monkeypatch):
    first = learned(labels={f"photos/{name}": sorted(tags) for name, tags in LISTED.items()})
    monkeypatch.chdir("photos")
    os.symlink("../m", "m")
    photo("0.jpg", 77)
    assert tags_in(split := stored()) == first
    assert Path("0.jpg").read_bytes() in [record.image for record in split.read()]


def test_a_large_photo_is_kept_small_and_a_lost_copy_is_made_again():
    photo("photos/0.jpg", 0, (1600, 1200))
    sizes = {r.name: Image.open(io.BytesIO(r.image)).size for r in stored(**FIRST).read()}
    assert (sizes["0.jpg"], sizes["1.jpg"]) == ((597, 448), (32, 24))
    shutil.rmtree("m/small_copies")
    assert learned() == LISTED
    assert {(r.width, r.height) for r in stored(image_size=640).read()} == {(853, 640), (32, 24)}


def test_the_store_takes_a_decision_while_it_is_read_and_the_next_fit_uses_it():
    learned(**FIRST)
    with LabelStore.opened(Path("m")) as reader, LabelStore.opened(Path("m")) as writer:
        next(unfinished := reader.listings([1]))
        decision = Decision("1.jpg", writer.photo_named("1.jpg"), "bird", 1.0)
        writer.add(DECIDED, "the labelling page", {}, [decision])
        assert len(list(unfinished)) == 3
        with writer.transaction():
            writer.insert("store", "unfinished")
            assert command("export_labels", model_dir="m", output="all.csv") == 0
            writer.query("DELETE FROM store WHERE token = 'unfinished'")
    origins = {(r["image"], r["tag"]): r["origin"] for r in read_csv(Path("all.csv"))}
    assert origins["1.jpg", "bird"] == "the labelling page"
    assert origins["1.jpg", "dog"] == str(Path("tags.csv").absolute())
    assert learned()["1.jpg"] == {"dog", "bird"}
    assert learned(**FIRST, fresh=True) == learned() == LISTED


def test_the_table_converts_to_the_same_labels_and_no_source_is_edited():
    os.rename("photos/0.jpg", "photos/=a, b.jpg")
    rows = ['"=a, b.jpg",Red,-x,s', "1.jpg,,+y,s", "2.png,Navy Blue,-x,t", "3.png,Red,+y,u"]
    write("tags.csv", "image,colour,size,shoot", *rows), corrections("3.png,Red,0.75")
    before = contents(Path())
    columns = {"label_columns": "colour,size", "group_column": "shoot"}
    own = stored(**FIRST, **columns, corrections="c.csv")
    assert command("export_labels", model_dir="m", output="tags.csv") == 1
    assert command("export_labels", model_dir="m", output="all.csv") == 0
    assert before.items() <= contents(Path()).items()
    assert command("convert", images="photos", labels="all.csv", output="data/train") == 0

    def described(split):
        rows = {r.name: (r.dense(4).tolist(), r.group) for r in split.read()}
        return rows, split.manifest.classes, sorted(split.manifest.one_of)

    assert described(open_split("data/train")) == described(own)
    assert described(own)[0]["1.jpg"] == ([1, 0, -1, -1], "s")


def test_a_changed_value_or_another_store_is_refused():
    learned(**FIRST)
    with sqlite3.connect("m/labels.sqlite") as db:
        db.execute("UPDATE decisions SET tag = 'dog' WHERE tag = 'bird'")
    db.close()
    with pytest.raises(UserError, match="labels.sqlite is damaged"):
        stored()
    os.remove("m/labels.sqlite")
    with pytest.raises(UserError, match="labels.sqlite is missing"):
        stored()
    assert learned(**FIRST, fresh=True) == LISTED
