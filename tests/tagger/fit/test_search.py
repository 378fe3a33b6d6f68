"""Trained heads, trials and interruptions, on pictures whose tags are small spots."""

import json
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from selenium.webdriver.common.by import By

import polytag
from polytag.models.heads import attention
from polytag.tagger.export import shipped_head
from polytag.tagger.fit import choice, head_training, improvement, search, trials
from polytag.tagger.fit.budget import Budget
from polytag.tagger.fit.head_training import HeadTrainer, Recipe
from polytag.tagger.fit.trained_heads import UNSEEN, VOTED_TYPE, TrainedHeads
from polytag.tagger.model.loading import load_model, load_pretrained
from polytag.training.engines.base import Engine
from tests import helpers
from tests.helpers import TRANSFORMERS, command, read_json

pytestmark = pytest.mark.usefixtures("known_machine")
SPOTS = {"red": (255, 0, 0), "green": (0, 255, 0)}
TRAINED, SIDE, SPOT = 220, 24, 4


def write_labels(folder, labels, rows, names=tuple(SPOTS)):
    lines = [f"{n}.png," + ",".join(map(str, labels[n].astype(int))) for n in rows]
    (folder / "train.csv").write_text("\n".join([",".join(["image", *names]), *lines]))


def quick_heads(patch, folds=5):
    patch.setitem(head_training.RECIPES, attention.ATTENTION, Recipe(1, (100, 100), 1.0, 0.02))
    patch.setitem(head_training.RECIPES, attention.TUNED, Recipe(1, (60, 60), 1.0, 0.02, 1e-3))
    patch.setattr(improvement, "FOLDS", folds)
    patch.setattr(improvement, "_WORTH_MORE_STEPS", 1.0)


def fit(folder, **changes):
    flags = {"images": folder / "photos", "labels": folder / "train.csv", "model_dir": folder / "m"}
    flags |= {"pretrain_ckpt": TRANSFORMERS / "dinov2", "image_size": SIDE} | changes
    return command("fit", **{name: value for name, value in flags.items() if value is not None})


@pytest.fixture(scope="module")
def spots(tmp_path_factory):
    """Returns the folder, the labels, and each spot's cell."""
    folder, random = tmp_path_factory.mktemp("spots"), np.random.RandomState(0)
    (folder / "photos").mkdir()
    labels, cells = np.float32(random.rand(300, 2) < 0.4), []
    for number, row in enumerate(labels):
        pixels = np.uint8(random.randint(40, 160, (SIDE, SIDE, 3)) + random.randint(-40, 40, 3))
        cells.append(np.transpose(np.divmod(random.choice(36, 2, replace=False), 6)))
        for has, (top, left), colour in zip(row, SPOT * cells[-1], SPOTS.values(), strict=True):
            if has:
                pixels[top : top + SPOT, left : left + SPOT] = colour
        Image.fromarray(pixels).save(folder / f"photos/{number}.png")
    write_labels(folder, labels, range(TRAINED))
    return folder, labels, np.array(cells)


@pytest.fixture(scope="module")
def _fitted(spots):
    with pytest.MonkeyPatch.context() as patch:
        helpers.know_the_machine(patch, explains=True)
        quick_heads(patch)
        patch.setattr(search.Search, "_tuned_blocks", lambda self, version: version)
        assert fit(spots[0]) == 0
    return spots[0]


@pytest.fixture
def fitted(_fitted, tmp_path):
    return Path(shutil.copytree(_fitted, tmp_path / "own"))


@pytest.fixture
def unfitted(spots, tmp_path):
    return Path(shutil.copytree(spots[0], tmp_path / "own", ignore=shutil.ignore_patterns("m")))


def new_photos(folder):
    return [folder / f"photos/{number}.png" for number in range(TRAINED, 300)]


@pytest.mark.engines
def test_attention_finds_small_spots_and_shows_where_they_are(fitted, spots):
    _, labels, cells = spots
    facts, tagger = read_json(fitted / "m/fit.json"), polytag.load(fitted / "m")
    assert facts["attention_weight"] > 0.5 and set(facts["trained_tags"]["attention"]) == {*SPOTS}
    write_labels(fitted, labels, range(TRAINED, 300))
    tested = tagger.evaluate(fitted / "train.csv", fitted / "photos")["mAP"]
    assert tested > 0.97 and tested - 0.08 < facts["estimate"]["mAP"] <= tested
    hits = []
    for number, tag in np.argwhere(labels[TRAINED:260]) + [TRAINED, 0]:
        maps = tagger.heatmaps(fitted / f"photos/{number}.png")
        heat = maps[tagger.classes.index(list(SPOTS)[tag])]
        hits.append(divmod(heat.argmax(), 6) == tuple(cells[number, tag]))
    assert (maps.shape, maps.dtype) == ((2, 6, 6), np.float32) and np.mean(hits) > 0.9


