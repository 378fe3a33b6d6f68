"""Training checkpoints: a folder each, which appears only once it is whole."""

import os
import re
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from polytag.support.arrays import Arrays
from polytag.support.console import log
from polytag.support.errors import DivergedError, UserError, op_cause
from polytag.support.files import PARTIAL, atomic_open, read_versioned, temporary_name, write_json

FORMAT_VERSION = 1
_PREFIX, _STATE = "model.ckpt", "state.json"


class Checkpoint(NamedTuple):
    step: int
    values: Arrays
    state: dict[str, Any]  # What the hooks remember.


def read_tensors(prefix: str) -> Arrays:
    """Every tensor of a TensorFlow checkpoint. Reading verifies their checksums."""
    reader = tf.train.load_checkpoint(prefix)
    return {
        name: np.asarray(reader.get_tensor(name)) for name in reader.get_variable_to_shape_map()
    }


def check_finite(values: Arrays, step: int) -> None:
    for name, value in values.items():
        if value.dtype.kind == "f" and not np.isfinite(value).all():
            raise DivergedError(
                f"{name} is not finite at step {step}, and was not saved; lower --lr or "
                "set --clip_norm"
            )


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove(folder: Path) -> None:
    """Renames first, so that a kill cannot leave half a checkpoint under its name."""
    shutil.rmtree(folder.rename(temporary_name(folder)))


class Checkpoints:
    def __init__(self, model_dir: Path) -> None:
        self._model_dir, self._root = model_dir, model_dir / "checkpoints"

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d+)", path.name) for path in self._root.glob("step-*"))
        return sorted(int(match[1]) for match in names if match)

    def _folder(self, step: int) -> Path:
        return self._root / f"step-{step:09d}"

    def latest(self, tidy: bool = False) -> Checkpoint | None:
        """The newest sound checkpoint. `tidy` moves damaged and unfinished ones away."""
        damaged = []
        for step in reversed(self.steps()):
            folder = self._folder(step)
            try:
                if not (folder / _STATE).exists():
                    raise UserError(f"{_STATE} is missing")
                state = read_versioned(folder / _STATE, FORMAT_VERSION, ("hooks",))
                found = Checkpoint(step, read_tensors(str(folder / _PREFIX)), state["hooks"])
                break
            except (tf.errors.OpError, ValueError, IndexError, RuntimeError, OSError) as error:
                cause = (str(error).splitlines() or [""])[0][:200]
                log.warning("checkpoint %s is damaged (%s); trying the one before", folder, cause)
                damaged.append(folder)
        else:
            if damaged:
                raise UserError(f"every checkpoint in {self._root} is damaged; nothing was changed")
            found = None
        if tidy:
            for folder in damaged:
                aside = folder.with_name(folder.name + ".damaged")
                shutil.rmtree(aside, ignore_errors=True)
                folder.rename(aside)
            for unfinished in self._root.glob(f".*{PARTIAL}"):
                shutil.rmtree(unfinished)
        return found

    def save(self, checkpoint: Checkpoint, keep: int) -> None:
        """Old checkpoints go only after the new one is on disk. `keep` 0 keeps all."""
        check_finite(checkpoint.values, checkpoint.step)
        folder = self._folder(checkpoint.step)
        unfinished = temporary_name(folder)
        try:
            unfinished.mkdir(parents=True)
            with tf.device("/device:CPU:0"):
                tf.raw_ops.SaveV2(
                    prefix=str(unfinished / _PREFIX),
                    tensor_names=list(checkpoint.values),
                    shape_and_slices=[""] * len(checkpoint.values),
                    tensors=list(checkpoint.values.values()),
                )
            state = {"format_version": FORMAT_VERSION, "hooks": checkpoint.state}
            write_json(unfinished / _STATE, state)
            for path in unfinished.iterdir():
                _sync(path)
            unfinished.rename(folder)
            _sync(self._root)
        except (tf.errors.OpError, OSError) as error:
            shutil.rmtree(unfinished, ignore_errors=True)
            raise UserError(
                f"cannot write {folder} ({op_cause(error)}); earlier checkpoints are intact"
            ) from None
        with atomic_open(
            self._model_dir / "checkpoint"
        ) as stream:  # For tf.train.latest_checkpoint.
            stream.write(f'model_checkpoint_path: "checkpoints/{folder.name}/{_PREFIX}"\n')
        for step in self.steps()[:-keep] if keep else ():
            _remove(self._folder(step))
