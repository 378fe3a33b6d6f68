"""Kills a run at random moments and checks that it ends as an undisturbed one does; and checks
that memory stays flat over 50 epochs.

  python -m benchmarks.faults [--engine=estimator]
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import psutil
from absl import flags
from safetensors.numpy import load_file

from polytag.api.conversion import convert_arrays
from polytag.benchmarks.harness import ROOT
from polytag.benchmarks.own_flags import Definer
from polytag.support import cli
from polytag.support.errors import UserError


def _start(folder: Path, name: str, *more: str) -> psutil.Popen:
    small = ["--resnet_size=18", "--image_size=16", "--batch_size=8", "--max_to_keep=2"]
    places = [f"--data_dir={folder / 'data'}", f"--model_dir={folder / name}"]
    return psutil.Popen(
        [sys.executable, "train.py", *small, *places, *more], cwd=ROOT, stderr=subprocess.DEVNULL
    )


def _wait(process: psutil.Popen, condition: Callable[[], object]) -> None:
    while not condition():
        if process.poll() is not None:
            raise UserError(f"the run ended early, with status {process.returncode}")
        time.sleep(0.01)


def _epochs(model: Path) -> list[dict]:
    path = model / "history.json"
    return json.loads(path.read_text())["epochs"] if path.exists() else []


def _kill_once(process: psutil.Popen, model: Path, chance: random.Random) -> bool:
    """During start-up, or once the run has begun a save. Returns whether a write was cut off."""
    leftovers = set(model.glob("checkpoints/.*"))
    if chance.random() < 0.15:
        time.sleep(chance.uniform(0, 8))
    else:
        _wait(process, lambda: set(model.glob("checkpoints/.*")) - leftovers)
        time.sleep(chance.uniform(0, 0.05) if chance.random() < 0.3 else chance.uniform(0, 1.5))
    _wait(process, lambda: process.poll() is None)
    process.kill()
    process.wait()
    return bool(set(model.glob("checkpoints/.*")) - leftovers or list(model.glob(".*.partial")))


def kills(folder: Path, engine: str, count: int) -> None:
    settings = (f"--engine={engine}", f"--max_iter={8 * count}", "--snapshot=3", "--lr=0.001")
    whole, killed, chance = folder / "whole", folder / "killed", random.Random(0)
    statuses = [_start(folder, whole.name, *settings).wait()]
    cut = sum(
        _kill_once(_start(folder, killed.name, *settings), killed, chance) for _ in range(count)
    )
    statuses.append(_start(folder, killed.name, *settings).wait())
    if any(statuses):
        raise UserError(f"the undisturbed and the last run ended with the statuses {statuses}")
    first, second = (load_file(model / "weights.safetensors") for model in (whole, killed))
    same = all(np.array_equal(first[n], second[n]) for n in first) and _epochs(whole) == _epochs(
        killed
    )
    print(
        f"{count} kills, {cut} in mid-write: weights and history "
        f"{'are identical' if same else 'DIFFER'}"
    )
    if not same:
        raise UserError("the killed run differs from the undisturbed one")


def memory(folder: Path, engine: str) -> None:
    process, resident = (
        _start(folder, "long", f"--engine={engine}", "--epochs=52", "--snapshot=24"),
        {},
    )
    for epoch in (10, 50):
        _wait(process, lambda: len(_epochs(folder / "long")) >= epoch)  # noqa: B023
        resident[epoch] = process.memory_info().rss / 1e6
    process.wait()
    growth = resident[50] / resident[10] - 1
    print(
        f"resident memory: {resident[10]:.0f} MB at epoch 10, {resident[50]:.0f} MB at 50 "
        f"({growth:+.1%})"
    )
    if growth >= 0.05:
        raise UserError("memory grew by 5 % or more")


def main(argv: Sequence[str]) -> None:
    values = flags.FlagValues()
    add = Definer(values)
    add.choice("engine", "native", ["native", "estimator"], "The engine to test.")
    add.integer("kills", 20, "How often to kill the run; 0 checks only memory.")
    cli.parse(values, argv, __doc__)
    with tempfile.TemporaryDirectory() as scratch:
        folder, noise = Path(scratch), np.random.default_rng(0)
        images, labels = (
            noise.integers(0, 256, (40, 20, 20, 3), np.uint8),
            noise.random((40, 5)) < 0.4,
        )
        convert_arrays(images, labels, folder / "data/train", val_fraction=0.25)
        if values.kills:
            kills(folder, values.engine, values.kills)
        memory(folder, values.engine)


if __name__ == "__main__":
    sys.exit(cli.run(main))