def test_a_plain_refit_keeps_the_trained_head_for_the_tags_that_it_knows(
    fitted, spots, monkeypatch
):
    monkeypatch.setattr(Engine, "train", None)
    labels = np.c_[spots[1][:, ::-1], np.arange(300) % 2]
    write_labels(fitted, labels, range(250), ["green", "red", "odd"])
    assert command("fit", model_dir=fitted / "m") == 0
    model, earlier = load_model(fitted / "m"), load_model(fitted / "m/previous")
    prefix = attention.prefix_of(attention.ATTENTION)
    kept = dict(zip(model.classes.names, model.weights[prefix + attention.KEPT], strict=True))
    assert kept["odd"] == 1 and max(kept["red"], kept["green"]) < 0.5
    name = prefix + attention.member_prefix(4) + attention.HIDDEN
    assert np.array_equal(model.weights[name], earlier.weights[name])
    assert (np.load(fitted / "m/voted.npy")["fold"] == UNSEEN).sum() == 30


def test_a_vote_never_comes_from_a_member_that_has_seen_the_photos_group():
    class Images:
        def __len__(self):
            return 6

        def fingerprints(self):
            return np.arange(6, dtype=np.uint64)

    voted = np.rec.fromarrays([np.arange(4), [0, 1, 2, UNSEEN]], VOTED_TYPE)
    members, is_fair = TrainedHeads({}, {}, voted).members(Images(), np.array([7, 7, 8, 9, 8, 5]))
    assert is_fair.tolist() == [False, False, True, True, True, True]
    assert members[2:].tolist() == [2, UNSEEN, 2, UNSEEN]


@pytest.mark.parametrize("kind", ["onnx", "litert", "savedmodel"])
def test_every_export_has_the_trained_heads_heat_maps_and_unfamiliar(tuned, kind, tmp_path):
    tagger, photos = polytag.load(tuned / "m"), new_photos(tuned)[:20]
    exported = polytag.load(tagger.export(tmp_path / "e", format=kind, keep_exemplars=True))
    np.testing.assert_allclose(exported.scores(photos), tagger.scores(photos), atol=1e-3)
    np.testing.assert_allclose(exported.unfamiliar(photos), tagger.unfamiliar(photos), atol=0.01)
    pixels = np.full((SIDE, SIDE, 3), 100, np.uint8)
    pixels[4:8, 16:20] = SPOTS["red"]
    heat = exported.heatmaps(pixels)[tagger.classes.index("red")]
    assert abs(np.subtract(divmod(heat.argmax(), 8), (1.5, 5.5))).max() <= 1.5


@pytest.fixture(scope="module")
def tuned(spots, tmp_path_factory):
    """Its attention has had next to no training, so that the tuned blocks have something to add."""
    folder = tmp_path_factory.mktemp("tuned") / "own"
    shutil.copytree(spots[0], folder, ignore=shutil.ignore_patterns("m"))
    with pytest.MonkeyPatch.context() as patch:
        helpers.know_the_machine(patch)
        quick_heads(patch, folds=2)
        patch.setitem(head_training.RECIPES, attention.ATTENTION, Recipe(1, (25, 25), 1.0, 0.02))
        assert fit(folder) == 0
    return folder


def test_tuned_blocks_are_a_branch_beside_the_frozen_backbone(tuned):
    weights, start = load_model(tuned / "m").weights, load_pretrained(str(TRANSFORMERS / "dinov2"))
    name = "blocks/3/mlp/in/kernel"
    own = weights[attention.prefix_of(attention.TUNED) + attention.member_prefix(0) + name]
    assert np.array_equal(weights[name], start.weights[name])
    assert 0 < abs(own - weights[name]).max() < 0.1


def test_a_default_export_measures_its_head_with_out_of_fold_votes(fitted, tmp_path, monkeypatch):
    monkeypatch.setattr(shipped_head, "_ENOUGH", 1)
    tagger, photos = polytag.load(fitted / "m"), new_photos(fitted)
    exported = polytag.load(tagger.export(tmp_path / "e", format="onnx"))
    about = read_json(tmp_path / "e/polytag.json")
    assert about["training_descriptors"] == 0 and 20 < about["distillation"]["images"] < 70
    assert abs(exported.scores(photos) - tagger.scores(photos)).mean() < 0.02


