import io
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import polytag
from polytag import UserError
from polytag.tagger.model.export_format import FORMAT
from tests.awkward import bad_files
from tests.helpers import CLASSES, ROOT, command, flip, read_json

# All that docs/deploying.md installs, and what comes with that.
ONLY_THESE = """
import sys
ALLOWED = {"polytag", "numpy", "PIL", "pillow_heif", "_pillow_heif", "onnxruntime", "xxhash",
           "tqdm", "filelock", *sys.stdlib_module_names}
class Others:
    def find_spec(self, name, *_):
        if name.partition(".")[0] not in ALLOWED and not name.startswith("_sysconfig"):
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
sys.meta_path.insert(0, Others())
import polytag
print(polytag.load("{0}/onnx").tag("{0}/photos/60.png"))
try:
    polytag.load("{0}/model")
except polytag.UserError as error:
    print(error)
"""


@pytest.fixture(scope="module", params=["model", "onnx", "savedmodel"])
def tagger(shipped, request):
    return polytag.load(shipped / request.param)


@pytest.fixture
def paths(shipped):
    return [shipped / f"photos/{number}.png" for number in range(31, 70)]


@pytest.fixture
def copied(shipped, tmp_path):
    return shutil.copytree(shipped / "onnx", tmp_path / "onnx")


@pytest.mark.parametrize(
    ("flags", "options"),
    [({}, {}), ({"top_k_pred": 2}, {"top_k": 2}), ({"threshold": 0.2}, {"threshold": 0.2})],
)
def test_the_tags_are_predicts_in_its_order(shipped, tagger, tmp_path, flags, options):
    where = {"model_dir": shipped / "model", "images": shipped / "photos"}
    assert command("predict", **where, result=tmp_path / "p", **flags) == 0
    lines = [json.loads(line) for line in (tmp_path / "p").read_text().splitlines()]
    found = tagger.tag([shipped / "photos" / line["name"] for line in lines], **options)
    assert tagger.classes == CLASSES and any(found)
    for line, tags in zip(lines, found, strict=True):
        assert tags == pytest.approx(line["tags"], abs=1e-4)
        assert list(tags.values()) == sorted(tags.values(), reverse=True)


def test_the_features_are_those_of_extract_features(shipped, tagger, paths, tmp_path):
    flags = {"model_dir": shipped / "model", "images": paths[0], "result": tmp_path / "f.npy"}
    assert command("extract_features", **flags) == 0
    np.testing.assert_allclose(tagger.features(paths[:1]), np.load(tmp_path / "f.npy"), atol=1e-4)


def test_every_form_of_an_image_scores_the_same(tagger, paths):
    data, expected = paths[0].read_bytes(), tagger.scores(paths[0])
    assert expected.shape == (5,) and expected.dtype == np.float32

    def forms():
        picture = Image.open(paths[0])
        return [str(paths[0]), data, bytearray(data), io.BytesIO(data), picture, np.array(picture)]

    np.testing.assert_allclose(tagger.scores(forms()), [expected] * 6, atol=1e-5)
    np.testing.assert_allclose([tagger.scores(each) for each in forms()], [expected] * 6, atol=1e-5)


def test_any_collection_keeps_its_order(tagger, paths):
    expected = [tagger.scores(path) for path in paths]
    stacked = np.stack([Image.open(path) for path in paths])
    for images in (paths, iter(paths), np.array(paths), stacked):
        np.testing.assert_allclose(tagger.scores(images), expected, atol=1e-5)


def test_no_images_give_empty_results(tagger, paths):
    assert (tagger.tag([]), tagger.scores([]).shape) == ([], (0, 5))
    assert tagger.features([]).shape == (0, len(tagger.features(paths[0])))


def test_threads_share_a_tagger(tagger, paths):
    with ThreadPoolExecutor(8) as threads:
        found = list(threads.map(lambda start: tagger.scores(paths[start:]), range(16)))
    for start, scores in enumerate(found):
        np.testing.assert_allclose(scores, found[0][start:], atol=1e-5)


def test_a_bad_image_is_a_user_error_that_says_which(tagger, paths, tmp_path):
    for image in (*bad_files().values(), None, 7, np.zeros((3, 9, 9, 9, 9)), io.StringIO()):
        with pytest.raises(UserError, match="image 2: "):
            tagger.tag([*paths[:2], image])
    for path in (tmp_path / "gone.jpg", tmp_path, "http://127.0.0.1:9/a.jpg"):
        with pytest.raises(UserError, match=f"^{path}: "):
            tagger.scores(path)
    assert tagger.tag(paths[0], top_k=1)


@pytest.mark.parametrize("options", [{"top_k": 0}, {"top_k": 1.5}, {"threshold": 50}])
def test_a_senseless_rule_is_refused(tagger, paths, options):
    with pytest.raises(UserError, match=next(iter(options))):
        tagger.tag(paths[0], **options)


def test_an_onnx_export_runs_where_tensorflow_is_not_installed(shipped):
    script = ONLY_THESE.replace("{0}", str(shipped))
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    tags, refusal = done.stdout.splitlines()
    assert tags == str(polytag.load(shipped / "onnx").tag(shipped / "photos/60.png"))
    assert "opening a model folder lacks a package" in refusal and "pip install ." in refusal


@pytest.mark.parametrize("name", ["model.onnx", "polytag.json"])
def test_a_file_of_an_export_stands_for_it(copied, name):
    assert polytag.load(copied / name).classes == CLASSES


@pytest.mark.parametrize("name", ["model.onnx", "polytag.json"])
def test_a_damaged_or_missing_file_is_named(copied, name):
    flip(copied / name, b'"classes' if name == "polytag.json" else 0.5)
    with pytest.raises(UserError, match=name):
        polytag.load(copied)
    (copied / name).unlink()
    with pytest.raises(UserError, match=f"{name} is missing"):
        polytag.load(copied)


@pytest.mark.parametrize(
    ("change", "cause"), [({"thresholds": [0.5]}, "thresholds"), ({"scores": 1}, "scores")]
)
def test_an_unsound_description_is_refused(copied, change, cause):
    FORMAT.write(copied / "polytag.json", FORMAT.read(copied / "polytag.json") | change)
    with pytest.raises(UserError, match=cause):
        polytag.load(copied)


def test_a_newer_export_is_refused(copied):
    newer = read_json(copied / "polytag.json") | {"format_version": FORMAT.version + 1}
    (copied / "polytag.json").write_text(json.dumps(newer))
    with pytest.raises(UserError, match="newer"):
        polytag.load(copied)


def test_what_is_no_model_is_refused(shipped):
    for name, cause in (("nothing", "does not exist"), ("photos", "holds no model")):
        with pytest.raises(UserError, match=cause):
            polytag.load(shipped / name)


@pytest.mark.parametrize(
    ("kind", "cause"),
    [("savedmodel", "cannot open .*saved_model.pb"), ("ONNX", "'ONNX' is no format")],
)
def test_a_format_that_it_cannot_open_is_named(shipped, tmp_path, kind, cause):
    content = read_json(shipped / "onnx/polytag.json") | {"format": kind}
    del content["checksum"]
    (tmp_path / "polytag.json").write_text(json.dumps(content))
    with pytest.raises(polytag.UserError, match=cause):
        polytag.load(tmp_path)
