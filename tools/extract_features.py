"""Writes the pooled features of images.

  polytag extract_features --model_dir MODEL --images PHOTOS --result features.npy

An .npy result has a row per image, and features.names.txt beside it names them. Any other
result gets ML-Images' lines: the path, the label if the list has one, and the values.
"""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from polytag.support import cli
from polytag.support.files import atomic_open
from polytag.tools.model_command import DEVICE_FLAGS, Command


def _one_line(name: str) -> str:
    return name.replace("\n", "\\n").replace("\r", "\\r").replace("\t", "\\t")


def _write_array(batches: Iterator[Any], path: Path) -> None:
    """Streams the rows. NumPy pads its header so that the count can be corrected in place."""
    with atomic_open(path, "wb") as array, atomic_open(path.with_suffix(".names.txt")) as names:
        count = 0
        for pictures, rows in batches:
            features = rows["features"].astype("<f4")
            count += len(features)
            array.seek(0)
            header = {"descr": "<f4", "fortran_order": False, "shape": (count, features.shape[1])}
            np.lib.format.write_array_header_1_0(array, header)
            array.seek(0, 2)
            array.write(features.tobytes())
            names.writelines(_one_line(picture.name) + "\n" for picture in pictures)


def _write_text(batches: Iterator[Any], path: Path) -> None:
    with atomic_open(path) as stream:
        for pictures, rows in batches:
            for picture, features in zip(pictures, rows["features"], strict=True):
                label = [picture.label] if picture.label else []
                values = " ".join(f"{value:.7g}" for value in features)
                print(_one_line(picture.name), *label, values, sep="\t", file=stream)


def main(argv: Sequence[str]) -> None:
    command = Command(*DEVICE_FLAGS, pictures=True)
    command.add.text("result", "The file to write: an .npy array, or else text.")
    command.add.switch("ten_crop", "Average the corners and the centre, each also mirrored.")
    command.parse(argv, __doc__, "images", "result")
    result = Path(command.values.result)
    write = _write_array if result.suffix.lower() == ".npy" else _write_text
    write(command.infer(command.load(), command.values.ten_crop), result)


if __name__ == "__main__":
    sys.exit(cli.run(main))
