import json

import numpy as np
from selenium.webdriver.common.by import By

from polytag.data_processing.records.split import open_split
from polytag.evaluation.figures import Figures
from polytag.evaluation.metrics import Evaluator
from polytag.evaluation.report.page import Report
from polytag.evaluation.report.suspects import Disagreements
from tests.helpers import CLASSES, command, read_csv


def shown(browser, column=1):
    return [
        cell.text
        for cell in browser.find_elements(By.CSS_SELECTOR, f"#classes td:nth-child({column})")
    ]


def test_report_in_a_browser(trained, data, tmp_path, browser):
    page = tmp_path / "report.html"
    assert command("report", model_dir=trained, data_dir=data, output=page) == 0
    browser.get("about:blank")
    browser.get_log("performance"), browser.get_log("browser")
    browser.get(page.as_uri())
    assert sorted(shown(browser)) == sorted(CLASSES)
    for descending in (False, True):
        browser.find_element(By.XPATH, "//th/button[.='AP']").click()
        assert shown(browser, 4) == sorted(shown(browser, 4), reverse=descending)
    browser.find_element(By.ID, "search").send_keys("<SCR")
    assert (
        shown(browser) == ["<script>"] and len(browser.find_elements(By.TAG_NAME, "polyline")) == 1
    )
    assert browser.execute_script("return [...document.images].every(image => image.naturalWidth)")
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    urls = {
        e["params"]["request"]["url"] for e in events if e["method"] == "Network.requestWillBeSent"
    }
    assert {url for url in urls if not url.startswith("data:")} == {page.as_uri()}
    assert browser.get_log("browser") == []
    rows = read_csv(tmp_path / "report.suspects.csv")
    assert "'=1+1" in {row["tag"] for row in rows} and {row["split"] for row in rows} == {
        "train",
        "val",
    }


def test_report_at_mlimages_size(data, tmp_path, browser):
    random, names = np.random.RandomState(0), [f"class {n}" for n in range(11166)]
    scores, labels = np.float32(random.rand(21, 11166)), np.float32(random.rand(21, 11166) < 0.1)
    scores[3, 7], labels[3, 7] = 0, 1
    thresholds, evaluator = np.full(11166, 0.5, np.float32), Evaluator(11166)
    found = Disagreements("val", thresholds, 50)
    for rows in (slice(0, 2), slice(2, 21)):
        evaluator.add(scores[rows], labels[rows])
        found.add(scores[rows], labels[rows])
    assert found.misses[0][2:4] == (3, 7)
    splits = {"val": open_split(data / "val")}
    Report(
        "big",
        names,
        [],
        thresholds,
        [],
        Figures(evaluator.result()),
        "weights",
        evaluator.table,
        splits,
        {"val": found},
    ).write_page(tmp_path / "r.html", "r.csv")
    browser.get((tmp_path / "r.html").as_uri())
    assert len(shown(browser)) == 25 and (tmp_path / "r.html").stat().st_size < 3e6
    browser.find_element(By.ID, "search").send_keys("11165")
    assert shown(browser) == ["class 11165"]
