"""The model folder: its files, its lock, and which of its weights are the model."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from polytag.settings.config import stored_misfit
from polytag.support.console import log
from polytag.support.errors import DamagedError, UserError
from polytag.support.files import make_folder, remove_unfinished
from polytag.support.json_formats import Added, JsonFormat
from polytag.support.replacement import Staging
from polytag.training.weights_file import SavedWeights, read_notes, read_saved

DESCRIPTION = JsonFormat(
    "a model's description",
    version=5,
    schema={"engine": str, "data": str, "flags": dict, "given": dict},
    added={
        "content": Added(4, str, ""),
        "order": Added(4, str, "lanes"),
        "images": Added(4, int, 0),
    },
)
HISTORY = JsonFormat(
    "a history of epochs",
    version=1,
    schema={
        "epochs": [{"epoch": int, "data_loss": float, "learning_rate": float, "validation": dict}]
    },
    sealed=False,
)
# A note of the last weights: "yes" if they were compared with the best ones, else "no".
KEEPS_BEST = "keeps_best"


class ModelFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.description = self.path / "model.json"
        self.last = self.path / "weights.safetensors"
        self.best = self.path / "best.safetensors"
        self.history = self.path / "history.json"
        self.stop_file = self.path / "STOP"
        self.staging = Staging(self.path, "derived")  # For files that must change together.

    def read_description(self) -> dict[str, Any]:
        content = DESCRIPTION.read(self.description)
        if content["format_version"] < 4:
            content["flags"]["shrink"] = "jpeg"  # Their weights were trained and scored that way.
        if content["format_version"] < 5:
            content["flags"]["colour_profiles"] = False
        if cause := stored_misfit(content["flags"]) or stored_misfit(content["given"]):
            raise DamagedError(self.description, cause)
        return content

    def _best_is_current(self) -> bool:
        """False if training went on without keeping the best, which then may be best no more."""
        if not self.last.exists():
            return True
        with contextlib.suppress(UserError):
            if answer := read_notes(self.last).get(KEEPS_BEST):
                return answer != "no"
        flags = self.read_description()["flags"]  # Version 1 has no such note.
        return bool(flags.get("keep_best") or flags.get("early_stop_patience"))

    def load_weights(self, which: str = "auto") -> SavedWeights:
        """`which` is "best", "last", or "auto": the best, if the run kept them to its end."""
        best = which == "best" or (
            which == "auto" and self.best.exists() and self._best_is_current()
        )
        path = self.best if best else self.last
        if not path.exists():
            hint = "train with --keep_best" if best else "training has saved nothing yet"
            raise UserError(f"{path} does not exist: {hint}")
        try:
            saved = read_saved(path)
        except DamagedError as error:
            restore = "running the training again restores it from its checkpoint"
            raise UserError(
                f"{error}; {'--weights=last does without it' if best else restore}"
            ) from None
        if which == "auto" and not best and self._best_is_lost(saved):
            log.warning("%s is missing, so the last weights stand in for the best", self.best)
        self.announce(saved)
        return saved

    def announce(self, saved: SavedWeights) -> None:
        step = f", of step {saved.step}" if saved.step >= 0 else ""
        which = "best" if saved.path == self.best else "last"
        log.info("using the %s weights%s: %s", which, step, saved.path)

    def _best_is_lost(self, last: SavedWeights) -> bool:
        return last.notes.get(KEEPS_BEST) == "yes" and not self.best.exists()

    def has_weights_of(self, step: int) -> bool:
        try:
            return read_saved(self.last).step == step
        except (OSError, UserError):
            return False

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The operating system frees the lock when its holder dies, so none is ever stale."""
        make_folder(self.path)
        lock = filelock.FileLock(self.path / ".lock")
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            raise UserError(
                f"another run is training in {self.path}; use another --model_dir"
            ) from None
        try:
            remove_unfinished(self.path, r".*\.safetensors|model\.json|history\.json|checkpoint")
            yield
        finally:
            lock.release()