def test_a_box_is_tagged_by_the_spots_within_it(fitted):
    pixels = np.full((SIDE, SIDE, 3), 100, np.uint8)
    pixels[4:8, 4:8] = SPOTS["red"]
    Image.fromarray(pixels).save(fitted / "a.png")
    (boxes := fitted / "b.csv").write_text("name,x0,y0,x1,y1\na.png,0,0,12,12\na.png,12,12,24,24")
    flags = {"images": fitted / "a.png", "boxes": boxes, "result": fitted / "r.jsonl"}
    assert command("predict", model_dir=fitted / "m", **flags) == 0
    inside, outside = map(json.loads, (fitted / "r.jsonl").read_text().splitlines())
    assert inside["tags"]["red"] > outside["tags"]["red"]


@pytest.mark.parametrize("kind", ["single label", "a group with unknown labels", "missing tags"])
def test_attention_learns_from_any_kind_of_labels(unfitted, spots, monkeypatch, kind):
    quick_heads(monkeypatch, folds=1)
    monkeypatch.setattr(search.Search, "_tuned_blocks", lambda self, version: version)
    red, green = spots[1].T > 0
    words, gaps = np.where(red, "red", "plain"), np.arange(300) % 4 == 0
    header, cells, flags = {
        "single label": ("tags", words, {}),
        "a group with unknown labels": (
            "shade,other",
            np.char.add(np.where(gaps, "", words), np.where(green, ",green", ",bare")),
            {"label_columns": "shade,other"},
        ),
        "missing tags": (
            "tags",
            np.char.add(np.where(red & ~gaps, "red ", ""), np.where(green, "green", "")),
            {"missing_tags": True},
        ),
    }[kind]
    rows = (f"{number}.png,{cells[number]}" for number in range(TRAINED))
    (unfitted / "train.csv").write_text("\n".join([f"image,{header}", *rows]))
    assert fit(unfitted, **flags) == 0 and "trained_tags" in read_json(unfitted / "m/fit.json")
    tagger = polytag.load(unfitted / "m")
    scores = tagger.scores(new_photos(unfitted))[:, tagger.classes.index("red")]
    assert np.mean((scores > 0.5) == red[TRAINED:]) > 0.9


def test_ctrl_c_saves_the_best_so_far_and_the_next_run_goes_on(unfitted, monkeypatch, capsys):
    quick_heads(monkeypatch, folds=2)
    monkeypatch.setattr(search.Search, "_tuned_blocks", lambda self, version: version)
    train, runs, train_steps = HeadTrainer.train, [], Engine.train

    def interrupted(self, fold, work):
        train(self, fold, work)
        raise KeyboardInterrupt

    def counted(self, model_fn, input_fn, controller):
        runs.append(controller.run.folder.last.exists())
        return train_steps(self, model_fn, input_fn, controller)

    monkeypatch.setattr(Engine, "train", counted)
    with monkeypatch.context() as patch:
        patch.setattr(HeadTrainer, "train", interrupted)
        assert fit(unfitted) == 130
    assert (
        read_json(unfitted / "m/fit.json")["unfinished"] and polytag.load(unfitted / "m").estimate
    )
    assert fit(unfitted) == 0 and runs == [False, True, False]
    finished = read_json(unfitted / "m/fit.json")
    assert "unfinished" not in finished and "trained_tags" in finished

    monkeypatch.setattr(HeadTrainer, "train", interrupted)
    assert fit(unfitted, minutes=5) == 130
    assert "the current version stays" in capsys.readouterr().err
    assert read_json(unfitted / "m/fit.json") == finished


@pytest.mark.parametrize(("spare", "steps"), [(1000, [100, 200]), (-1, [100])])
def test_attention_that_helps_is_trained_for_longer_if_there_is_time(
    unfitted, monkeypatch, spare, steps
):
    quick_heads(monkeypatch, folds=1)
    monkeypatch.setattr(improvement, "_WORTH_MORE_STEPS", 0.05)
    monkeypatch.setattr(search.Search, "_tuned_blocks", lambda self, version: version)
    reached, train_steps = [], Engine.train

    def counted(*arguments):
        run = train_steps(*arguments)
        reached.append(run.step)
        monkeypatch.setattr(Budget, "deadline", lambda self, reserve: time.monotonic() + spare)
        return run

    monkeypatch.setattr(Engine, "train", counted)
    assert fit(unfitted) == 0 and reached == steps
    assert "trained_tags" in read_json(unfitted / "m/fit.json")


