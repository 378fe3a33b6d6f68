"""The page's actions, the label store, and what a fit then learns from. No network runs here."""

import contextlib
import os
import shutil
import uuid
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from polytag.settings.commands import LABEL, LabelOptions
from polytag.settings.config import Config
from polytag.support.errors import UserError
from polytag.tagger.fit.stored_data import remove_unused_copies
from polytag.tagger.label import background, collection
from polytag.tagger.label.actions import Action
from polytag.tagger.label.session import opened_session
from polytag.tagger.label.views import Query
from polytag.tagger.model.folder import TaggerFolder
from tests.helpers import command, contents, read_csv, wait_for
from tests.tagger.fit.test_label_store import (  # noqa: F401
    FIRST,
    _library,
    corrections,
    photo,
    stored,
    write,
)

NAMES = ["0.jpg", "1.jpg", "2.png", "3.png", "4.jpg", "5.jpg"]


@pytest.fixture(autouse=True)
def _no_network(monkeypatch):
    monkeypatch.setattr(background.Background, "_compute", lambda _: None)


class Page:
    def __init__(self, session):
        self.session = session
        wait_for(lambda: not session.state()["progress"])
        self.ids = {t.name: t.id for t in session.views.find(Query(), 0).tiles}

    def do(self, kind, *tags, request=None, **more):
        return self.session.do(Action(request or uuid.uuid4().hex, kind, tags=tags, **more))

    def say(self, tag, yes=(), no=(), kind="confirm", **more):
        labels = [(self.ids[n], tag, value) for value, own in ((1, yes), (0, no)) for n in own]
        self.do(kind, labels=labels, **more)

    def undo(self):
        self.do("undo", change=self.session.state()["undo"]["change"])

    def labels(self):
        tags = {name: self.session.views.photo(own) for name, own in self.ids.items()}
        return {(n, t.name): t.label for n, own in tags.items() for t in own if t.label >= 0}


@contextlib.contextmanager
def page(**flags):
    given = LABEL.check({"model_dir": "m", "images": "photos"} | flags)
    with opened_session(given[Config], given[LabelOptions]) as session:
        yield Page(session)


def learned(**flags):
    split = stored(**flags)
    cells = (
        (r.name, zip(split.manifest.classes, r.dense(split.class_num), strict=True))
        for r in split.read()
    )
    return {(name, tag): int(value) for name, own in cells for tag, value in own if value >= 0}


def test_only_confirmed_labels_reach_a_fit_and_the_table():
    with page() as own:
        own.do("add", "cat", "=dog")
        own.say("cat", ["0.jpg"], ["1.jpg"]), own.say("=dog", ["1.jpg"])
        Path("all.csv").write_bytes(own.session.label_table())
    expected = {("0.jpg", "cat"): 1, ("1.jpg", "cat"): 0, ("1.jpg", "=dog"): 1}
    assert learned() == expected and len(stored()) == stored().chosen == 6
    shutil.rmtree("m")
    assert learned(images="photos", labels="all.csv") == expected
    assert len(stored()) == stored().chosen == 2 and stored().sampled.all()


def test_a_few_labels_are_joined_by_unlabelled_photos_that_still_exist(monkeypatch):
    with page() as own:
        own.do("add", "cat"), own.say("cat", ["0.jpg"], ["1.jpg"])
    os.remove("photos/2.png")
    assert {r.name for r in stored().read()} == set(NAMES) - {"2.png"}
    monkeypatch.setattr("polytag.tagger.model.decisions._FEWEST_PHOTOS", 3)
    assert len(stored()) == 3


def test_a_new_tag_is_unknown_for_the_photos_of_the_annotations():
    before = learned(**FIRST)
    with page(images="") as own:
        assert own.labels() == before and sorted(own.ids) == NAMES
        own.do("add", "sofa")
        own.say("sofa", ["0.jpg", "4.jpg"]), own.say("cat", no=["0.jpg"])
        assert {t.name for t in own.session.views.grid("cat", Query(), []).tiles} == {
            "4.jpg",
            "5.jpg",
        }
    new = {("0.jpg", "sofa"): 1, ("4.jpg", "sofa"): 1, ("0.jpg", "cat"): 0}
    assert learned() == before | new
    assert learned(corrections=corrections("0.jpg,cat,1", "5.jpg,sofa,0")) == before | new | {
        ("0.jpg", "cat"): 1,
        ("5.jpg", "sofa"): 0,
    }
    assert learned(**FIRST, fresh=True) == before == learned()


def test_page_edits_and_a_rename_file_both_hold():
    stored(**FIRST, rename=write("r.csv", "old,new", "puppy,dog"))
    with page() as own:
        assert own.do("rename", "dog", name="hound") == ["hound"]
        own.say("dog", ["4.jpg"])  # From a tab that has not heard of that yet.
        own.do("delete", "bird")
        labels = own.labels()
    assert (
        learned() == labels == learned(rename=write("r.csv", "old,new", "puppy,hound", "dog,hound"))
    )
    assert {name for (name, tag), on in labels.items() if on and tag == "hound"} == {
        "1.jpg",
        "2.png",
        "4.jpg",
    }
    assert {tag for _, tag in labels} == {"cat", "hound"}


