"""`polytag distill`, with tiny networks. `python -m` this file is a worker of a cluster."""

import dataclasses
import json
import os
import shutil
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import polytag
from polytag.data_processing.records.fingerprints import fingerprint
from polytag.data_processing.records.seen_images import SeenImages
from polytag.evaluation.estimate import FEWEST_GROUPS
from polytag.models.heads.mlp import HIDDEN_BIAS, OUTPUT_BIAS, OUTPUT_KERNEL
from polytag.tagger.fit.distillation import evaluation, finishing, training
from polytag.tagger.fit.distillation.student import tag_weights, wanted_outputs
from polytag.tagger.fit.distillation.teacher import Teacher, held_out_rows
from polytag.tagger.fit.distillation.training import WARM_UP, Pace
from polytag.tagger.fit.distillation.transfer_set import ImagesWithTargets
from polytag.tagger.inference.frozen_features import FrozenFeatures
from polytag.tagger.inference.training_features import as_in_training
from polytag.tagger.model.loading import load_model
from polytag.tagger.model.own_records import own_splits
from polytag.training.hooks.monitors import Progress
from polytag.training.weights_file import write_weights
from tests import helpers, shortcuts
from tests.helpers import ROOT, TRANSFORMERS, as_flags, command, contents, read_json

TAGS, PHOTOS = ["red", "green", "blue", "dull", "noise"], 400
NEW, NEW_LABELS = helpers.coloured_images(60, seed=1)


def save_photos(folder, images):
    folder.mkdir()
    for number, pixels in enumerate(images):
        Image.fromarray(pixels).save(folder / f"{number}.png")


@pytest.fixture(scope="module")
def _made(tmp_path_factory, data):
    """A fit with a group, a target and a tag of pure noise, and a MobileNet from `train`."""
    folder, (images, labels) = tmp_path_factory.mktemp("made"), helpers.coloured_images(PHOTOS)
    save_photos(folder / "photos", images)
    save_photos(folder / "more", helpers.coloured_images(320, seed=2)[0])
    rows = (f"{n}.png,{' '.join(np.array(TAGS)[row > 0])}" for n, row in enumerate(labels))
    (folder / "tags.csv").write_text("\n".join(["image,tags", *rows]))
    (folder / "classes.txt").write_text("\n".join(TAGS))
    with pytest.MonkeyPatch.context() as patch:
        helpers.know_the_machine(patch)
        helpers.shrink_network(patch)
        patch.chdir(folder)
        given = {"images": "photos", "labels": "tags.csv", "classes": "classes.txt"}
        given |= {"pretrain_ckpt": TRANSFORMERS / "dinov2_swiglu", "image_size": 16}
        given |= {"one_of": "red,dull", "recall_target": 0.7, "head": "kernel"}
        assert command("fit", **given, model_dir="teacher", precision="float32") == 0
        small = {"architecture": "mobilenetv4", "image_size": 16, "recipe": "scratch", "epochs": 4}
        assert command("train", **small, loss="bce", data_dir=data, model_dir="mobile") == 0
    return folder


