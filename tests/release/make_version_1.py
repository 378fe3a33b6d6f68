"""Writes `version_1/` with the code of commit 7cb4d8f. Run it once on each TensorFlow line:

git worktree add ../release 7cb4d8f
PYTHONPATH=../release .venv/bin/python tests/release/make_version_1.py
PYTHONPATH=../release .venv-estimator/bin/python tests/release/make_version_1.py
"""

import contextlib
import importlib
import json
import os
import shutil
import tempfile
import typing
from pathlib import Path

import numpy as np
from PIL import Image

RUNS = {
    "native": "--architecture=standard --head=cosine --vpl --loss=bce --optimizer=adamw "
    "--ema_decay=0.9 --ohem=epoch --lr_schedule=cosine",
    "estimator": "--head=csra --csra_lambda=0.2",
}
COMMON = (
    "--resnet_size=18 --image_size=32 --batch_size=8 --max_iter=6 --max_to_keep=1 --lr=0.002 "
    "--keep_best=top5 --exemplars"
)
CLASSES = ["red", "green", "blue", "not red", "café", "noise"]
SPELLINGS = ["", "0", "1", "0.5", "3.0", "64", "1e5", "1e-3", "2, 1", "val,test", "mAP"]


def module(name):
    return importlib.import_module(name)


def command(line):
    assert module("tools.commands").dispatch(line.split(), "") == 0


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def write(path, content):
    """A line per entry."""
    rows = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
    Path(path).write_text("{\n" + ",\n".join(rows) + "\n}\n")


def make_records():
    random, rows = np.random.RandomState(0), [",".join(["image", *CLASSES])]
    Path("photos").mkdir()
    for number in range(32):
        tags = (random.rand(len(CLASSES)) < 0.4).astype(float)
        tags[3], tags[5] = 1 - tags[0], random.choice([0, 0.8, -1])
        pixels = random.randint(0, 100, (10, 12, 3)) + 150 * tags[:3]
        Image.fromarray(pixels.astype(np.uint8)).save(f"photos/{number}.png")
        rows.append(",".join([f"{number}.png", *(f"{value:g}" for value in tags)]))
    Path("labels.csv").write_text("\n".join(rows) + "\n", encoding="utf-8")
    command("convert --images=photos --labels=labels.csv --output=data/train --val_fraction=0.25")


def make_tagger(engine, scratch):
    command(f"train --data_dir=data --model_dir={engine} --engine={engine} {COMMON} {RUNS[engine]}")
    command(f"calibrate --data_dir=data --model_dir={engine} --prior_adjust=0.3")
    expected = {}
    for flags in ("", "--threshold=0", "--threshold=0 --weights=last"):
        command(f"predict --model_dir={engine} --images=data/val --result={scratch}/p {flags}")
        expected[flags] = {line["name"]: line["tags"] for line in read_lines(f"{scratch}/p")}
    longer = shutil.copytree(engine, f"{scratch}/longer")
    command(f"train --data_dir=data --model_dir={longer} --max_iter=9")
    expected["resumed"] = json.loads(Path(longer, "history.json").read_text())["epochs"][-1]
    write(f"{engine}.json", expected)


def make_own_model(engine, scratch):
    polytag, keras = module("polytag"), module("keras")

    def model_fn(features, labels, mode, params):
        hidden = params.part("dense", lambda: keras.layers.Dense(4))(features)
        return polytag.Spec(hidden @ params.variable("w", [4, 2], 0.1), "bce")

    features = np.random.RandomState(0).randn(16, 3)
    data, folder = (features, features[:, :2] > 0), f"{engine}_model_fn"
    polytag.train(model_fn, data, model_dir=folder, engine=engine, batch_size=4, epochs=2, lr=0.1)
    expected = {"predictions": polytag.predict(model_fn, features, model_dir=folder).tolist()}
    longer = shutil.copytree(folder, f"{scratch}/longer_model_fn")
    expected["resumed"] = polytag.train(model_fn, data, model_dir=longer, epochs=3)[-1]
    write(f"{folder}.json", expected)


def accepted_spellings(name, kind):
    spellings = ["true", "False", "1", "0"] if kind is bool else SPELLINGS
    if typing.get_origin(kind) is typing.Literal:
        spellings = [f(str(choice)) for choice in typing.get_args(kind) for f in (str, str.upper)]
    found = {}
    for text in spellings:
        with contextlib.suppress(module("polytag").UserError):
            config = module("flags").parse([f"--{name}={text}"])
            found[text] = getattr(config, name) if name in config.given else None
    return found


def make_interface():
    cli, resume, api = map(module, ("support.cli", "training.resume", "training.api"))
    options = {
        name: {
            "default": item.default,
            "fixed": name in resume.FIXED,
            "per_launch": name in resume._PER_LAUNCH,
            "for_model_fn": not name.startswith(api._NOT_FOR_MODEL_FN) or name == "model_dir",
            "spellings": accepted_spellings(name, item.type),
        }
        for name, item in module("training.config").FIELDS.items()
    }
    write("options.json", options)
    commands = {}

    def record(values, *_, **__):
        for flag in values:
            parser = values[flag].parser
            limits = [getattr(parser, side, None) for side in ("lower_bound", "upper_bound")]
            taken = getattr(parser, "enum_values", [x for x in limits if x is not None])
            commands[f"{name} --{flag}"] = {"default": values[flag].default, "takes": taken}
            commands[f"{name} --{flag}"]["switch"] = values[flag].boolean
        raise SystemExit

    cli.parse = record
    for name in module("tools.commands").COMMANDS:
        with contextlib.suppress(SystemExit):
            command(name)
    write("commands.json", commands)


def main():
    module("support.runtime").load_tensorflow()
    resnet = module("models.resnet")
    resnet.FIRST_WIDTH, resnet.BLOCKS[18] = 16, (1, 1, 1, 1)
    resnet._convolutions = lambda depth, stage, stride: [(16, 3, stride), (16, 3, 1)]
    engine = "estimator" if hasattr(module("tensorflow"), "estimator") else "native"
    folder = Path(__file__).with_name("version_1")
    folder.mkdir(exist_ok=True)
    os.chdir(folder)
    if not Path("data").exists():
        make_records()
    with tempfile.TemporaryDirectory() as scratch:
        make_tagger(engine, scratch)
        make_own_model(engine, scratch)
    for logs in Path().glob("*/logs"):
        shutil.rmtree(logs)
    for lock in Path().glob("*/.lock"):
        lock.unlink()
    make_interface()


if __name__ == "__main__":
    main()
