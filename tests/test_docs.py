"""Runs the manual's examples. `python -m tests.test_docs` rewrites docs/flags.md."""

import functools
import re
import shlex

import pytest
from PIL import Image

import polytag
from polytag import flags
from polytag.losses import LOSSES
from polytag.models.backbones import BACKBONES
from polytag.support.options import Scope
from tests.helpers import (
    ROOT,
    TRANSFORMERS,
    blocks,
    coloured_images,
    command,
    history,
    parse_flags,
    unavailable,
)

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

SMALL_STUDENT = [f"--pretrain_ckpt={TRANSFORMERS / 'vit'}", "--image_size=16", "--max_iter=2"]


def flag_page():
    lines = ["# Flags of `train.py`", "", "Every other command lists its own with `--help`.", ""]
    lines += [f"- **{s.name.lower()}**: a resumed run {s.value}." for s in Scope]
    values, groups = flags.define_all()
    for title, names in groups.items():
        options = [flags.OPTIONS.get(name) for name in names]
        lines += ["", f"## {title}", ""]
        if options[0] and not options[0].tagger_only:
            lines += ["The [Python API](api.md) takes these too.", ""]
        lines += ["| Flag | Meaning | On resume |", "|---|---|---|"]
        for name, option in zip(names, options, strict=True):
            text = re.sub(r"--[a-z_0-9=]+", r"`\g<0>`", values[name].help)
            lines.append(f"| `--{name}` | {text} | {option.scope.name.lower() if option else ''} |")
    return "\n".join(lines) + "\n"


def test_the_flag_page_is_current():
    assert (ROOT / "docs/flags.md").read_text() == flag_page()


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([^)#:]+)#?([^):]*)\)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)
            if anchor:
                titles = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
                assert anchor in ["-".join(re.findall(r"\w+", title.lower())) for title in titles]


def test_every_documented_training_command_parses():
    found = [
        m
        for page in PAGES
        for m in re.findall(r"polytag train (--[^\n'`]*)", page.read_text().replace("\\\n", " "))
    ]
    assert len(found) > 5
    for arguments in found:
        assert parse_flags(shlex.split(arguments)).given


@pytest.fixture
def workspace(known_machine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").mkdir()
    rows = ["image,tags"]
    for number, (pixels, labels) in enumerate(zip(*coloured_images(50), strict=True)):
        Image.fromarray(pixels).save(f"photos/{number}.jpg")
        rows.append(
            f"{number}.jpg," + " ".join(n for n, on in zip("rgb", labels, strict=False) if on)
        )
    (tmp_path / "tags.csv").write_text("\n".join(rows))
    (tmp_path / "test.csv").write_text("\n".join(rows[:20]))
    (tmp_path / "unlabelled").mkdir()
    Image.effect_noise((24, 20), 60).save("unlabelled/new.jpg")
    (tmp_path / "labelled.csv").write_text("name,tags,model_note\n0.jpg,g,\n")
    (tmp_path / "corrections.csv").write_text("name,class,value\n1.jpg,g,1\n")
    (tmp_path / "rename.csv").write_text("old,new\nr,red\n")
    (tmp_path / "names.txt").write_text("r\ng\nb\n")
    (tmp_path / "boxes.csv").write_text("name,x0,y0,x1,y1\n0.jpg,2,2,12,12\n")
    return tmp_path


def run_blocks(*pages, more=()):
    fit = functools.partial(polytag.fit, pretrain_ckpt=TRANSFORMERS / "siglip")
    for page in pages:
        for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
            if line.startswith("polytag "):
                words = shlex.split(line, comments=True)[1:]
                fits = words[0] == "fit" or "--recipe=auto" in words
                extra = [f"--pretrain_ckpt={TRANSFORMERS / 'siglip'}"] if fits else more
                words += SMALL_STUDENT if words[0] == "distill" else []
                assert command(*words, *(extra if fits or words[0] == "train" else ())) == 0, line
        for code in blocks(page, "python"):
            exec(code.replace("polytag.fit(", "fit("), {"fit": fit})


def test_the_manual(workspace, tiny):
    run_blocks("docs/data.md", "docs/training.md", "docs/using.md", "docs/api.md")
    run_blocks("docs/deploying.md", "docs/python.md")
    assert (workspace / "report.html").exists() and (
        workspace / "two_outputs/history.json"
    ).exists()


def test_the_quick_start_and_fine_tuning(workspace):
    from polytag.support.errors import UserError
    from polytag.tagger.model.loading import load_pretrained

    try:
        load_pretrained("timm/resnet18.a1_in1k")
    except UserError as error:
        unavailable(str(error))
    small = ["--pretrain_ckpt=timm/resnet18.a1_in1k", "--image_size=32", "--epochs=2"]
    run_blocks("README.md", "docs/fit.md", "docs/fine-tuning.md", more=small)
    run_blocks("docs/second-round.md", "docs/refits.md", "docs/distilling.md")
    assert len((workspace / "tags.jsonl").read_text().splitlines()) == 50


@pytest.mark.usefixtures("documented_parts")
@pytest.mark.slow
def test_the_development_pages_backbone_and_loss_train(data, tmp_path, monkeypatch):
    monkeypatch.setitem(BACKBONES, "patches", "documented_parts:Patches")
    monkeypatch.setitem(LOSSES, "brier", "documented_parts:Brier")
    settings = {"architecture": "patches", "loss": "brier", "epochs": 3}
    assert command("train", **settings, data_dir=data, model_dir=tmp_path / "model") == 0
    first, *_, last = history(tmp_path / "model")
    assert last["loss"] < first["loss"]


if __name__ == "__main__":
    (ROOT / "docs/flags.md").write_text(flag_page())
