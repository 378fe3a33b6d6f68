"""Weights by name in a safetensors file, whose metadata hold notes and a checksum."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy
import xxhash

from polytag.support.arrays import Arrays, digest_of
from polytag.support.errors import DamagedError, UserError, working_on
from polytag.support.files import atomic_path
from polytag.support.ownership import Kind, beginning

FORMAT_VERSION = 2
_CHECKSUM = "polytag_checksum"


class SavedWeights(NamedTuple):
    path: Path
    tensors: Arrays
    notes: dict[str, str]
    digest: str

    @property
    def step(self) -> int:
        """-1 if the file is another program's."""
        return int(step) if (step := self.notes.get("step", "")).isdecimal() else -1

    @property
    def is_version_1(self) -> bool:
        """Such a file has no checksum, and what is derived from it knows only its step."""
        return self.notes.get("format_version") == "1"


def _checksum(digest: str, notes: dict[str, str]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps([digest, notes], sort_keys=True).encode())


def write_weights(path: Path, weights: Arrays, step: int, **notes: str) -> None:
    # safetensors reads an array's memory as it lies, whatever its strides.
    packed = {name: np.asarray(value, order="C") for name, value in weights.items()}
    notes |= {"format_version": str(FORMAT_VERSION), "step": str(step)}
    notes[_CHECKSUM] = _checksum(digest_of(packed), notes)
    with atomic_path(path) as aside:
        try:
            safetensors.numpy.save_file(packed, aside, notes)
        except safetensors.SafetensorError as error:
            raise OSError(0, str(error).rpartition(": ")[2], str(path)) from None


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    beginning(path)  # safetensors would blur why a file cannot be opened.
    try:
        # A mapped file would take as much memory again as the tensors that are read from it.
        with working_on(path), safetensors.safe_open(path, "np", backend="pread") as file:
            yield file
    except (safetensors.SafetensorError, TypeError) as error:
        raise UserError(f"{path} is damaged or not a safetensors file: {error}") from None


def read_notes(path: Path) -> dict[str, str]:
    """Quick, and not verified."""
    with _opened(path) as file:
        return file.metadata() or {}


def read_saved(path: Path) -> SavedWeights:
    """Also reads files without a checksum: those of version 1, and other programs'."""
    with _opened(path) as file:
        names, notes = file.keys(), file.metadata() or {}
        tensors = {name: file.get_tensor(name) for name in names}
    stated, digest = notes.pop(_CHECKSUM, None), digest_of(tensors)
    version = notes.get("format_version", "") if "step" in notes else ""
    if version.isdecimal() and int(version) > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this polytag reads up to {FORMAT_VERSION}: "
            "upgrade polytag"
        )
    if (stated or version == str(FORMAT_VERSION)) and stated != _checksum(digest, notes):
        raise DamagedError(path, "its checksum does not match")
    return SavedWeights(path, tensors, notes, digest)


def read_weights(path: Path) -> Arrays:
    return read_saved(path).tensors


def _has_own_notes(path: Path) -> bool:
    """They stand first in the file, so a cut one is recognised too."""
    notes = re.match(rb'.{8}\{"__metadata__":(\{[^}]*\})', beginning(path, 1 << 14), re.DOTALL)
    return bool(notes and json.loads(notes[1]).keys() >= {"format_version", "step"})


WEIGHTS = Kind("a weights file", _has_own_notes)