def test_the_classes_of_a_single_label_model_exclude_each_other():
    for name, kind in zip(NAMES[:4], "aabb", strict=True):
        os.renames(f"photos/{name}", f"sorted/{kind}/{name}")
    stored(images="sorted", loss="softmax")
    with page() as own:
        own.say("b", ["a/0.jpg", "4.jpg"])
        assert own.labels()["a/0.jpg", "a"] == own.labels()["4.jpg", "a"] == 0
        assert learned() == own.labels() and stored().manifest.most_tags == 1


def test_a_child_brings_its_parent_and_they_make_no_group():
    rows = [
        "0\tn0\t-1\tanimal",
        *(f"{n}\tn{n}\t0\t{t}" for n, t in enumerate(["cat", "dog", "puppy", "bird"], 1)),
    ]
    stored(
        **FIRST,
        classes=write(
            "tree.txt",
            "category_index\tcategory_id\tindex_of_parent_category\tcategory name",
            *rows,
        ),
    )
    with page() as own:
        own.say("cat", ["4.jpg"])
        with pytest.raises(UserError, match="implies"):
            own.do("group", "cat", "animal")
        assert own.labels()["4.jpg", "animal"] == 1 and learned() == own.labels()


TAG, SOME = st.sampled_from("abcd"), st.sets(st.sampled_from(NAMES), max_size=3)
STEPS = st.one_of(
    st.tuples(st.just("say"), TAG, SOME, SOME),
    st.tuples(st.just("say"), TAG, SOME, SOME),
    st.tuples(st.sampled_from(["rename", "group"]), TAG, TAG),
    st.tuples(st.sampled_from(["add", "delete", "ungroup"]), TAG),
    st.just(("undo",)),
)


@settings(max_examples=10)
@given(st.lists(STEPS, min_size=4, max_size=14))
def test_the_labels_are_the_same_after_a_restart_and_undo_goes_back_through_all(steps):
    shutil.rmtree("m", ignore_errors=True)
    with page() as own:
        own.do("add", *"abc")
        states = {own.session.state()["undo"]["change"]: own.labels()}
        for kind, *rest in steps:
            with contextlib.suppress(UserError):
                if kind == "say":
                    own.say(rest[0], rest[1], rest[2] - rest[1])
                elif kind == "rename":
                    own.do(kind, rest[0], name=rest[1])
                elif kind != "undo":
                    own.do(kind, *rest)
                elif own.session.state()["undo"]["change"] > min(states):
                    own.undo()
            labels = own.labels()
            assert states.setdefault(own.session.state()["undo"]["change"], labels) == labels
    with page() as own:
        while undo := own.session.state()["undo"]:
            assert own.labels() == states[undo["change"]]
            own.undo()
        assert own.session.state()["tags"] == []


def test_a_merged_tag_is_there_if_any_part_is_and_a_deleted_name_starts_anew():
    with page() as own:
        own.do("add", "car", "truck")
        (
            own.say("truck", ["0.jpg"], ["1.jpg"]),
            own.say("car", ["3.png"], ["0.jpg", "1.jpg", "2.png"]),
        )
        assert own.do("rename", "truck", name=" CAR ") == ["car"]
        assert (
            own.labels()
            == learned()
            == {("0.jpg", "car"): 1, ("1.jpg", "car"): 0, ("3.png", "car"): 1}
        )
        own.say("car", no=["0.jpg"])
        assert learned()["0.jpg", "car"] == 0
        own.do("delete", "car"), own.do("add", "car"), own.say("car", ["5.jpg"])
        assert own.labels() == learned() == {("5.jpg", "car"): 1}


def test_a_tag_of_a_group_rules_out_the_others():
    with page() as own:
        own.do("add", *"abc"), own.do("group", "a", "b")
        own.say("a", ["0.jpg", "1.jpg"]), own.say("b", ["1.jpg"])
        expected = {("0.jpg", "a"): 1, ("0.jpg", "b"): 0, ("1.jpg", "a"): 0, ("1.jpg", "b"): 1}
        assert own.labels() == learned() == expected and stored().manifest.one_of == [[0, 1]]
        with pytest.raises(UserError, match="within a group"):
            own.do("rename", "c", name="a")


def test_nothing_counts_twice_and_an_undo_takes_back_only_what_its_tab_saw():
    with page() as own:
        own.do("add", "cat")
        own.say("cat", ["0.jpg"], request="first")
        first = own.session.state()["undo"]
        own.say("cat", ["0.jpg"])
        assert own.session.state()["undo"] == first
        own.say("cat", no=["0.jpg"])
        with pytest.raises(UserError, match="another tab"):
            own.do("undo", change=first["change"])
    with page() as own:
        own.say("cat", ["0.jpg"], request="first")
        assert own.labels() == {("0.jpg", "cat"): 0}


