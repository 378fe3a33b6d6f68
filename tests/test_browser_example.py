"""The page in examples/browser, in Chromium and with ONNX Runtime Web, against `predict`."""

import base64
import dataclasses
import functools
import http.server
import itertools
import json
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from selenium.webdriver.support.wait import WebDriverWait

from polytag.data_processing.images.decoding import decode_photo
from polytag.data_processing.images.preprocessing import CHOICES, Preprocessing, preprocess
from polytag.evaluation.operating_point import PRECISION, RECALL, Target
from polytag.support.errors import UserError
from polytag.tagger.model.description import Classes, Description
from polytag.tagger.model.export_format import FORMAT, as_content
from polytag.tagger.model.loading import load_pretrained
from tests.helpers import ROOT, command, encoded, unavailable

EXAMPLE, NETWORK = ROOT / "examples/browser", "timm/mobilenetv4_conv_small.e2400_r224_in1k"
# The turn that each EXIF orientation undoes.
STORED_AS = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE"}
STORED_AS |= {6: "ROTATE_90", 7: "TRANSVERSE", 8: "ROTATE_270"}


class Quiet(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture
def site(browser, tmp_path):
    """A copy of the example, which a static server has and the browser shows."""
    if not (EXAMPLE / "node_modules/onnxruntime-web").exists():
        unavailable("ONNX Runtime Web is not installed; `make test` gets it with npm")
    folder = tmp_path / "site"
    shutil.copytree(EXAMPLE, folder, ignore=shutil.ignore_patterns("node_modules", "model"))
    (folder / "node_modules").symlink_to(EXAMPLE / "node_modules")
    handler = functools.partial(Quiet, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        browser.get(f"http://127.0.0.1:{server.server_port}/")
        yield folder
        server.shutdown()


def status_says(browser, text):
    WebDriverWait(browser, 60).until(lambda _: text in browser.find_element("id", "status").text)


def called(browser, module, code, *arguments):
    """Runs `code`, which has the module as `m` and the arguments as `given`."""
    script = f"const given = [...arguments]; return import('./{module}').then(async (m) => {code})"
    return browser.execute_script(script, *arguments)


def ten_photos(real_data, folder):
    """All eight orientations, one photo of 3 megapixels, and a PNG that is partly transparent."""
    folder.mkdir()
    for number, path in enumerate(sorted((real_data / "voc100/JPEGImages").iterdir())[:10], 1):
        photo, exif = Image.open(path), Image.Exif()
        photo = photo.resize((2000, 1501)) if number in (6, 9) else photo
        if number in STORED_AS:
            photo, exif[0x0112] = photo.transpose(Image.Transpose[STORED_AS[number]]), number
        if number == 10:
            photo.putalpha(Image.linear_gradient("L").resize(photo.size).point(lambda v: 3 * v))
        photo.save(folder / f"<b>{number}.{'png' if number == 10 else 'jpg'}", exif=exif)
    return sorted(folder.iterdir())


def test_it_gives_predicts_tags_for_ten_photos(site, browser, real_data, tmp_path):
    status_says(browser, "model/polytag.json is missing")
    try:
        load_pretrained(NETWORK)
    except UserError as error:
        unavailable(str(error))
    photos, model = ten_photos(real_data, tmp_path / "photos"), tmp_path / "model"
    given = {"images": real_data / "voc100/JPEGImages", "labels": real_data / "voc100/Annotations"}
    assert (
        command(
            "fit",
            **given,
            model_dir=model,
            pretrain_ckpt=NETWORK,
            head="kernel",
            image_size=224,
            precision="float32",
        )
        == 0
    )
    assert (
        command(
            "export", model_dir=model, output=site / "model", format="onnx", keep_exemplars=True
        )
        == 0
    )
    result = tmp_path / "tags.jsonl"
    assert command("predict", model_dir=model, images=tmp_path / "photos", result=result) == 0
    expected = {
        row["name"]: row["tags"] for row in map(json.loads, result.read_text().splitlines())
    }
    assert len({tuple(tags) for tags in expected.values()}) > 3

    browser.refresh()
    status_says(browser, "The model knows 20 tags")
    (broken := tmp_path / "broken.jpg").write_text("no picture")
    browser.find_element("id", "file").send_keys("\n".join(map(str, [broken, *photos])))
    WebDriverWait(browser, 60).until(
        lambda _: len(browser.find_elements("tag name", "figure")) == 11
    )
    *figures, last = browser.find_elements("tag name", "figure")
    assert last.text == "broken.jpg: this browser cannot read it as a picture"
    for figure in figures:
        wanted = expected[figure.text.split()[0]]
        names = [each.text for each in figure.find_elements("tag name", "span")]
        values = [
            float(each.get_attribute("value")) for each in figure.find_elements("tag name", "data")
        ]
        assert names == list(wanted)
        np.testing.assert_allclose(values, list(wanted.values()), atol=0.005)


def test_it_preprocesses_as_polytag_does(site, browser):
    coarse = Image.fromarray(np.random.default_rng(0).integers(0, 256, (9, 12, 3), np.uint8))
    files = [encoded(coarse.resize(size), "PNG") for size in ((31, 23), (141, 603), (11, 5))]
    kinds = (CHOICES[name] for name in ("channels", "resize", "interpolation"))
    cases = [(f, Preprocessing(24, *kind)) for kind in itertools.product(*kinds) for f in files]
    given = [(base64.b64encode(data).decode(), vars(settings)) for data, settings in cases]
    code = """Promise.all(given[0].map(async ([text, settings]) => {
        const bytes = Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
        return [...await m.preprocess(new Blob([bytes]), settings)];
    }))"""
    found = called(browser, "preprocessing.js", code, given)
    for (data, settings), values in zip(cases, found, strict=True):
        gaps = abs(preprocess(decode_photo(data, settings), settings).ravel() - np.array(values))
        assert gaps.max() <= 1 and gaps.mean() < 0.05, settings


def random_description(random, count=12):
    parents = [int(random.integers(-2, at)) if at else -1 for at in range(count)]
    parents = [max(-1, each) for each in parents] if random.random() < 0.6 else []
    siblings = {}
    for index in range(count):
        siblings.setdefault(parents[index] if parents else index // 3, []).append(index)
    one_of = [group for group in siblings.values() if len(group) > 1 and random.random() < 0.5]
    classes = Classes(list("abcdefghijkl"), parents=parents, one_of=one_of, implies_parents=True)
    is_softmax, thresholds = random.random() < 0.3, random.uniform(0.3, 0.9, count).astype("f")
    target = [None, Target(PRECISION, 0.9, False), Target(RECALL, 0.9, False)][random.integers(3)]
    offsets = random.normal(size=count).astype("f") if random.random() < 0.5 else None
    about = Description(classes, Preprocessing(8), None, is_softmax, thresholds, target, 0, offsets)
    return dataclasses.replace(about, top_k=3, target=None) if random.random() < 0.4 else about


def test_it_chooses_tags_as_polytag_does(site, browser):
    random = np.random.default_rng(0)
    cases = [(random_description(random), random.random(12, np.float32)) for _ in range(400)]
    given = [(scores.tolist(), as_content(about)) for about, scores in cases]
    found = called(browser, "tags.js", "given[0].map((each) => m.chooseTags(...each))", given)
    for (about, scores), indices in zip(cases, found, strict=True):
        assert [about.classes.names[at] for at in indices] == list(about.tags(scores[None])[0]), (
            about
        )


def test_it_knows_the_newest_format():
    assert f"FORMAT_VERSION = {FORMAT.version};" in Path(EXAMPLE, "tagger.js").read_text()
