"""The labelling page's routes, with a tiny network behind them."""

import io
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import urllib3
from PIL import Image

import polytag
from polytag.benchmarks.label_page import Refused
from polytag.tagger.model.label_store import LabelStore, StoreUnavailable
from tests.awkward import exif, raw_file, scene
from tests.data_processing.images.test_formats import from_a_phone
from tests.helpers import command, encoded, own_split, read_json
from tests.servers import labelling_here
from tests.tagger.fit.test_fit import SIGLIP, SMALLEST, TAGS, fit, labels, predicted  # noqa: F401

pytestmark = pytest.mark.usefixtures("known_machine")


@pytest.fixture
def truth(labels):  # noqa: F811
    return lambda name, tag: labels[int(name[:-4]), TAGS.index(tag)] > 0


def names_in(found):
    return [tile["name"] for tile in found["tiles"]]


def test_it_learns_from_grids_and_a_fit_beside_it_loses_nothing(truth, capsys):
    Path("names.txt").write_text("\n".join(TAGS))
    flags = {"model_dir": "m", "images": "photos", "pretrain_ckpt": SMALLEST, "search_ckpt": SIGLIP}
    with labelling_here(**flags, classes="names.txt") as page:
        assert page.wait()["can_search"] and page.ask("find", phrase="red")["total"] == 90
        first = [page.ask("grid", tag=tag) for tag in TAGS]
        assert {len(grid["tiles"]) for grid in first} == {48}
        assert sum(page.answer(grid, truth) for grid in first) > 40
        (beside := threading.Thread(target=command, args=["fit", "--model_dir=m"])).start()
        second = []
        while (grid := page.ask("grid"))["tiles"]:
            second.append(page.answer(grid, truth))
        beside.join()
        assert sum(second) < 15 and read_json(Path("m/fit.json"))["estimate"] is None
        assert {(tag["yes"] + tag["no"]) for tag in page.wait()["tags"]} == {90}

        (wrong,) = page.ask("find", name="17.PNG")["tiles"]
        value = int(not truth("17.png", "red"))
        page.act("confirm", labels=[[wrong["id"], "red", value]])
        assert page.wait() and names_in(page.ask("suspects"))[0] == "17.png"
        page.act("check", labels=[[wrong["id"], "red", value]])
        assert "17.png" not in names_in(page.ask("suspects"))
        page.act("check", labels=[[wrong["id"], "red", 1 - value]])
        assert names_in(page.ask("find", like=wrong["id"]))[0] == "17.png"
        assert set(names_in(page.ask("find", tag="red"))) == {
            f"{n}.png" for n in range(90) if truth(f"{n}.png", "red")
        }
        heat = np.array(page.ask("heatmap", photo=wrong["id"], tag="red"))
        assert heat.ndim == 2 and heat.min() >= 0 and heat.max() == 1
        assert all(tag["quality"]["value"] > 0.9 for tag in page.save()["tags"])
    assert own_split("m").manifest.known == [90] * 3
    assert command("history", model_dir="m") == 0 and "labelling page" in capsys.readouterr().out
    assert command("calibrate", model_dir="m") == 1 and "at random" in capsys.readouterr().err


def test_a_tag_is_added_to_a_fitted_model_and_reverted(truth):
    Path("two.csv").write_text(Path("train.csv").read_text().replace("blue", ""))
    assert fit(labels="two.csv", pretrain_ckpt=SIGLIP) == 0
    with labelling_here(model_dir="m") as page:
        assert page.wait()["photos"] == 90
        example = next(t for t in page.ask("find")["tiles"] if truth(t["name"], "blue"))
        page.act("add", tags=["blue"], labels=[[example["id"], "blue", 1]])
        page.answer(page.ask("grid", tag="blue", like=example["id"]), truth)
        assert page.save()["version"] == 2
        assert command("export", model_dir="m", output="e", format="onnx") == 0
        photos = [f"photos/{n}.png" for n in range(90)]
        for model in ("m", "e"):
            given = ["blue" in tags for tags in polytag.load(model).tag(photos)]
            assert np.mean([on == truth(f"{n}.png", "blue") for n, on in enumerate(given)]) > 0.8
        assert command("revert", model_dir="m") == 0
        assert [tag["name"] for tag in page.state()["tags"]] == ["green", "red"]