def test_the_photos_choose_the_backbone_against_the_ladder(unfitted, monkeypatch, tmp_path, capsys):
    """At 4 px one patch is the whole picture, and a spot is lost in it."""
    vit, dinov2 = (str(TRANSFORMERS / name) for name in ("vit", "dinov2"))
    blind, seeing = (
        choice.Candidate(source, load_pretrained(source).backbone, size)
        for source, size in ((vit, 4), (dinov2, SIDE))
    )
    for owner, name, value in (
        (search, "FEWEST_TO_TRY", 100),
        (trials, "FIRST_ROUND", 110),
        (improvement, "FEWEST_IMAGES", 1000),
    ):
        monkeypatch.setattr(owner, name, value)
    monkeypatch.setattr(search.Search, "_picture_side", lambda self: 0)
    for number, ladder in enumerate([[blind, seeing], [seeing, blind]]):
        monkeypatch.setattr(choice, "LADDER", ladder)
        folder = tmp_path / str(number)
        assert fit(unfitted, model_dir=folder, pretrain_ckpt=None, image_size=None) == 0
        facts = read_json(folder / "fit.json")
        assert (facts["choice"]["source"], facts["images"]) == (dinov2, TRAINED)
        assert "mAP on 110 photos" in capsys.readouterr().err and not (folder / "previous").exists()


def test_tags_in_details_get_a_larger_size_that_a_refit_keeps(unfitted, monkeypatch, capsys):
    quick_heads(monkeypatch, folds=1)
    monkeypatch.setattr(search, "FEWEST_TO_TRY", 100)
    monkeypatch.setattr(search.Search, "_tuned_blocks", lambda self, version: version)
    assert fit(unfitted, image_size=None) == 0
    assert read_json(unfitted / "m/fit.json")["choice"]["image_size"] == SIDE
    assert command("fit", model_dir=unfitted / "m") == 0
    assert f"{TRAINED} of {TRAINED} images are in the cache" in capsys.readouterr().err


def test_explain_draws_the_tags_and_names_similar_photos(fitted, spots, capsys):
    number = next(n for n in range(TRAINED, 300) if spots[1][n].all())
    flags = {"model_dir": fitted / "m", "images": fitted / f"photos/{number}.png"}
    for _ in range(2):  # It replaces its own picture.
        assert command("explain", **flags, result=fitted / "why.png") == 0
    lines = capsys.readouterr().out.splitlines()[:8]
    assert {line.split(":")[0] for line in lines[:2]} == {"'red'", "'green'"}
    assert all(line.startswith("similar: ") for line in lines[2:7])
    assert Image.open(fitted / "why.png").size == (1400, 700)
    photo = (fitted / "photos/0.png").read_bytes()
    assert command("explain", **flags, result=fitted / "photos/0.png") == 1
    assert command("explain", **flags, result=fitted / "why.png", tag="blue") == 1
    assert (fitted / "photos/0.png").read_bytes() == photo


def test_predict_says_which_photos_are_unfamiliar(fitted):
    (folder := fitted / "new").mkdir()
    Image.new("RGB", (SIDE, SIDE), "yellow").save(folder / "strange.png")
    for path in new_photos(fitted):
        shutil.copy(path, folder)
    for result in ("r.jsonl", "r.csv", "r.jsonl", "r.csv"):
        flags = {"model_dir": fitted / "m", "images": folder, "result": fitted / result}
        assert command("predict", "--unfamiliar", **flags) == 0
    *own, strange = map(json.loads, (fitted / "r.jsonl").read_text().splitlines())
    assert strange["unfamiliar"] == 1 and 0.3 < np.median([row["unfamiliar"] for row in own]) < 0.7
    assert helpers.read_csv(fitted / "r.csv")[-1]["unfamiliar"] == "1.0"


def test_the_reports_viewer_shows_heat_maps_and_similar_photos(fitted, browser):
    browser.get((fitted / "m/report.html").as_uri() + "#overview/photo/0")
    picture = browser.find_element(By.ID, "viewer-picture")
    plain, name = picture.get_attribute("src"), browser.find_element(By.CLASS_NAME, "name").text
    browser.find_element(By.CSS_SELECTOR, "#maps button").click()
    helpers.wait_for(lambda: picture.get_attribute("src") != plain)
    similar = browser.find_elements(By.CSS_SELECTOR, "#similar a")
    assert len(similar) == 4
    other = similar[0].find_element(By.CLASS_NAME, "note").text
    similar[0].click()
    assert browser.find_element(By.CLASS_NAME, "name").text.split()[0] == other != name.split()[0]