def test_labels_follow_photos_that_move_go_and_return():
    with page() as own:
        own.do("add", "cat"), own.say("cat", ["0.jpg", "1.jpg"], ["2.png"])
    os.renames("photos/0.jpg", "photos/best/é.jpg"), os.rename("photos/1.jpg", "away.jpg")
    expected = {("best/é.jpg", "cat"): 1, ("2.png", "cat"): 0}
    assert learned() == expected
    os.rename("away.jpg", "photos/back.jpg"), os.rename("photos", "moved")
    with page(images="moved") as own:
        assert own.labels() == learned() == expected | {("back.jpg", "cat"): 1}


def test_two_folders_with_the_same_names_keep_their_own_labels():
    photo("other/0.jpg", 77)
    with page() as own:
        own.do("add", "cat"), own.say("cat", ["0.jpg"])
    with page(images="other") as own:
        (new,) = own.session.views.grid("cat", Query(), []).tiles
        own.do("confirm", labels=[(new.id, "cat", 0)])
    assert learned() == {("0.jpg", "cat"): 0, (str(Path("photos/0.jpg").resolve()), "cat"): 1}


def test_held_out_photos_are_not_shown():
    write("tags.csv", "image,tags,set", "0.jpg,cat,train", "1.jpg,dog,train", "2.png,cat,test")
    stored(**FIRST, split_column="set")
    with page() as own:
        assert sorted(own.ids) == sorted(set(NAMES) - {"2.png"})


def test_a_fit_leaves_the_small_copies_of_unlabelled_photos():
    stored(**FIRST)
    with page() as own:
        before = contents(Path("m/small_copies"))
    stored(), remove_unused_copies(TaggerFolder("m"))
    assert contents(Path("m/small_copies")) == before and len(before) == 2
    assert command("export_labels", model_dir="m", output="all.csv") == 0
    assert {row["image"] for row in read_csv(Path("all.csv"))} == set(NAMES[:4]) < set(own.ids)


def test_a_listed_tag_that_was_deleted_stays_deleted():
    with page(classes=write("names.txt", "cat", "dog")) as own:
        own.do("delete", "dog")
    with page(classes=write("names.txt", "cat", "dog", "bird")) as own:
        assert [tag["name"] for tag in own.session.state()["tags"]] == ["cat", "bird"]


@pytest.mark.parametrize("name", ["", " \u200b ", "x" * 201, "a\0b", "\udc80"])
def test_a_name_that_cannot_be_shown_is_refused(name):
    with page() as own, pytest.raises(UserError, match="name"):
        own.do("add", name)


def test_a_start_that_is_refused_leaves_no_folder(monkeypatch, capsys):
    Path("empty").mkdir()
    monkeypatch.setattr(collection, "MOST_PHOTOS", 5)
    causes = {"": "give --images", "gone": "gone", "empty": "no photo", "photos": "at most 5"}
    for images, cause in causes.items():
        assert command("label", model_dir="m", images=images, port=0) == 1
        assert cause in capsys.readouterr().err and not Path("m").exists()


def test_one_page_at_a_time_and_unreadable_files_are_named():
    Path("photos/bad.jpg").write_text("<html>")
    with page() as own:
        with pytest.raises(UserError, match="already"), page():
            pass
        (problem,) = own.session.state()["unreadable"]["some"]
        assert problem[0] == "bad.jpg" and sorted(own.ids) == NAMES


def test_lost_small_copies_are_made_again_and_the_labels_stay():
    with page() as own:
        own.do("add", "cat"), own.say("cat", ["0.jpg"], ["1.jpg"])
    shutil.rmtree("m/small_copies")
    with page() as own:
        assert own.labels() == learned() == {("0.jpg", "cat"): 1, ("1.jpg", "cat"): 0}


def test_a_photo_that_is_gone_does_not_cost_the_other_labels_of_its_grid():
    with page() as own:
        own.do("add", "cat")
        own.do("confirm", labels=[("gone", "cat", 1), (own.ids["0.jpg"], "cat", 1)])
        assert own.labels() == {("0.jpg", "cat"): 1}
        with pytest.raises(UserError, match="not in the collection"):
            own.do("confirm", labels=[("gone", "cat", 1)])


def test_only_the_pages_own_gaps_count_as_sampled():
    write("tags.csv", "image,cat,dog", "0.jpg,1,0", "1.jpg,0,", "2.png,1,1")
    assert stored(**FIRST).sampled is None
    with page() as own:
        own.do("add", "sofa"), own.say("sofa", ["0.jpg", "4.jpg"])
    assert stored().sampled.tolist() == [True, False, True] and stored().chosen == 1
