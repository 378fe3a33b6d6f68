"""The labelling page in a real browser."""

import json
from pathlib import Path

import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By

from polytag.benchmarks.label_page import labelling
from tests.helpers import command, free_ports, wait_for
from tests.servers import labelling_here
from tests.tagger.fit.test_fit import SIGLIP, labels  # noqa: F401

TILES = """return [...document.querySelectorAll(".pick")]
    .map((each) => [each.title, each.getAttribute("aria-pressed") === "true"])"""


class User:
    def __init__(self, browser):
        self.browser = browser

    def find(self, selector):
        return self.browser.find_element(By.CSS_SELECTOR, selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((e) => e.textContent)"
        return self.browser.execute_script(script, selector)

    def sees(self, selector, text):
        wait_for(lambda: text in " ".join(self.texts(selector)), seconds=60)

    def types(self, *keys):
        ActionChains(self.browser, duration=0).send_keys(*keys).perform()

    def corrects(self, has_tag):
        """Goes through the grid by keyboard. Returns how many photos have the tag."""
        self.types("--")  # Smaller pictures all fit the window.
        self.sees("#confirm", "Confirm all")
        tiles = self.browser.execute_script(TILES)
        self.types(*(" " * (marked != has_tag(name)) + Keys.RIGHT for name, marked in tiles))
        return sum(has_tag(name) for name, _ in tiles)


def test_from_an_empty_folder_through_a_killed_server_to_tags(browser, labels, tmp_path):  # noqa: F811
    def is_red(name):
        return bool(labels[int(name[:-4]), 0])

    user, flags = User(browser), {"model_dir": tmp_path / "m", "port": free_ports(1)[0]}
    network = {"pretrain_ckpt": SIGLIP, "precision": "float32"}
    browser.get("about:blank")
    browser.get_log("performance")
    with labelling(**flags, **network, images=tmp_path / "photos") as page:
        browser.get(page.link)
        user.sees("#title", "90 photos")
        page.wait()
        user.types("red", Keys.ENTER)
        user.sees("#title", "Which photos show red?")
        first = user.corrects(is_red)
        user.types(Keys.ENTER)
        user.sees("#tags", f"{first} ✓")
        user.sees("#count", "of 42 marked")
        second = user.corrects(is_red)
    user.types(Keys.ENTER)
    user.sees("#connection", "not saved yet")
    assert f"{first} ✓" in user.texts("#tags")[0]
    old_tab = browser.current_window_handle
    with labelling(**flags) as page:
        user.sees("#connection", "Open the new link")
        browser.switch_to.new_window()
        browser.get(page.link)
        user.sees("#tags", f"{first + second} ✓")
        user.sees("#empty", "Every photo has a label")
        browser.close()
        browser.switch_to.window(old_tab)
        wait_for(lambda: browser.current_url == page.link, seconds=30)
        user.sees("#empty", "Every photo has a label")
        assert page.wait()["unsaved"] == 3
        user.types("u")
        user.sees("#count", f"{second} of 42 marked")  # The flips are back as well.
        user.find("#save").click()
        user.sees("#toast", "Version 1 is saved")
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    sent = [e["params"]["request"] for e in events if e["method"] == "Network.requestWillBeSent"]
    assert all(
        each["url"].startswith((f"http://127.0.0.1:{flags['port']}/", "data:")) for each in sent
    )
    browser.get("about:blank")
    assert command("predict", model_dir="m", images="photos", result="tags.jsonl") == 0
    rows = list(map(json.loads, Path("tags.jsonl").read_text().splitlines()))
    assert sum(("red" in row["tags"]) == is_red(Path(row["name"]).name) for row in rows) >= 80


@pytest.mark.usefixtures("labels")
def test_on_a_phone_only_what_was_seen_is_confirmed_and_names_stay_text(phone, monkeypatch):
    monkeypatch.setattr("polytag.tagger.label.background.Background._compute", lambda _: None)
    user, name = User(phone), "<img src=x onerror=alert(1)>" + "x" * 150
    with labelling_here(model_dir="m", images="photos", search_ckpt="none") as page:
        page.wait()
        phone.get_log("browser")
        phone.get(page.link)
        user.sees("#count", "90 of 90")
        user.find(".pick").click()
        user.find("#example-name").send_keys(name, Keys.ENTER)
        user.sees("#title", "Which photos")
        user.sees("#confirm", "seen")
        assert user.texts("#title b") == [name] and user.texts("#title b *, #tags span *") == []
        assert phone.execute_script("return document.documentElement.scrollWidth") == 320
        user.find(".pick").click()
        user.types(Keys.RIGHT, "s")
        seen = int(user.texts("#confirm")[0].split()[1])
        skipped = phone.execute_script(TILES)[1][0]
        user.find("#confirm").click()
        user.sees("#tags", "2 ✓")
        user.sees("#confirm", "seen")
        assert page.state()["tags"][0]["no"] == seen - 1 < 12
        assert skipped not in dict(phone.execute_script(TILES))
        for selector in ("#menu", "#edit-tags"):
            user.find(selector).click()
        user.find("#rename-to").clear()
        user.find("#rename-to").send_keys("__proto__", Keys.ENTER)
        user.sees("#title", "show __proto__?")
        assert phone.get_log("browser") == []
        phone.get("about:blank")