@pytest.fixture
def plain(tmp_path, monkeypatch):
    """A page without a network."""
    monkeypatch.setattr("polytag.tagger.label.background.Background._compute", lambda _: None)
    (photos := tmp_path / "photos").mkdir()
    wide = scene(240, 160)
    (photos / "phone.jpg").write_bytes(encoded(wide.resize((4000, 3000)), "JPEG", exif=exif(6)))
    (photos / "phone.heic").write_bytes(from_a_phone(scene(240, 160, 1), "HEIC", exif=exif(6)))
    (photos / "camera.nef").write_bytes(raw_file(scene(960, 640, 2), orientation=6))
    (photos / "secret.txt").write_text("private")
    with labelling_here(model_dir=tmp_path / "m", images=photos) as page:
        page.wait()
        yield page


def test_photos_are_upright_small_and_large_and_only_their_ids_lead_to_them(plain, tmp_path):
    def size(route):
        return Image.open(io.BytesIO(plain.fetch(route).data)).size

    ids = {tile["name"]: tile["id"] for tile in plain.ask("find")["tiles"]}
    sizes = {n: (size(f"photos/{own}"), size(f"photos/{own}?large=1")) for n, own in ids.items()}
    assert sizes["phone.jpg"] == ((448, 597), (1400, 1867)) and len(sizes) == 3
    assert all(width < height for both in sizes.values() for width, height in both)
    shutil.copy(tmp_path / "photos/phone.heic", tmp_path / "photos/phone.jpg")
    assert size(f"photos/{ids['phone.jpg']}?large=1") == (448, 597)
    for route in (
        "photos/phone.jpg",
        "photos/secret.txt",
        "photos/..%2Fm%2Flabels.sqlite",
        "app.py",
    ):
        assert plain.fetch(route).status == 404


def test_it_answers_only_its_own_page_with_the_token(plain):
    root, (photo, *_) = plain.link.removesuffix("secret/"), plain.ask("find")["tiles"]
    for path in ("", "state", "secre/state", "secreT/", f"photos/{photo['id']}", "%C3%A9"):
        assert urllib3.request("GET", root + path).status == 403
    other_site = {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "image"}
    for headers in ({"Host": "example.org"}, {"Origin": "http://example.org"}, other_site):
        assert plain.fetch(f"photos/{photo['id']}", headers=headers).status == 403
        assert plain.fetch("save", {}, headers=headers).status == 403
    followed = plain.fetch(
        "", headers={"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    )
    assert (
        followed.status == 200
        and "default-src 'self'" in followed.headers["Content-Security-Policy"]
    )
    assert plain.fetch("find", {"name": "x" * (1 << 20)}).status == 413
    assert plain.fetch("act", {"request": "1", "kind": "drop"}).status == 422


def test_an_action_that_is_not_on_the_disk_is_not_reported_as_done(plain, monkeypatch):
    def full(*_):
        raise StoreUnavailable("the disk is full")

    monkeypatch.setattr(LabelStore, "add", full)
    with pytest.raises(Refused, match="503.*disk is full"):
        plain.act("add", tags=["cat"])
    assert plain.state()["tags"] == []


def test_a_model_from_names_alone_goes_on_with_its_tags(truth):
    Path("names.txt").write_text("\n".join(TAGS))
    assert fit(images=None, labels=None, classes="names.txt", pretrain_ckpt=SIGLIP) == 0
    with labelling_here(model_dir="m", images="photos", pretrain_ckpt=SIGLIP) as page:
        page.wait()
        assert command("fit", model_dir="m") == 1  # No photo has a label yet.
        page.answer(page.ask("grid", tag="green"), truth)
        assert page.save()["version"] == 2
    assert own_split("m").manifest.known == [0, 48, 0] and polytag.load("m").classes == TAGS
