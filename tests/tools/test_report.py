import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select
from selenium.webdriver.support.wait import WebDriverWait

from polytag.data_processing.records.split import open_split
from polytag.evaluation.figures import Figures
from polytag.evaluation.metrics import Evaluator
from polytag.evaluation.report.page import Report
from polytag.evaluation.report.scored import ScoredSplit
from polytag.evaluation.report.suspects import find_suspects
from polytag.tagger.evaluate.measurement import Scored
from tests.helpers import CLASSES, command, read_csv, wait_for

NAMES = [
    '=cmd, "x".png',
    "<img src=x onerror=alert(1)>.png",
    *(f"写真 {n}.png" for n in range(2, 30)),
]
TAGS = ["<b>sea", "-1+1", "cat"]


def shown(browser, column=1):
    cells = browser.find_elements(By.CSS_SELECTOR, f"#classes td:nth-child({column})")
    return [cell.text for cell in cells]


def text(browser, name):
    return browser.find_element(By.ID, name).text


def until_shown(browser, name, wanted=True):
    WebDriverWait(browser, 20, 0.02).until(
        lambda _: browser.find_element(By.ID, name).is_displayed() == wanted
    )


def press(browser, *keys):
    ActionChains(browser).send_keys(*keys).perform()


def tab_to(browser, words):
    for _ in range(60):
        press(browser, Keys.TAB)
        if words in browser.switch_to.active_element.text:
            return press(browser, Keys.ENTER)
    pytest.fail(f"the keyboard does not reach {words}")


def write_report(folder, split, names, scores, labels, **more):
    thresholds, evaluator = np.full(len(names), 0.5, np.float32), Evaluator(len(names))
    evaluator.add(scores, labels)
    scored = [
        ScoredSplit("val", split).filled(
            Scored(scores[part], None, labels[part]) for part in (slice(2), slice(2, None))
        )
    ]
    suspects, figures = find_suspects(scored, thresholds, 500), Figures(evaluator.result())
    report = Report(folder, names, [], thresholds, figures, "weights", scored, suspects, **more)
    report.write_page(folder / "r.html", "r.csv")
    return (folder / "r.html").as_uri()


