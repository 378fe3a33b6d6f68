"""No output flag of any command changes a byte of an input, or of a stranger's file.

Every text flag counts as an output unless `NOT_WRITTEN` lists it, and gets its sound value from
`VALUES`. So a new command, or a new flag, joins by itself.
"""

import functools
import http.server
import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from absl import flags as absl_flags
from PIL import Image

from polytag import flags
from polytag.tagger.inference import tag_files
from polytag.tools import demo
from polytag.tools.commands import COMMANDS
from tests import helpers
from tests.helpers import command, contents, flags_of

NOT_WRITTEN = {
    *("images", "image_root", "labels", "classes", "boxes", "dictionary", "url_list", "compare"),
    *("data_dir", "tfds_name", "tfds_data_dir", "pretrain_ckpt", "split", "keep_best"),
    *("encoding", "image_column", "tag_separator", "group_column", *flags.NO_EFFECT),
    *("label_columns", "value_column", "split_column", "cell_values", "sheet", "image_ending"),
    *("pixel_range", "host", "allowed_hosts", "add_labels", "rename", "corrections", "against"),
    *("one_of", "tag", "search_ckpt"),
}
VALUES = {
    "images": "photos",
    "labels": "labels.csv",
    "url_list": "urls.txt",
    "data_dir": "data",
    "model_dir": "model",
    "overwrite": True,
    "pictures": 10,
    "result": "new/result",
    "output": "new/output",
    "save_dir": "new/photos",
    "im_list": "new/list.txt",
}
TRAINING = {"max_iter": 7, "ohem": "epoch", "keep_best": "mAP", "exemplars": True}
SHORT = {"max_iter": 1, "exemplars": False, "ohem": "none"}
MORE = {
    "train": helpers.TINY | TRAINING | {"augment": "none", "model_dir": "new/model"},
    "fit": {"model_dir": "new/model", "pretrain_ckpt": helpers.TRANSFORMERS / "dinov2_swiglu"},
    **{name: {"images": "", "labels": ""} for name in ("evaluate", "calibrate", "report")},
    "explain": {"images": "photos/a.jpg", "result": "new/result.png"},
    "distill": {"pretrain_ckpt": helpers.TRANSFORMERS / "vit", "image_size": 16, "max_iter": 1},
    "label": {"port": 0, "no_browser": True},
    "export_labels": {"model_dir": "fitted"},
    "export": {"images": "", "labels": "", "data_dir": ""},
}
POSITIONAL = {"describe": ["data/val"]}
# Each ending that makes a command write something else.
ENDINGS = {
    "explain": [".png"],
    "predict": ["", ".csv"],
    "extract_features": ["", ".npy"],
    "describe": [".png", ".svg", ".pdf"],
}


def is_text(name, flag):
    option = flags.OPTIONS.get(name)
    parser = type(option.parser if option else flag.parser)
    return parser in (absl_flags.ArgumentParser, type(flags.OPTIONS["model_dir"].parser))


OUTPUTS = [
    (name, flag)
    for name in COMMANDS
    for flag, declared in flags_of(name).items()
    if flag == declared.name and is_text(flag, declared) and flag not in NOT_WRITTEN
]
WRITING = [
    (name, flag) for name, flag in OUTPUTS if flag != "model_dir" or name in ("train", "fit")
]


def run(name, **changes):
    if "log_dir" in changes:  # It needs no long run.
        changes = SHORT | changes
    sound = {flag: value for flag, value in VALUES.items() if flag in flags_of(name)}
    return command(name, *POSITIONAL.get(name, ()), **sound | MORE.get(name, {}) | changes)


def make_inputs(url):
    Path("photos").mkdir()
    images, labels = helpers.coloured_images(3)
    for name, pixels in zip(("a.jpg", "b.png", "c.png"), images, strict=True):
        Image.fromarray(pixels).save(f"photos/{name}")
    Path("photos/bad.jpg").write_text("unreadable")
    texts = {
        "labels.csv": "name,tag\na.jpg,cat\nb.png,dog\n",
        "scores.csv": "\ufeffname,tag,score\r\na.jpg,cat,0.5\r\n",
        "labels.jsonl": json.dumps({"name": "a.jpg", "tags": {"cat": 1.0, "dog": 0.9}}) + "\n",
        "list.txt": "a.jpg\t0:1\n",
        "soft.txt": "a.jpg\t0.5 0 1\n",
        "urls.txt": f"{url}/a.jpg\t0:1\n{url}/gone.jpg\t1:1\n",
        "page.html": "<!DOCTYPE html>\n<title>Mine</title>",
        "drawing.svg": "<svg/>",
        "paper.pdf": "%PDF-1.4",
    }
    for name, text in texts.items():
        Path(name).write_text(text)
    np.save("labels.npy", labels)
    Path("foreign").mkdir()
    shutil.copy(next(Path("data/val").glob("part-*")), "foreign/train-00000-of-00001.tfrecords")
    safetensors.numpy.save_file({"w": labels}, "mine.safetensors")
    os.symlink("photos/b.png", "link.png")


