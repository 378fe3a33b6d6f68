"""The model folder: its files, its lock, and the neutral weights file."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import safetensors
import safetensors.numpy

from polytag.support.errors import UserError
from polytag.support.files import PARTIAL, atomic_open, read_versioned, write_json

FORMAT_VERSION = 1


def write_weights(path: Path, weights: dict[str, np.ndarray], step: int) -> None:
    metadata = {"format_version": str(FORMAT_VERSION), "step": str(step)}
    with atomic_open(path, "wb") as stream:
        # safetensors reads an array's memory as it lies, whatever its strides.
        packed = {name: np.asarray(value, order="C") for name, value in weights.items()}
        stream.write(safetensors.numpy.save(packed, metadata))


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, "np") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is damaged or not a safetensors file: {error}") from None


def read_weights(path: Path) -> dict[str, np.ndarray]:
    with _opened(path) as file:
        names = file.keys()
        return {name: file.get_tensor(name) for name in names}


def weights_step(path: Path) -> int:
    with _opened(path) as file:
        return int((file.metadata() or {}).get("step", -1))


class ModelFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.description = self.path / "model.json"
        self.last = self.path / "weights.safetensors"
        self.best = self.path / "best.safetensors"
        self.history = self.path / "history.json"
        self.stop_file = self.path / "STOP"

    def read_description(self) -> dict[str, Any]:
        return read_versioned(self.description, FORMAT_VERSION, ("engine", "flags", "given"))

    def write_description(self, content: dict[str, Any]) -> None:
        write_json(self.description, {"format_version": FORMAT_VERSION} | content)

    def weights_file(self, which: str = "auto") -> Path:
        """`which` is "best", "last", or "auto": the best, if the run kept one."""
        path = (
            self.best if which == "best" or (which == "auto" and self.best.exists()) else self.last
        )
        if not path.exists():
            hint = "train with --keep_best" if which == "best" else "training has saved nothing yet"
            raise UserError(f"{path} does not exist: {hint}")
        return path

    def has_weights_of(self, step: int) -> bool:
        try:
            return weights_step(self.last) == step
        except (OSError, UserError):
            return False

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The operating system frees the lock when its holder dies, so none is ever stale."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / ".lock")
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            raise UserError(
                f"another run is training in {self.path}; use another --model_dir"
            ) from None
        try:
            for unfinished in self.path.glob(f".*.safetensors.*{PARTIAL}"):
                unfinished.unlink()
            yield
        finally:
            lock.release()