@pytest.fixture
def rounds(tmp_path, monkeypatch):
    """Writes a report of 30 photos, in which the model is right but for the given cells."""
    monkeypatch.chdir(tmp_path)
    for number, name in enumerate(NAMES):
        Image.new("RGB", (900, 600), (8 * number, 90, 0)).save(name)
    rows = ({"file_name": name, "labels": [TAGS[at % 3]]} for at, name in enumerate(NAMES))
    Path("tags.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("classes.txt").write_text("\n".join(TAGS))
    assert convert() == 0
    split = open_split("data/train")
    records = list(split.read())

    def report(wrong):
        labels = np.stack([record.dense(3) for record in records])
        scores = 0.1 + 0.8 * labels
        for (photo, tag), score in wrong.items():
            scores[[record.name for record in records].index(NAMES[photo]), tag] = score
        return write_report(tmp_path, split, TAGS, scores, labels)

    return report


def convert(**flags):
    sound = {
        "images": ".",
        "labels": "tags.jsonl",
        "classes": "classes.txt",
        "output": "data/train",
    }
    return command("convert", **sound | flags)


def downloaded(browser, folder):
    behaviour = {"behavior": "allow", "downloadPath": str(folder)}
    browser.execute_cdp_cmd("Browser.setDownloadBehavior", behaviour)
    tab_to(browser, "Download")
    wait_for((folder / "corrections.csv").exists, seconds=20)
    return folder / "corrections.csv"


def test_a_trained_models_report_needs_no_network(trained, data, tmp_path, browser):
    page = tmp_path / "report.html"
    assert command("report", model_dir=trained, data_dir=data, output=page) == 0
    browser.get("about:blank")
    browser.get_log("performance"), browser.get_log("browser")
    browser.get(page.as_uri())
    assert "On 21 photos, the model finds" in text(browser, "overview-view")
    assert text(browser, "weakest").startswith("=1+1")  # It is given at random.
    assert sorted(shown(browser)) == sorted(CLASSES)
    for descending in (False, True):
        browser.find_element(By.XPATH, "//th/button[.='AP']").click()
        assert shown(browser, 4) == sorted(shown(browser, 4), reverse=descending)
    browser.find_element(By.ID, "search").send_keys("<SCR")
    assert shown(browser) == ["<script>"]
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    urls = {
        e["params"]["request"]["url"] for e in events if e["method"] == "Network.requestWillBeSent"
    }
    assert {url for url in urls if not url.startswith("data:")} == {page.as_uri()}
    assert browser.get_log("browser") == []
    rows = read_csv(tmp_path / "report.suspects.csv")
    assert "'=1+1" in {row["tag"] for row in rows}
    assert {row["split"] for row in rows} == {"train", "val"}


def test_a_tag_shows_its_mistakes_large_and_the_back_button_returns(rounds, browser):
    browser.get(rounds({(1, 0): 0.99, (1, 1): 0.2, (3, 0): 0.3}))
    tab_to(browser, "<b>sea")
    until_shown(browser, "tag-view")
    assert "finds it in 9 of its 10 photos, and gives it to 1 photo" in text(browser, "tag-words")
    assert text(browser, "confusions") == "-1+1 was mistaken for it on 1 photo"
    assert text(browser, "mark-text") == "threshold 0.500"
    assert text(browser, "misses") == f"score 0.300\n{NAMES[3]}"

    tab_to(browser, NAMES[1])
    until_shown(browser, "viewer")
    picture = browser.find_element(By.ID, "viewer-picture")
    assert picture.get_property("naturalWidth") == 640
    assert picture.size["width"] > 600
    assert text(browser, "viewer-facts").splitlines()[:4] == [
        f"{NAMES[1]} val",
        "Tag Labelled Score Threshold Fix",
        "<b>sea no 0.990 0.500 Add",
        "-1+1 yes 0.200 0.500 Remove",
    ]
    press(browser, Keys.ESCAPE)
    until_shown(browser, "viewer", False)
    browser.back()
    until_shown(browser, "overview-view")
    assert browser.switch_to.active_element.text == "<b>sea"
    browser.forward(), browser.forward()
    until_shown(browser, "viewer")
    assert browser.get_log("browser") == []


def test_decisions_outlast_a_reload_and_a_round_and_reach_the_records(rounds, browser, tmp_path):
    browser.get(rounds({(0, 1): 1 - 1e-7, (1, 1): 1e-9, (2, 0): 0.999, (3, 0): 0.1}) + "#labels")
    asked = []
    for key in "yyn":
        asked.append((text(browser, "question"), text(browser, "suspect-tag")))
        press(browser, key)
    assert sorted(asked[:2]) == [("Add this tag?", "-1+1"), ("Remove this tag?", "-1+1")]
    browser.find_element(By.ID, "accept").click()
    assert text(browser, "tally").startswith("3 accepted, 1 rejected, 0 left")
    browser.refresh()
    press(browser, "u")
    assert text(browser, "tally").startswith("2 accepted, 1 rejected, 1 left")
    assert text(browser, "place") == "4 of 4"
    Select(browser.find_element(By.ID, "kind")).select_by_visible_text("Only remove")
    assert (text(browser, "place"), text(browser, "question")) == ("2 of 2", "Remove this tag?")

    browser.get("about:blank")
    browser.get(rounds({(5, 0): 0.99}) + "#labels")
    press(browser, "y")
    path = downloaded(browser, tmp_path / "downloads")
    cells = [cell for row in read_csv(path) for cell in row.values()]
    assert len(cells) == 9
    assert not [cell for cell in cells if cell[0] in "=-+@"]
    assert convert(corrections=path, output="fixed/train") == 0
    found = {record.name: record.positives() for record in open_split("fixed/train").read()}
    expected = {name: [at % 3] for at, name in enumerate(NAMES)}
    assert found == expected | {NAMES[0]: [0, 1], NAMES[1]: [], NAMES[5]: [0, 2]}


def test_it_fits_a_phone_in_dark_mode(rounds, browser):
    page = rounds({(1, 0): 0.99, (1, 1): 0.2})
    screen = {"width": 340, "height": 700, "deviceScaleFactor": 1, "mobile": False}
    dark = {"features": [{"name": "prefers-color-scheme", "value": "dark"}]}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", dark)
    try:
        for route, view in (
            ("", "overview-view"),
            ("#tag/0", "tag-view"),
            ("#labels", "card"),
            ("#photos", "found"),
        ):
            browser.get(page + route)
            until_shown(browser, view)
            assert browser.execute_script("return document.documentElement.scrollWidth") <= 340
        body = browser.find_element(By.TAG_NAME, "body")
        assert body.value_of_css_property("background-color") == "rgba(20, 24, 30, 1)"
    finally:
        browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": []})


def test_any_of_11166_tags_has_its_page_even_without_room_for_pictures(data, tmp_path, browser):
    random, names = np.random.RandomState(0), [f"class {n}" for n in range(11166)]
    labels = np.float32(random.rand(21, 11166) < 0.001)
    scores = np.float32(0.4 * random.rand(21, 11166)) + 0.5 * labels
    scores[3, 11165], labels[3, 11165] = 0, 1
    split = open_split(data / "val")
    browser.get(write_report(tmp_path, split, names, scores, labels, picture_megabytes=0))
    assert len(shown(browser)) == 25
    assert (tmp_path / "r.html").stat().st_size < 3e6
    browser.find_element(By.ID, "search").send_keys("11165")
    browser.find_element(By.CSS_SELECTOR, "#classes a").click()
    until_shown(browser, "no-room")
    assert text(browser, "misses") == f"no picture\nscore 0.000\n{next(split.read([3])).name}"


def test_of_two_equal_scores_the_tag_in_strange_company_is_doubted_first(data):
    labels = np.zeros((200, 4), np.float32)
    labels[:100, :2] = labels[100:, 2:] = 1
    labels[150] = 1, 0, 1, 0
    scores = 0.05 + 0.9 * labels
    scores[[7, 150], 0] = 0.05
    scored = ScoredSplit("val", open_split(data / "val")).filled([Scored(scores, None, labels)])
    first, second = find_suspects([scored], np.full(4, 0.5, np.float32), 10)
    assert (first.position, second.position) == (150, 7)
    assert first.margin > second.margin + 3


def test_any_photo_is_found_by_name_and_its_fixes_are_downloaded(rounds, browser, tmp_path):
    def click(label):
        browser.find_element(By.CSS_SELECTOR, f'#viewer [aria-label="{label}"]').click()

    browser.get(rounds({}) + "#photos")
    browser.find_element(By.ID, "find").send_keys("真 17")
    assert text(browser, "found") == NAMES[17]
    tab_to(browser, NAMES[17])
    until_shown(browser, "viewer")
    assert browser.find_element(By.ID, "viewer-picture").get_property("naturalWidth") == 640
    for label in ("Remove cat", "Add -1+1", "Undo -1+1"):
        click(label)
    browser.find_element(By.CSS_SELECTOR, "#viewer input").send_keys("<B>sea", Keys.ENTER)
    assert "cat yes → no" in text(browser, "viewer-facts")
    press(browser, Keys.ESCAPE)
    until_shown(browser, "viewer", False)
    rows = read_csv(downloaded(browser, tmp_path / "downloads"))
    assert [tuple(row.values()) for row in rows] == [
        (NAMES[17], "cat", "0"),
        (NAMES[17], "<b>sea", "1"),
    ]
    assert browser.get_log("browser") == []
