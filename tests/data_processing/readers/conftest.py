import hashlib
import json
import shlex
from pathlib import Path
from typing import NamedTuple

import pytest
from PIL import Image

from polytag.data_processing.records.split import open_split
from tests.helpers import command

FOUR = ["p1.jpg", "p2.jpg", "p3.jpg", "p4.jpg"]


class Outcome(NamedTuple):
    splits: dict  # Each split's labels by image; empty after a refusal.
    said: str

    @property
    def labels(self):
        """Of all splits, by the image's bare name."""
        rows = (row for split in self.splits.values() for row in split.items())
        return {Path(name).name: labels for name, labels in rows}

    @property
    def alerts(self):
        lines = self.said.splitlines()
        return "\n".join(line for line in lines if line.startswith(("warning", "error")))


def labels_in(folder):
    split = open_split(folder)
    rows = {record.name: record.dense(split.class_num) for record in split.read()}
    names = split.manifest.classes
    return {
        name: {tag: round(float(value), 6) for tag, value in zip(names, row, strict=True) if value}
        for name, row in rows.items()
    }


@pytest.fixture
def read(tmp_path, capsys, monkeypatch):
    """Writes files and pictures into a new working folder, and converts them.

    `--labels` is the first file unless the flags have it; `--labels=` leaves it out.
    `before` is given a function that converts in the same folder.
    """

    def convert(files, flags="", images=FOUR, before=None):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        (folder / "images").mkdir(parents=True)
        monkeypatch.chdir(folder)
        for name in images:
            Path("images", name).parent.mkdir(parents=True, exist_ok=True)
            pixels = hashlib.sha256(name.encode()).digest() * 6
            Image.frombytes("RGB", (8, 8), pixels).save(Path("images", name))
        for name, content in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            text = content if isinstance(content, str | bytes) else json.dumps(content)
            Path(name).write_bytes(text.encode() if isinstance(text, str) else text)
        first = f"--labels={next(iter(files), '')}"
        usual = "--output=out/train", "--images=images", "--workers=1"
        if before:
            before(lambda *more: command("convert", *usual, first, *more))
        capsys.readouterr()
        status = command("convert", *usual, first, *shlex.split(flags))
        said = capsys.readouterr()
        written = [] if status else sorted(Path("out").glob("*"))
        return Outcome({path.name: labels_in(path) for path in written}, said.err + said.out)

    return convert
