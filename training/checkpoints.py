"""Training checkpoints: a folder each, which appears only once it is whole."""

import re
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from polytag.support.arrays import Arrays
from polytag.support.console import log
from polytag.support.errors import DivergedError, UserError, op_cause
from polytag.support.files import atomic_open, make_folder, remove_unfinished, sync, temporary_name
from polytag.support.json_formats import JsonFormat
from polytag.support.ownership import Kind, beginning

_PREFIX, _STATE = "model.ckpt", "state.json"
_STATE_FORMAT = JsonFormat("a checkpoint's state", 2, {"hooks": dict}, editable=False)
_POINTS_AT = 'model_checkpoint_path: "checkpoints/'
POINTER = Kind(
    "a pointer to a checkpoint", lambda path: beginning(path).startswith(_POINTS_AT.encode())
)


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


def _remove(folder: Path) -> None:
    """Renames first, so that a kill cannot leave half a checkpoint under its name."""
    shutil.rmtree(folder.rename(temporary_name(folder)))


class Checkpoints:
    def __init__(self, model_dir: Path) -> None:
        self.root = model_dir / "checkpoints"
        self.pointer = model_dir / "checkpoint"  # For tf.train.latest_checkpoint.

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d+)", path.name) for path in self.root.glob("step-*"))
        return sorted(int(match[1]) for match in names if match)

    def _folder(self, step: int) -> Path:
        return self.root / f"step-{step:09d}"

    def latest(self, tidy: bool = False) -> Checkpoint | None:
        """The newest sound checkpoint. `tidy` moves damaged and unfinished ones away."""
        damaged = []
        for step in reversed(self.steps()):
            folder = self._folder(step)
            try:
                if not (folder / _STATE).exists():
                    raise UserError(f"{_STATE} is missing")
                state = _STATE_FORMAT.read(folder / _STATE)
                found = Checkpoint(step, read_tensors(str(folder / _PREFIX)), state["hooks"])
                break
            except (MemoryError, tf.errors.ResourceExhaustedError):  # That is no damage.
                raise UserError(f"{folder}: out of memory") from None
            except (tf.errors.OpError, ValueError, IndexError, RuntimeError, OSError) as error:
                cause = (str(error).splitlines() or [""])[0][:400]
                log.warning("checkpoint %s is damaged (%s); trying the one before", folder, cause)
                damaged.append(folder)
        else:
            if damaged:
                raise UserError(f"every checkpoint in {self.root} is damaged; nothing was changed")
            found = None
        if tidy:
            for folder in damaged:
                aside = folder.with_name(folder.name + ".damaged")
                shutil.rmtree(aside, ignore_errors=True)
                folder.rename(aside)
            remove_unfinished(self.root)
            self._point_at_newest()
        return found

    def _point_at_newest(self) -> None:
        if not (steps := self.steps()):
            self.pointer.unlink(missing_ok=True)
            return
        with atomic_open(self.pointer) as stream:
            stream.write(f'{_POINTS_AT}{self._folder(steps[-1]).name}/{_PREFIX}"\n')

    def discard(self, step: int) -> None:
        _remove(self._folder(step))
        self._point_at_newest()

    def save(self, checkpoint: Checkpoint, keep: int) -> None:
        """Old checkpoints go only after the new one is on disk. `keep` 0 keeps all."""
        check_finite(checkpoint.values, checkpoint.step)
        folder = self._folder(checkpoint.step)
        unfinished, replaced = temporary_name(folder), temporary_name(folder)
        try:
            make_folder(unfinished)
            with tf.device("/device:CPU:0"):
                tf.raw_ops.SaveV2(
                    prefix=str(unfinished / _PREFIX),
                    tensor_names=list(checkpoint.values),
                    shape_and_slices=[""] * len(checkpoint.values),
                    tensors=list(checkpoint.values.values()),
                )
            _STATE_FORMAT.write(unfinished / _STATE, {"hooks": checkpoint.state})
            for path in unfinished.iterdir():
                sync(path)
            if folder.exists():  # It was saved before this step's validation.
                folder.rename(replaced)
            unfinished.rename(folder)
            sync(self.root)
        except (tf.errors.OpError, OSError) as error:
            shutil.rmtree(unfinished, ignore_errors=True)
            raise UserError(
                f"cannot write {folder} ({op_cause(error)}); earlier checkpoints are intact"
            ) from None
        shutil.rmtree(replaced, ignore_errors=True)
        self._point_at_newest()
        for step in self.steps()[:-keep] if keep else ():
            _remove(self._folder(step))
