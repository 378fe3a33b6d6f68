"""Writes the pooled features of images.

  polytag extract_features --model_dir MODEL --images PHOTOS --result features.npy

An .npy result has a row per image, and features.names.txt beside it names them. Any other
result gets ML-Images' lines: the path, the label if the list has one, and the values.
Run again after a kill, it continues.
"""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from polytag.data_processing.records.manifest import array_header
from polytag.data_processing.sources.pictures import Picture, find_pictures
from polytag.support import cli
from polytag.support.files import atomic_open
from polytag.support.ownership import Kind, first_lines
from polytag.tools.picture_command import PictureCommand


def _one_line(name: str) -> str:
    return name.replace("\n", "\\n").replace("\r", "\\r").replace("\t", "\\t")


class TextFeatures:
    def prepare(self, model: Any) -> object:
        return "features"

    def encode(self, pictures: list[Picture], rows: Any) -> bytes:
        lines = []
        for picture, features in zip(pictures, rows["features"], strict=True):
            label = [picture.label] if picture.label else []
            values = " ".join(f"{value:.7g}" for value in features)
            lines.append("\t".join([_one_line(picture.name), *label, values]) + "\n")
        return "".join(lines).encode(errors="backslashreplace")

    def write(self, chunks: Iterable[bytes], paths: list[Path]) -> None:
        with atomic_open(paths[0], "wb") as stream:
            stream.writelines(chunks)


class ArrayFeatures(TextFeatures):
    """A chunk is a line for each name, an empty line, and the rows."""

    def encode(self, pictures: list[Picture], rows: Any) -> bytes:
        names = "".join(_one_line(picture.name) + "\n" for picture in pictures) + "\n"
        return names.encode(errors="backslashreplace") + rows["features"].astype("<f4").tobytes()

    def write(self, chunks: Iterable[bytes], paths: list[Path]) -> None:
        """NumPy pads its header so that the count can be corrected in place."""
        with atomic_open(paths[0], "wb") as array, atomic_open(paths[1], "wb") as names:
            count = 0
            for chunk in chunks:
                lines, _, values = chunk.partition(b"\n\n")
                count += (rows := lines.count(b"\n") + 1)
                shape = count, len(values) // (4 * rows)
                array.seek(0)
                header = {"descr": "<f4", "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(array, header)
                array.seek(0, 2)
                array.write(values)
                names.write(lines + b"\n")


def _is_text_result(path: Path) -> bool:
    """Labels can be rows of numbers too, but not of numbers with six digits."""
    rows = [line.rstrip("\n").split("\t") for line in first_lines(path)]
    words = [word for row in rows for word in row[-1].split(" ")]
    return (
        all(len(row) in (2, 3) and " " in row[-1] for row in rows)
        and all(f"{float(word):.7g}" == word for word in words)
        and any(float(f"{float(word):.5g}") != float(word) for word in words)
    )


def _is_named_array(path: Path, names: Path) -> bool:
    """An array of ours is known by the list of names beside it, and that list by the array."""
    if not (path.is_file() and names.is_file()):
        return False
    with open(path, "rb") as array, open(names, "rb") as lines:
        shape, kind = array_header(array)
        return kind == np.dtype("<f4") and len(shape) == 2 and shape[0] == sum(1 for _ in lines)


def _outputs(values: Any) -> dict[Path, Kind]:
    result, noun = Path(values.result), "a result of `extract_features`"
    if result.suffix.lower() != ".npy":
        return {result: Kind(noun, _is_text_result)}
    names = result.with_suffix(".names.txt")

    def is_own(path: Path) -> bool:
        if path == names and not (result.is_file() and result.stat().st_size):
            # The array was deleted. A list that would be written again as it is loses nothing.
            pictures = find_pictures(values.images, values.image_root)
            return path.read_text("utf-8") == "".join(_one_line(p.name) + "\n" for p in pictures)
        return _is_named_array(result, names)

    return dict.fromkeys((result, names), Kind(noun, is_own))


def main(argv: Sequence[str]) -> None:
    command = PictureCommand()
    command.add.text("result", "The file to write: an .npy array, or else text.")
    command.add.switch("ten_crop", "Average the corners and the centre, each also mirrored.")
    command.parse(argv, __doc__)
    outputs = _outputs(command.values)
    form = ArrayFeatures() if len(outputs) > 1 else TextFeatures()
    command.run(form, outputs, ten_crop=command.values.ten_crop)


if __name__ == "__main__":
    sys.exit(cli.run(main))
