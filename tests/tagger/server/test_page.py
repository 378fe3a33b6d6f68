import dataclasses
import json

import numpy as np
from selenium.webdriver.common.by import By

import polytag
from polytag.tagger.model.description import Classes
from tests.awkward import scene
from tests.helpers import wait_for
from tests.servers import open_export, serving_here

NAMES = ["<img src=x onerror=alert(1)>", "<b>&amp;</b>", "x" * 200, "7", "__proto__"]
DROP = """const files = new DataTransfer();
files.items.add(new File([new Uint8Array(arguments[0])], "<i>.png"));
document.body.dispatchEvent(new DragEvent("drop", {dataTransfer: files, bubbles: true}));"""


def texts(browser, selector):
    return [each.text for each in browser.find_elements(By.CSS_SELECTOR, selector)]


def status_of(browser, name):
    wait_for(lambda: texts(browser, ".status")[0].startswith(f"{name}:"), seconds=30)
    return texts(browser, ".status")[0]


def choose(browser, path):
    browser.find_element(By.ID, "file").send_keys(str(path))
    return status_of(browser, path.name)


def test_a_chosen_and_a_dropped_photo_show_their_tags(browser, server, shipped):
    browser.get("about:blank")
    browser.get_log("performance"), browser.get_log("browser")
    browser.get(server.url)
    first, second = (shipped / f"photos/{number}.png" for number in (60, 61))
    tags = polytag.load(shipped / "onnx").tag([first, second])
    assert tags[0].keys() != tags[1].keys()
    choose(browser, first)
    assert texts(browser, ".name") == list(tags[0])
    assert texts(browser, ".score") == [f"{score:.2f}" for score in tags[0].values()]
    wait_for(browser.find_element(By.CLASS_NAME, "photo").is_displayed, seconds=30)
    browser.execute_script(DROP, list(second.read_bytes()))
    status_of(browser, "<i>.png")
    assert texts(browser, ".name") == list(tags[1])
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    sent = [e["params"]["request"] for e in events if e["method"] == "Network.requestWillBeSent"]
    assert all(each["url"].startswith((server.url, "blob:", "data:")) for each in sent)
    assert browser.get_log("browser") == []


def test_several_photos_each_show_their_own_tags(browser, server, shipped):
    browser.get(server.url)
    paths = [shipped / f"photos/{number}.png" for number in range(60, 67)]
    chosen = [shipped / "train.csv", *paths]
    browser.find_element(By.ID, "file").send_keys("\n".join(map(str, chosen)))
    names = [path.name for path in chosen]
    wait_for(lambda: [t.partition(":")[0] for t in texts(browser, ".status")] == names, seconds=30)
    refused, *cards = browser.find_elements(By.CLASS_NAME, "card")
    assert "not an image" in refused.text
    expected = polytag.load(shipped / "onnx").tag(paths)
    assert [texts(card, ".name") for card in cards] == list(map(list, expected))


def test_a_refusal_is_shown_in_place_of_the_tags(browser, server, shipped):
    browser.get(server.url)
    choose(browser, shipped / "photos/60.png")
    assert "not an image" in choose(browser, shipped / "train.csv")
    assert texts(browser, ".name") == []


def test_names_stay_text_and_fit_a_phone(phone, shipped, tmp_path):
    description, network = open_export(shipped / "onnx")
    scene(1200, 900).save(tmp_path / "wide.jpg")
    every_name = dataclasses.replace(description, classes=Classes(NAMES), thresholds=np.zeros(5))
    with serving_here(every_name, network) as server:
        phone.get(server.url)
        choose(phone, tmp_path / "wide.jpg")
        wait_for(phone.find_element(By.CLASS_NAME, "photo").is_displayed, seconds=30)
    assert sorted(texts(phone, ".name")) == sorted(NAMES) and texts(phone, ".name *") == []
    assert phone.execute_script("return document.documentElement.scrollWidth") == 320
    assert "does not answer" in choose(phone, shipped / "photos/1.png")


def test_without_a_tag_it_shows_the_closest(browser, shipped):
    description, network = open_export(shipped / "onnx")
    with serving_here(
        dataclasses.replace(description, thresholds=np.full(5, 2)), network
    ) as server:
        browser.get(server.url)
        assert "no tag reaches its threshold" in choose(browser, shipped / "photos/1.png")
    assert len(texts(browser, ".name")) == 3