@pytest.fixture
def made(_made, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(evaluation, "_TIMED_SECONDS", 0)
    return _made


def flags_for(made, **changes):
    given = {"model_dir": made / "teacher", "output": "student", "pretrain_ckpt": made / "mobile"}
    given |= {"image_size": 16, "max_iter": 60} | changes
    return {name: value for name, value in given.items() if value is not None}


def distill(made, **changes):
    return command("distill", **flags_for(made, **changes))


def scores(model_dir):
    return polytag.load(model_dir).scores(list(NEW))


@pytest.fixture(scope="module")
def _taught(_made):
    with pytest.MonkeyPatch.context() as patch:
        helpers.shrink_network(patch)
        patch.setattr(evaluation, "_TIMED_SECONDS", 0)
        assert distill(_made, output=_made / "student") == 0
    return _made / "student"


@pytest.fixture
def student(made, _taught):
    return _taught


@pytest.mark.engines
def test_it_learns_the_tags_with_their_groups_and_the_target(student):
    tagger = polytag.load(student)
    found = tagger.scores(list(NEW))
    assert tagger.classes == TAGS
    assert ((found[:, :4] > 0.5) == NEW_LABELS[:, :4]).mean() > 0.95
    np.testing.assert_allclose(found[:, 0] + found[:, 3], 1, atol=1e-5)
    assert read_json(student / "thresholds.json")["target"]["value"] == 0.7
    assert list(student.glob("logs/train/events*")) and list(student.glob("logs/val/events*"))
    assert not (student / ".distilling").exists()
    before, after = (load_model(each).weights for each in (student.with_name("mobile"), student))
    changed = {n.split(".")[1] for n in after if "blocks" in n and (after[n] != before[n]).any()}
    assert changed == {"2", "3"}


def test_neither_model_has_seen_the_photos_of_the_estimate(made, student):
    """On its own photos the teacher repeats even a tag of noise."""
    record, own = read_json(student / "distillation.json"), helpers.own_split(made / "teacher")
    held_out, seen = SeenImages.of_sample(record["held_out"]), SeenImages.read(student)
    assert held_out.count == 60 and seen.count == PHOTOS - 60
    assert (held_out.among(own.fingerprints()) != seen.among(own.fingerprints())).all()
    by_heart = polytag.load(made / "teacher").scores([record.image for record in own.read()])[:, 4]
    has_it = np.array([4 in record.positives() for record in own.read_labels()])
    assert by_heart[has_it].mean() > by_heart[~has_it].mean() + 0.05
    assert record["difference_by_tag"]["noise"]["AP"] < 0.6
    assert record["estimate"]["mAP"] == pytest.approx(record["held_out_mAP"]["student"])
    assert polytag.load(student).estimate == record["estimate"]


def test_its_estimate_does_not_pass_to_other_weights(student):
    shutil.copytree(student, "changed")
    model = load_model("changed")
    model.weights[OUTPUT_BIAS] = model.weights[OUTPUT_BIAS] + 1
    write_weights(Path("changed", model.weights_file), model.weights, model.step)
    assert polytag.load("changed").estimate is None


def test_it_holds_no_row_for_a_photo(student):
    sizes = {size for value in load_model(student).weights.values() for size in value.shape}
    assert not sizes & set(range(PHOTOS - 60, PHOTOS + 1))
    assert {path.suffix for path in student.glob("[!.]*.*")} == {".json", ".safetensors"}


def test_other_commands_find_its_held_out_photos(student, capsys):
    beside = shutil.copytree(student, student.with_name("copy"))
    assert command("calibrate", model_dir=beside, precision_target=0.6) == 0
    assert command("report", model_dir=beside, output="report.html") == 0
    assert "val: pooled precision" in capsys.readouterr().out
    training_photos, splits = own_splits(model := load_model(beside), str(beside))
    held_out, frozen = splits["val"], as_in_training(model, str(beside))
    features = polytag.load(beside).features([record.image for record in training_photos.read()])
    np.testing.assert_allclose(frozen.pooled(frozen.of(training_photos)[0]), features, atol=1e-4)
    suspects = [
        row for row in helpers.read_csv(Path("report.suspects.csv")) if row["tag"] != "noise"
    ]
    assert len(suspects) < 40  # It has read their labels.
    assert len(held_out) == 60 and not SeenImages.read(beside).among(held_out.fingerprints()).any()
    assert polytag.load(beside).unfamiliar(list(NEW)).mean() == pytest.approx(0.5, abs=0.2)
    moved = shutil.copytree(student, "moved")
    assert command("calibrate", model_dir=moved) == 1
    assert "give --data_dir or --images" in capsys.readouterr().err


@pytest.mark.engines
def test_all_in_integers_it_gives_nearly_the_same_scores(student, capsys):
    given = {"model_dir": student, "output": "phone", "format": "litert", "quantize": True}
    assert command("export", **given, full_integer=True) == 0
    assert "On 60 images" in capsys.readouterr().out
    tensors = Interpreter("phone/model.tflite").get_tensor_details()
    assert {np.dtype(each["dtype"]).kind for each in tensors} == {"i", "u"}
    (pixels,) = (each for each in tensors if each["dtype"] == np.uint8)
    assert pixels["quantization"] == (1.0, 0)
    assert 0 < abs(scores("phone") - scores(student)).mean() < 0.02
    card = Path("phone/MODEL_CARD.md").read_text()
    assert "a larger model's outputs for 340 images" in card and "Estimate for a test" in card
    Image.fromarray(NEW[0]).save("phone/photo.jpg")
    code = card.split("```python")[2].partition("```")[0]
    said = subprocess.run([sys.executable, "-c", code], cwd="phone", capture_output=True, text=True)
    assert next(iter(polytag.load("phone").tag("phone/photo.jpg"))) in said.stdout, said.stderr


def test_a_fit_cannot_be_all_integers(made, capsys):
    given = {"output": "phone", "format": "litert", "quantize": True, "full_integer": True}
    assert command("export", **given, model_dir=made / "teacher") == 1
    assert "`polytag distill" in capsys.readouterr().err
    assert command("export", **given | {"format": "onnx"}, model_dir=made / "teacher") == 2


def test_unlabelled_photos_never_bring_a_held_out_one_back(made, capsys, monkeypatch):
    """They hold the model's own files, resized copies of those, new photos and a broken file."""
    shutil.copytree(made / "photos", "all")
    for path in list(Path("all").iterdir()):
        Image.open(path).resize((48, 40), Image.Resampling.NEAREST).save(f"all/large-{path.name}")
    save_photos(Path("all/new"), NEW)
    Path("all/broken.jpg").write_text("no picture")
    assert distill(made, images="all", max_iter=1) == 0
    said = capsys.readouterr()
    assert "1 of --images cannot be read, such as 'broken.jpg'" in said.err
    seen, own = SeenImages.read(Path("student")), helpers.own_split(made / "teacher")
    names = np.array([record.name for record in own.read_labels()])
    is_seen = np.array([fingerprint(Path(f"all/large-{n}").read_bytes()) in seen for n in names])
    is_held_out = ~seen.among(own.fingerprints())
    assert is_held_out.sum() == 60 and not is_seen[is_held_out].any()
    assert is_seen[~is_held_out].mean() > 0.7  # Photos of flat noise are much alike.
    assert f"340 of the teacher's photos and {seen.count - 340} unlabelled" in said.out
    monkeypatch.setattr(FrozenFeatures, "computed", lambda *_, **__: pytest.fail("not cached"))
    monkeypatch.setattr(FrozenFeatures, "_compute", lambda self, _, rows, *__: not len(rows))
    assert distill(made, images="all", max_iter=1, overwrite=True) == 0


@pytest.mark.engines
def test_it_resumes_exactly_and_keeps_the_old_student_meanwhile(made, student, monkeypatch):
    shutil.copytree(student, "student")
    with monkeypatch.context() as patch:
        patch.setattr(Progress, "after_step", helpers.StopAt(23).after_step)
        assert distill(made, overwrite=True) == 130
    assert contents(student).items() <= contents(Path("student")).items()
    for path in Path("student").glob("[!.]*.*"):
        path.unlink()
    assert distill(made, lr=0.001) == 1  # It would lose the unfinished run.
    monkeypatch.setattr(Teacher, "outputs", lambda *_: pytest.fail("the teacher works again"))
    assert distill(made) == 0
    resumed, straight = (load_model(each).weights for each in ("student", student))
    assert [n for n in straight if not np.array_equal(resumed[n], straight[n])] == []


def test_the_time_decides_the_length(made, monkeypatch):
    clock = types.SimpleNamespace(now=0.0)

    def take_a_second(*_):
        clock.now += 1

    monkeypatch.setattr(
        "polytag.tagger.fit.budget.time", types.SimpleNamespace(monotonic=lambda: clock.now)
    )
    monkeypatch.setattr(Progress, "after_step", take_a_second)
    monkeypatch.setattr(training, "WARM_UP", 30)
    assert distill(made, max_iter=None, minutes=1.9) == 0
    last = helpers.read_json(Path("student/model.json"))["flags"]["max_iter"]
    assert 60 < clock.now == last == load_model("student").step < 114


def test_an_export_teaches_with_unlabelled_photos_alone(made, capsys):
    assert command("export", model_dir=made / "teacher", output="big", format="onnx") == 0
    assert distill(made, model_dir="big") == 1
    assert "give --images" in capsys.readouterr().err
    assert distill(made, model_dir="big", images=made / "more") == 0
    said, record = capsys.readouterr(), read_json(Path("student/distillation.json"))
    assert record["estimate"] is None and "cannot be told, since the teacher has no" in said.out
    assert record["agreement"]["images"] == 32
    assert record["agreement"]["both"] > 0.5 * record["agreement"]["teacher"]
    assert ((scores("student")[:, :4] > 0.5) == NEW_LABELS[:, :4]).mean() > 0.9
    assert "target" not in read_json(Path("student/thresholds.json"))
    assert "cannot promise" in said.err


def test_a_trained_teacher_is_compared_on_its_validation_split(made, capsys):
    assert distill(made, model_dir=made / "mobile", max_iter=2) == 0
    said = capsys.readouterr().out
    assert "44 of the teacher's photos" in said and "mAP on 21 held-out photos" in said
    assert command("calibrate", model_dir="student") == 0


@pytest.mark.parametrize("loss", ["softmax", "bce"])
def test_it_keeps_a_teachers_softmax_and_its_hierarchy(made, loss, monkeypatch):
    teacher, parents = load_model(made / "mobile"), [-1, 0, -1, -1, -1]
    teacher.config = dataclasses.replace(teacher.config, loss=loss)
    teacher.classes = dataclasses.replace(teacher.classes, parents=parents, implies_parents=True)
    with monkeypatch.context() as patch:
        patch.setattr("polytag.tagger.model.loading.load_model", lambda *_: teacher)
        assert distill(made, model_dir=made / "mobile", max_iter=2) == 0
    found = scores("student")
    assert load_model("student").classes.parents == parents
    assert np.allclose(found.sum(1), 1, atol=1e-5) == (loss == "softmax")
    assert (found[:, 0] >= found[:, 1] - 1e-6).all() == (loss == "bce")


def test_it_replaces_only_a_student_and_only_when_told(made, student, capsys):
    before = contents(made)
    refusals = {
        student: "--overwrite replaces",
        made / "mobile": "no student",
        made / "teacher": "of its own",
    }
    for output, message in refusals.items():
        assert distill(made, output=output, overwrite=output != student) != 0
        assert message in capsys.readouterr().err
    assert command("fit", model_dir=student, images=made / "photos", labels=made / "tags.csv") == 1
    assert "a model from `distill`" in capsys.readouterr().err
    assert contents(made) == before


def test_two_workers_make_one_student(made, tmp_path):
    cluster, workers = {"worker": [f"127.0.0.1:{port}" for port in helpers.free_ports(2)]}, []
    given = flags_for(made, output=tmp_path / "student", max_iter=None, batch_size=32)
    for index in range(2):
        layout = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        line = [sys.executable, "-m", "tests.tagger.fit.test_distillation", *as_flags(**given)]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        workers.append(
            subprocess.Popen(line, cwd=ROOT, env=os.environ | {"TF_CONFIG": layout}, **options)
        )
    try:
        said = [worker.communicate(timeout=240)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0, 0], said
    assert "Teacher" in said[0] and "Teacher" not in said[1]
    assert load_model("student").step == 60
    assert ((scores("student")[:, :4] > 0.5) == NEW_LABELS[:, :4]).mean() > 0.9


@given(st.integers(0, 2**32 - 1), st.integers(1, 6000), st.integers(1, 40), st.floats(0, 1))
def test_only_whole_unseen_groups_are_held_out(seed, count, size, unseen_share):
    random = np.random.default_rng(seed)
    groups = random.integers(max(1, count // size), size=count).astype(np.uint64)
    is_unseen = random.random(count) < unseen_share
    rows = held_out_rows(groups, is_unseen)
    assert is_unseen[rows].all() and len(rows) <= min(0.15 * count, 500)
    assert np.array_equal(np.flatnonzero(np.isin(groups, groups[rows])), rows)
    assert not len(rows) or len(np.unique(groups[rows])) >= FEWEST_GROUPS


@given(st.integers(0, 2**32 - 1), st.integers(2, 40))
def test_tags_count_alike_and_a_constant_one_does_not_dominate(seed, tags):
    random = np.random.default_rng(seed)
    logits = random.normal(-5, random.uniform(1, 3, tags), (2000, tags))
    logits[:, 0] = -60
    weights = tag_weights(logits)
    shares = (weights * logits.var(0))[1:]
    assert shares.sum() == pytest.approx(1, abs=0.05) and shares.max() < 2 * shares.min()
    assert weights[0] * logits.var(0).mean() < 20 * shares.mean()
    assert np.isfinite(tag_weights(logits[:1])).all()


def taught_with(student, logits):
    kind = [("logits", "f", (len(TAGS),)), ("features", "f", (1,))]
    targets = np.rec.fromarrays([logits, logits[:, :1]], kind)
    return ImagesWithTargets(helpers.own_split(student.with_name("teacher")), targets)


@pytest.mark.parametrize(
    ("best", "has_held_out", "kept"),
    [(1.2, True, 1), (0.75, True, 0.7), (0, True, 0.4), (0, False, 1)],
)
def test_only_unseen_photos_take_fine_tuning_back(student, best, has_held_out, kept, monkeypatch):
    """Training has added 1 to the hidden biases, and adding `best` gives the teacher's logits."""
    start, trained = load_model(student).weights, load_model(student)
    trained.weights[HIDDEN_BIAS] = start[HIDDEN_BIAS] + 1
    photos = taught_with(student, teachers := np.random.default_rng(0).normal(-3, 2, (400, 5)))

    def outputs_of(model, *_):
        added = (model.weights[HIDDEN_BIAS] - start[HIDDEN_BIAS]).mean()
        return types.SimpleNamespace(logits=teachers + added - best)

    monkeypatch.setattr(finishing, "outputs_of", outputs_of)
    held_out = photos if has_held_out else None
    found = finishing.finished(start, trained, lambda _: None, photos, held_out).weights
    np.testing.assert_allclose(found[HIDDEN_BIAS] - start[HIDDEN_BIAS], kept, atol=1e-5)
    changed = {name for name in start if not np.array_equal(found[name], start[name])}
    assert changed <= {HIDDEN_BIAS, OUTPUT_BIAS, OUTPUT_KERNEL}


@pytest.mark.parametrize("softmax", [False, True])
def test_a_timid_student_is_given_its_teachers_confidence(student, softmax, monkeypatch):
    model, teachers = load_model(student), np.random.default_rng(0).normal(-1, 3, (400, len(TAGS)))
    if softmax:
        model.config = dataclasses.replace(model.config, loss="softmax")
        model.classes = dataclasses.replace(model.classes, one_of=[])
    photos = taught_with(student, teachers)
    timid = types.SimpleNamespace(logits=teachers / 2 - 1)
    monkeypatch.setattr(finishing, "outputs_of", lambda *_: timid)
    before = model.weights
    after = finishing.finished(before, model, lambda _: None, photos, None).weights
    slopes = np.array([2] * 5 if softmax else [1, 2, 2, 1, 2])  # Red and dull are a group.
    np.testing.assert_allclose(after[OUTPUT_KERNEL], slopes * before[OUTPUT_KERNEL], rtol=0.05)
    offsets = after[OUTPUT_BIAS] - slopes * before[OUTPUT_BIAS]
    np.testing.assert_allclose(offsets, 0 if softmax else 2 * (slopes - 1), atol=0.4)


def test_a_softmax_teacher_keeps_its_order_however_large_its_logits():
    kind = [("logits", "f", (3,)), ("features", "f", (1,))]
    targets = np.array([([40, 39, 30], [0])], kind)
    model = types.SimpleNamespace(loss=types.SimpleNamespace(single_label=True))
    assert np.diff(wanted_outputs(model, targets)["logits"][0]) == pytest.approx([-1, -9])


def paced(seconds_of_step, length=100_000, start_up=10.0):
    """Returns the lengths that a run of 1,000 s goes through, and when it ends."""
    budget, step, lengths = types.SimpleNamespace(used=0.0, left=1000.0, seconds=1000.0), 0, []
    most = length
    while step < length:
        pace, fitting = Pace(budget, reserve=50, most=most, is_planned=bool(lengths)), 0
        budget.used += start_up
        while step < length and not fitting:
            budget.used += seconds_of_step(step := step + 1)
            budget.left = budget.seconds - budget.used
            fitting = pace.fitting_steps(step, length)
        lengths += [length := fitting] if fitting else []
    return lengths, budget.used


def test_a_steady_run_is_planned_once_and_uses_its_time():
    lengths, end = paced(lambda step: 0.2)
    assert len(lengths) == 1 and 940 < end <= 950


def test_a_run_that_fits_keeps_its_length():
    assert paced(lambda step: 0.2, length=2000)[0] == []


@pytest.mark.parametrize("slow_from", [WARM_UP + 1, 2000, 4000])
def test_a_machine_that_slows_down_still_ends_in_time(slow_from):
    assert 900 < paced(lambda step: 0.2 if step < slow_from else 0.4)[1] < 1000


def test_a_machine_that_speeds_up_still_uses_its_time():
    assert 850 < paced(lambda step: 0.4 if step < 300 else 0.2)[1] < 1000


def test_a_slow_moment_costs_no_steps():
    assert len(paced(lambda step: 1.0 if 120 < step < 130 else 0.2)[0]) == 1


if __name__ == "__main__":
    shortcuts.share_graphs()
    shortcuts.skip_stack_traces()
    helpers.shrink_network(changes := pytest.MonkeyPatch())
    changes.setattr(Pace, "fitting_steps", lambda _, step, length: 60 * (step == 20))
    sys.exit(command("distill", *sys.argv[1:]))