@pytest.fixture(scope="module")
def _world(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("world")
    shutil.copytree(data, folder / "data")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder / "photos")
    with (
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with pytest.MonkeyPatch.context() as inside:
            inside.chdir(folder)
            helpers.shrink_network(inside)
            make_inputs(f"http://127.0.0.1:{server.server_port}")
            assert run("train", model_dir="model") == 0
            helpers.know_the_machine(inside)
            assert run("fit", model_dir="fitted") == 0
        patch.setenv("no_proxy", "127.0.0.1")
        yield folder
        server.shutdown()


@pytest.fixture
def world(_world, tiny, known_machine, tmp_path, monkeypatch):
    def instead_of_the_demos_commands(*arguments):  # They have rows of their own.
        for argument in arguments:
            if argument.startswith("--model_dir=") and "--mode=eval" in arguments:
                (model := Path(argument.partition("=")[2])).mkdir(exist_ok=True)
                if not (model / "metrics.json").exists():
                    shutil.copy("model/metrics.json", model)

    monkeypatch.setattr(demo, "_polytag", instead_of_the_demos_commands)
    # It writes nothing, and takes as long as the export.
    monkeypatch.setattr("polytag.tagger.export.comparison.compare_saved_model", lambda *_: 0)
    monkeypatch.setattr("polytag.tagger.fit.distillation.evaluation._TIMED_SECONDS", 0)
    monkeypatch.setattr("polytag.tagger.fit.distillation.steps.with_trained_head", lambda s, *_: s)
    monkeypatch.setattr("polytag.tagger.doctor.diagnosis.diagnose", lambda *_: None)
    monkeypatch.setattr("polytag.tagger.server.labelling.running.run_until_signal", lambda *_: None)
    monkeypatch.setattr("polytag.tagger.label.background.Background._compute", lambda _: None)
    monkeypatch.chdir(shutil.copytree(_world, tmp_path / "world", symlinks=True))
    return tmp_path / "world"


def test_the_table_has_the_known_outputs():
    known = {
        ("convert", "output"),
        ("train", "log_dir"),
        ("describe", "plot"),
        ("hardest", "result"),
    }
    assert known < set(WRITING) and len(WRITING) >= 13


@pytest.mark.parametrize(("name", "flag"), OUTPUTS)
def test_no_input_is_changed(world, name, flag):
    before = contents(world)
    victims = [path for path in before if "/" not in path] + ["photos/a.jpg", "photos/b.png"]
    victims += [str(p) for folder in ("model", "data/val") for p in Path(folder).glob("[!.]*.*")]
    victims += ["photos", "foreign"] + ["model"] * (flag != "model_dir")
    victims += ["data/val"] * ((name, flag) != ("convert", "output"))
    short = SHORT if name == "train" else {}
    for victim in victims:
        status, after = run(name, **short, **{flag: victim}), contents(world)
        assert before.items() <= after.items(), victim
        assert status or Path(victim).is_dir(), victim
        for path in after.keys() - before.keys():
            os.unlink(path)
        shutil.rmtree("new", ignore_errors=True)
        for folder in {"photos", "foreign", "data/val"}:
            shutil.rmtree(Path(folder, "checkpoints"), ignore_errors=True)


@pytest.mark.parametrize(("name", "flag"), WRITING)
def test_own_results_are_replaced_and_strangers_under_their_names_are_not(
    world, name, flag, capsys
):
    for ending in ENDINGS.get(name, [""]):
        target = {flag: f"target/x{ending}"}
        assert (run(name, **target), run(name, **target)) == (0, 0), capsys.readouterr().err
        written = [path for path in Path("target").rglob("[!.]*") if path.is_file()]
        assert written
        for path in {(p.parent, p.name.lstrip("0123456789")): p for p in written}.values():
            shutil.rmtree("target"), shutil.rmtree("new", ignore_errors=True)
            path.parent.mkdir(parents=True)
            path.write_text('{"epochs": [], "mAP": 0.5}\n')
            run(name, **target)
            assert path.read_text() == '{"epochs": [], "mAP": 0.5}\n', path
        shutil.rmtree("target"), shutil.rmtree("new", ignore_errors=True)


@pytest.mark.parametrize(("name", "flag"), WRITING)
def test_a_file_in_place_of_a_folder_is_named(world, name, flag, capsys):
    assert run(name, **{flag: "labels.csv/deeper/x.png"}) == 1
    assert "labels.csv is a file, not a folder" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "flag"), [pair for pair in WRITING if pair[0] != "train"])
