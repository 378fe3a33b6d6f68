"""The files that `fit` adds to a model folder, and how a new model takes the old one's place."""

import contextlib
import dataclasses
import itertools
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from polytag.data_processing.records.manifest import FINGERPRINT_TYPE, array_header, write_array
from polytag.support.console import log
from polytag.support.errors import DamagedError, UserError
from polytag.support.files import make_folder
from polytag.support.json_formats import JsonFormat
from polytag.support.ownership import Kind, claim
from polytag.support.replacement import swap_in
from polytag.training.model_folder import DESCRIPTION, ModelFolder
from polytag.training.weights_file import WEIGHTS, read_saved


@dataclass(frozen=True)
class Choice:
    """What a later run in the same folder keeps."""

    source: str  # As `--pretrain_ckpt` takes it, with each hub name's revision.
    image_size: int
    resize: str
    precision: str  # Of the training images' features.
    minutes: float
    why: str
    seconds_per_image: float
    solving_seconds: float
    shrink: str


_CHOICE = {item.name: item.type for item in dataclasses.fields(Choice)}
_PLAN = JsonFormat("a fit's plan", 2, {"choice": _CHOICE})
_FIT = JsonFormat("a fit's description", 2, {"choice": _CHOICE, "images": int, "digests": dict})
_KEY = FINGERPRINT_TYPE.descr


def _is_keyed(path: Path) -> bool:
    with open(path, "rb") as stream:
        return array_header(stream)[1] is not None and np.load(path, "r").dtype.descr[:1] == _KEY


_KEYED_ARRAY = Kind("an array by image", _is_keyed)


def _write_keyed(path: Path, kind: np.dtype, count: int, parts: Iterable[np.ndarray]) -> str:
    """Returns the digest of the rows."""
    return write_array(path, kind, count, (part.tobytes() for part in parts), xxhash.xxh3_128())


