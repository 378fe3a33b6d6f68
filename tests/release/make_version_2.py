"""Writes `version_2/` with the code of commit 2bf2dad:

git worktree add ../release 2bf2dad
PYTHONPATH=../release .venv/bin/python tests/release/make_version_2.py
"""

import importlib
import json
import os
import shutil
from pathlib import Path

import polytag

HERE = Path(__file__).resolve().parent
PHOTOS = "--images=../version_1/photos --labels=../version_1/labels.csv"


def command(line):
    assert importlib.import_module("polytag.tools.commands").dispatch(line.split(), "") == 0


def flags_of(name):
    def stop_with(values, *_, **__):
        raise SystemExit(values)

    cli = importlib.import_module("polytag.support.cli")
    parse, cli.parse = cli.parse, stop_with
    try:
        command(name)
    except SystemExit as stopped:
        values = stopped.code
    cli.parse = parse
    return {flag: values[flag].default for flag in values}


if __name__ == "__main__":
    shutil.rmtree(HERE / "version_2", ignore_errors=True)
    (HERE / "version_2").mkdir()
    os.chdir(HERE / "version_2")
    importlib.import_module("polytag.support.process").load_tensorflow()
    # A name on the hub keeps this machine's paths out of the folder.
    hub = importlib.import_module("polytag.tagger.hub")
    hub.download = lambda source, file: HERE.parent / "reference/transformers/dinov2_swiglu" / file
    command(f"fit {PHOTOS} --model_dir=model --pretrain_ckpt=owner/tiny --precision=float32")
    for kind in ("savedmodel", "onnx", "litert"):
        command(f"export --model_dir=model --output={kind} --format={kind}")
    command(f"evaluate {PHOTOS} --model_dir=model --result=evaluation.json")
    for name in ("report.html", "report.suspects.csv", ".lock"):
        Path("model", name).unlink(missing_ok=True)
    photos = [f"../version_1/photos/{number}.png" for number in range(32)]
    Path("scores.json").write_text(json.dumps(polytag.load("model").scores(photos).tolist()) + "\n")
    names = importlib.import_module("polytag.tools.commands").COMMANDS
    rows = (f"{json.dumps(name)}: {json.dumps(flags_of(name))}" for name in names)
    Path("flags.json").write_text("{\n" + ",\n".join(rows) + "\n}\n")