def test_a_full_disk_is_named_and_leaves_the_old_result(world, name, flag, capsys):
    target = {flag: "target/x.png"}
    assert run(name, **target) == 0
    before = contents(world)
    if flag == "save_dir":  # Pictures that are there are not written again.
        shutil.rmtree("target")
        before = contents(world)
    if name == "demo":  # Its own files only.
        shutil.rmtree("target/x.png/native")
        before = contents(world)
    with helpers.files_limited_to(
        max(map(len, contents(world / "target").values()), default=9) // 2
    ):
        status = run(name, **target)
    after = {path: data for path, data in contents(world).items() if ".sqlite-" not in path}
    assert status == 1 and after == before
    message = capsys.readouterr().err.splitlines()[-1]
    cause = "labels.sqlite" if name in ("fit", "export_labels") else "File too large"
    assert cause in message and any(p in message for p in ("target/x.png", "new/", "fitted/"))


def test_other_files_stay_in_an_exports_folder(world):
    Path("serving/variables").mkdir(parents=True)
    for name in ("README.md", "variables/notes.txt"):
        Path("serving", name).write_text("mine")
    assert (run("export", output="serving"), run("export", output="serving")) == (0, 0)
    assert [Path("serving", n).read_text() for n in ("README.md", "variables/notes.txt")] == [
        "mine"
    ] * 2
    Path("serving/model.keras").write_text("fine-tuned since")
    assert run("export", output="serving") == 1
    assert Path("serving/model.keras").read_text() == "fine-tuned since"


@pytest.mark.parametrize(
    ("name", "more", "file"),
    [("train", {"mode": "eval", "model_dir": "model"}, "metrics"), ("calibrate", {}, "thresholds")],
)
def test_a_strangers_file_in_a_model_folder_stays(world, name, more, file):
    Path(f"model/{file}.json").write_text('{"mAP": 1, "thresholds": []}')
    before = contents(world)
    assert run(name, **more) == 1 and contents(world) == before


def test_an_empty_file_and_a_pipe_are_written_to(world):
    Path("empty").touch(), os.mkfifo("pipe")
    assert run("predict", result="empty") == 0
    with subprocess.Popen(["cat", "pipe"], stdout=subprocess.PIPE) as reader:
        assert run("predict", result="pipe") == 0
        assert reader.stdout.read() == Path("empty").read_bytes() != b""


def test_a_descriptor_is_appended_to(world):
    with open("log.txt", "a") as stream:
        print("mine", file=stream, flush=True)
        assert run("predict", result=f"/dev/fd/{stream.fileno()}") == 0
    assert len(Path("log.txt").read_text().splitlines()) == 4


def test_a_result_that_is_also_the_input_stays(world, capsys):
    assert run("predict", result="tags.csv") == 0
    assert run("predict", images="tags.csv", image_root="photos", result="tags.csv") != 0
    assert "tags.csv is an input" in capsys.readouterr().err


def test_features_are_written_again_after_the_array_was_deleted(world):
    Path("photos/bad.jpg").unlink()
    assert run("extract_features", result="f.npy") == 0
    Path("f.npy").unlink()
    assert run("extract_features", result="f.npy") == 0


@pytest.mark.parametrize("scores", [{}, {"a": 1.0, "b": 0.0}, {'"\udcff\n': 1e-05}])
def test_results_are_known_whatever_their_scores(tmp_path, scores):
    (tmp_path / "lines").write_bytes(
        tag_files.as_lines([tag_files.Tagged("x.jpg", [0.0, 1.0, 2.0, 3.0], scores)])
    )
    table = tag_files.table_header(boxes=False) + tag_files.as_rows(
        [tag_files.Tagged("x.jpg", [], scores)]
    )
    (tmp_path / "table").write_bytes(table)
    assert helpers.read_json(tmp_path / "lines")["tags"] == scores
    assert tag_files.TAGS.holds(tmp_path / "lines") and tag_files.TAGS.holds(tmp_path / "table")


def test_full_standard_output_is_a_message(data):
    with open("/dev/full", "w") as full:
        arguments = [sys.executable, "-m", "tools.describe", data / "val"]
        done = subprocess.run(arguments, cwd=helpers.ROOT, stdout=full, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (
        1,
        b"error: standard output: No space left on device\n",
    )