class FitFolder(ModelFolder):
    def __init__(self, path: str | Path) -> None:
        super().__init__(path)
        self.fit, self.report = self.path / "fit.json", self.path / "report.html"
        self.suspects = self.path / "report.suspects.csv"
        self.out_of_sample = self.path / "out_of_sample.npy"
        self.fine_tuned_on = self.path / "fine_tuned_on.npy"
        self.held_out = self.path / "held_out.npy"
        self.records, self.previous = self.path / "records", self.path / "previous"
        # It lasts until the model is written, so that a killed run continues.
        self.work = self.path / ".fitting"
        self._plan = self.work / "plan.json"

    def _files(self) -> list[Path]:
        derived = [self.path / name for name in ("metrics.json", "thresholds.json")]
        own = (self.fit, self.report, self.suspects, self.out_of_sample, self.fine_tuned_on)
        return [self.description, self.last, *derived, *own, self.held_out]

    def holds_a_fit(self) -> bool:
        self.staging.recover()
        return _FIT.kind.holds(self.fit)

    def _check_ground(self, with_records: bool) -> None:
        from polytag.evaluation.report.page import PAGE, SUSPECTS  # Slow to import.

        kinds = {self.fit: _FIT.kind, self.description: DESCRIPTION.kind, self.last: WEIGHTS}
        kinds |= dict.fromkeys(
            (self.out_of_sample, self.fine_tuned_on, self.held_out), _KEYED_ARRAY
        )
        claim(kinds | {self.report: PAGE, self.suspects: SUSPECTS})
        if self.description.exists() and not self.holds_a_fit():
            raise UserError(f"{self.path} holds a model from `train`; use a new --model_dir")
        strange = [self.previous] if not FitFolder(self.previous).holds_a_fit() else []
        strange += [self.records] if with_records and not self._owns_records() else []
        for path in strange:
            if path.exists() and (path.is_file() or any(path.iterdir())):
                raise UserError(f"{path} is not from `fit`; move it away, or use a new --model_dir")

    def _owns_records(self) -> bool:
        return self.work.is_dir() or self.holds_a_fit()

    @contextlib.contextmanager
    def held(self, with_records: bool = False) -> Iterator[None]:
        """Refuses other people's files under its names, and other runs."""
        if "://" in str(self.path):
            raise UserError(f"--model_dir {self.path} must be a local or mounted folder")
        self.staging.recover()
        self._check_ground(with_records)
        with self.locked():
            make_folder(self.work)
            yield
            shutil.rmtree(self.work)

    def read_fit(self) -> dict[str, Any] | None:
        return _FIT.read(self.fit) if self.holds_a_fit() else None

    def earlier_choice(self, minutes: float) -> Choice | None:
        """That of an unfinished run with this budget, or else that of a model with photos."""
        plan = _PLAN.read(self._plan, "delete it") if self._plan.exists() else None
        fit = self.read_fit()
        if plan and plan["choice"]["minutes"] == minutes:
            fit = plan
        elif not fit or not fit["images"]:
            return None
        return Choice(**{name: fit["choice"][name] for name in _CHOICE})

    def write_plan(self, choice: Choice) -> None:
        _PLAN.write(self._plan, {"choice": vars(choice)})

    def write_fit(self, choice: Choice, content: dict[str, Any]) -> None:
        _FIT.write(self.fit, {"choice": vars(choice)} | content)

    def write_logits(
        self, path: Path, fingerprints: np.ndarray, classes: int, logits: Iterable[np.ndarray]
    ) -> str:
        """`logits` come in batches. Returns a digest."""
        kind = np.dtype([*_KEY, ("logits", "<f2", (classes,))])

        def parts(done: int = 0) -> Iterator[np.ndarray]:
            for batch in logits:
                rows = np.empty(len(batch), kind)
                rows[_KEY[0][0]] = fingerprints[done : (done := done + len(batch))]
                rows["logits"] = batch
                yield rows

        return _write_keyed(path, kind, len(fingerprints), parts())

    def write_fine_tuned_on(self, fingerprints: np.ndarray) -> str:
        return _write_keyed(self.fine_tuned_on, FINGERPRINT_TYPE, len(fingerprints), [fingerprints])

    def _verified(self, path: Path, remedy: str) -> np.ndarray | None:
        if (stated := (self.read_fit() or {"digests": {}})["digests"].get(path.name)) is None:
            return None
        found = np.load(path, "r") if _KEYED_ARRAY.holds(path) else None
        if found is None or xxhash.xxh3_128_hexdigest(found.view(np.uint8).data) != stated:
            raise DamagedError(path, "its digest differs", remedy)
        return found

    def read_keyed(self, path: Path) -> np.ndarray | None:
        """Logits by image, if the folder has that file. A model works without it."""
        return self._verified(path, "delete it, or fit again") if path.exists() else None

    def read_fine_tuned_on(self) -> np.ndarray | None:
        """The images whose labels the model's backbone has learned from; None if it is frozen."""
        found = self._verified(self.fine_tuned_on, "use a new --model_dir")
        return None if found is None else np.array(found).view("<u8")

    def _has_same_model(self, other: "FitFolder") -> bool:
        def essence(folder: "FitFolder") -> tuple[object, ...]:
            thresholds = folder.path / "thresholds.json"
            return (
                read_saved(folder.last).digest,
                folder.read_description()["classes"]["names"],
                thresholds.exists() and thresholds.read_bytes(),
            )

        try:
            return essence(self) == essence(other)
        except (UserError, OSError):
            return False

    @contextlib.contextmanager
    def replaced(self) -> Iterator["FitFolder"]:
        """Gives an empty folder, whose files become the model. The old one goes to `previous`."""
        with self.staging.held():
            yield (new := FitFolder(self.staging.new))
            old = [path for path in self._files() if path.exists()]
            keeps = self.holds_a_fit() and not self._has_same_model(new)
            if keeps:
                make_folder(new.previous)
                for path in old:
                    shutil.copy(path, new.previous)
            if keeps and self.previous.exists():
                older = (self.path / f"previous-{number}" for number in itertools.count(1))
                self.previous.rename(next(path for path in older if not path.exists()))
            swap_in([(self.staging, old)], last=self.description.name)
        if keeps:
            log.info("the model before this one is in %s", self.previous)
