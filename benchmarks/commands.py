"""Runs polytag's commands as a user would, and reads and writes their tables."""

import csv
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from polytag.benchmarks.harness import ROOT


def read_rows(path: Path) -> list[dict[str, str]]:
    with open(path, encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream))


def write_rows(path: Path, rows: Iterable[Sequence[object]]) -> Path:
    with open(path, "w", encoding="utf-8", newline="") as stream:
        csv.writer(stream).writerows(rows)
    return path


def run_command(name: str, *arguments: object, **values: object) -> float:
    """Returns the seconds that it took."""
    words = [*map(str, arguments), *(f"--{flag}={value}" for flag, value in values.items())]
    start = time.perf_counter()
    command = [sys.executable, "-m", name if name == "train" else f"tools.{name}", *words]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{name} failed:\n{done.stderr[-3000:]}")
    return time.perf_counter() - start
