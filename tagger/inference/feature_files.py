"""The files that `extract_features` writes, and how they are told from other files."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from polytag.data_processing.records.manifest import array_header
from polytag.data_processing.sources.pictures import find_pictures
from polytag.settings.commands import JobOptions
from polytag.support.files import atomic_open
from polytag.support.ownership import Kind, first_lines
from polytag.tagger.inference.batches import Predicted
from polytag.tagger.inference.opening import OpenedModel


def _one_line(name: str) -> str:
    return name.replace("\n", "\\n").replace("\r", "\\r").replace("\t", "\\t")


@dataclass
class TextFeatures:
    outputs: Mapping[Path, Kind]

    def prepare(self, model: OpenedModel) -> object:
        return "features"

    def encode(self, batch: Predicted) -> bytes:
        lines = []
        for picture, features in zip(batch.pictures, batch.features, strict=True):
            label = [picture.label] if picture.label else []
            values = " ".join(f"{value:.7g}" for value in features)
            lines.append("\t".join([_one_line(picture.name), *label, values]) + "\n")
        return "".join(lines).encode(errors="backslashreplace")

    def write(self, chunks: Iterable[bytes], paths: list[Path]) -> None:
        with atomic_open(paths[0], "wb") as stream:
            stream.writelines(chunks)


class ArrayFeatures(TextFeatures):
    """A chunk is a line for each name, an empty line, and the rows."""

    def encode(self, batch: Predicted) -> bytes:
        names = "".join(_one_line(picture.name) + "\n" for picture in batch.pictures) + "\n"
        return names.encode(errors="backslashreplace") + batch.features.astype("<f4").tobytes()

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


def feature_format(job: JobOptions) -> TextFeatures:
    """Returns the `ResultFormat` that the result's ending asks for."""
    result, noun = Path(job.result), "a result of `extract_features`"
    if result.suffix.lower() != ".npy":
        return TextFeatures({result: Kind(noun, _is_text_result)})
    names = result.with_suffix(".names.txt")

    def is_own(path: Path) -> bool:
        if path == names and not (result.is_file() and result.stat().st_size):
            # The array was deleted. A list that would be written again as it is loses nothing.
            pictures = find_pictures(job.images, job.image_root)
            return path.read_text("utf-8") == "".join(_one_line(p.name) + "\n" for p in pictures)
        return _is_named_array(result, names)

    return ArrayFeatures(dict.fromkeys((result, names), Kind(noun, is_own)))
