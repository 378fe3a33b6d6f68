"""A tagger's model folder: its files, its versions, and how a new one takes the old one's place."""

import contextlib
import dataclasses
import itertools
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from polytag.data_processing.conversion.earlier_output import converted_files
from polytag.data_processing.readers.split_names import SPLITS
from polytag.data_processing.records.seen_images import SEEN, SEEN_FILE
from polytag.evaluation.operating_point import Target, stored_target
from polytag.support.console import log
from polytag.support.errors import UserError
from polytag.support.files import make_folder, remove_tree
from polytag.support.json_formats import Added, JsonFormat
from polytag.support.ownership import claim
from polytag.support.replacement import swap_in
from polytag.tagger.model.keyed_arrays import KEYED_ARRAY, read_keyed
from polytag.training.model_folder import DESCRIPTION, ModelFolder
from polytag.training.weights_file import WEIGHTS, SavedWeights, read_saved


@dataclass(frozen=True)
class Choice:
    """A fit chooses these, and a later one in the same folder keeps them."""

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
THRESHOLDS_FORMAT = JsonFormat(
    "a list of thresholds",
    version=2,
    schema={"step": float, "thresholds": [float]},
    added={
        "weights": Added(2, dict, {}),
        "scores": Added(2, str, ""),
        "chosen_on": Added(2, dict, {}),
    },
)
METRICS_FORMAT = JsonFormat(
    "a list of metrics",
    version=2,
    schema={"mAP": float, "split": str, "step": float},
    added={"weights": Added(2, dict, {}), "data": Added(2, str, "")},
)


class TaggerFolder(ModelFolder):
    def __init__(self, path: str | Path) -> None:
        super().__init__(path)
        self.exemplars, self.seen = self.path / "exemplars.safetensors", self.path / SEEN_FILE
        self.metrics, self.thresholds = self.path / "metrics.json", self.path / "thresholds.json"
        # Only `fit` writes the rest.
        self.fit, self.report = self.path / "fit.json", self.path / "report.html"
        self.suspects = self.path / "report.suspects.csv"
        self.out_of_fold = self.path / "out_of_sample.npy"
        self.held_out = self.path / "held_out.npy"
        self.groups = self.path / "groups.npy"
        self.fine_tuned_on = self.path / "fine_tuned_on.npy"
        self.records, self.previous = self.path / "records", self.path / "previous"
        # It lasts until the model is written, so that a killed run continues.
        self.work = self.path / ".fitting"
        self._plan, self.new_records = self.work / "plan.json", self.work / "records"
        self.kinds = {
            self.description: DESCRIPTION.kind,
            self.last: WEIGHTS,
            self.exemplars: WEIGHTS,
            self.metrics: METRICS_FORMAT.kind,
            self.thresholds: THRESHOLDS_FORMAT.kind,
            self.seen: SEEN.kind,
            self.fit: _FIT.kind,
            **dict.fromkeys(
                (self.out_of_fold, self.fine_tuned_on, self.held_out, self.groups), KEYED_ARRAY
            ),
        }
        self.ignored: list[str] = []  # Why `read_model` did without a derived file.

    def claim(self, *files: Path) -> None:
        """Refuses other people's files under these names, before the long work."""
        claim({path: self.kinds[path] for path in files})

    def holds_a_fit(self) -> bool:
        self.staging.recover()
        return _FIT.kind.holds(self.fit)

    def read_fit(self) -> dict[str, Any] | None:
        return _FIT.read(self.fit) if self.holds_a_fit() else None

    def write_fit(self, choice: Choice, content: dict[str, Any]) -> None:
        _FIT.write(self.fit, {"choice": vars(choice)} | content)

    def write_plan(self, choice: Choice) -> None:
        _PLAN.write(self._plan, {"choice": vars(choice)})

    def earlier_choice(self, minutes: float) -> Choice | None:
        """Returns that of an unfinished run with this budget, or else of a model with photos."""
        plan = _PLAN.read(self._plan, "delete it") if self._plan.exists() else None
        fit = self.read_fit()
        if plan and plan["choice"]["minutes"] == minutes:
            fit = plan
        elif not fit or not fit["images"]:
            return None
        return Choice(**{name: fit["choice"][name] for name in _CHOICE})

    def read_target(self) -> Target | None:
        """Returns the target of sound thresholds here, whichever weights they are for."""
        try:
            return stored_target(THRESHOLDS_FORMAT.read(self.thresholds))
        except (FileNotFoundError, ValueError):
            return None

    def read_array(self, path: Path, remedy: str = "delete it, or fit again") -> np.ndarray | None:
        """Returns one of a fit's arrays by image, or None if the fit has written none."""
        digest = (self.read_fit() or {"digests": {}})["digests"].get(path.name)
        return None if digest is None else read_keyed(path, digest, remedy)

    def _older(self) -> Iterator[Path]:
        return (self.path / f"previous-{number}" for number in itertools.count(1))

    def versions(self) -> list[Path]:
        """Returns the folders of all its models, from the first to the current one."""
        older = itertools.takewhile(Path.exists, self._older())
        return [*older, *filter(Path.exists, [self.previous]), self.path]

    def announce(self, saved: SavedWeights) -> None:
        if not self.holds_a_fit():
            return super().announce(saved)
        is_earlier = self.path.name.partition("-")[0] == self.previous.name
        versions = TaggerFolder(self.path.parent if is_earlier else self.path).versions()
        number = versions.index(self.path) + 1 if self.path in versions else 1
        log.info("model: %s, version %d", self.path, number)

    def _check_ground(self, with_records: bool) -> None:
        from polytag.evaluation.report.page import PAGE, SUSPECTS  # Slow to import.

        claim(self.kinds | {self.report: PAGE, self.suspects: SUSPECTS})
        if self.description.exists() and not self.holds_a_fit():
            raise UserError(f"{self.path} holds a model from `train`; use a new --model_dir")
        strange = [] if TaggerFolder(self.previous).holds_a_fit() else [self.previous]
        if with_records and not (self.work.is_dir() or self.holds_a_fit()):
            strange.append(self.records)
        for path in strange:
            if path.exists() and (path.is_file() or any(path.iterdir())):
                raise UserError(f"{path} is not from `fit`; move it away, or use a new --model_dir")
        for name in SPLITS if with_records else ():
            converted_files(self.records / name)

    @contextlib.contextmanager
    def held(self, with_records: bool = False) -> Iterator[None]:
        """Holds the folder for a fit. It refuses other people's files, and other runs."""
        self.staging.recover()
        self._check_ground(with_records)
        with self.locked():
            make_folder(self.work)
            remove_tree(self.new_records)
            try:
                yield
            except Exception:  # After Ctrl-C or a kill, the work stays for the next run.
                remove_tree(self.work)
                raise
            shutil.rmtree(self.work)

    def _essence(self) -> tuple[object, ...] | None:
        """Two folders with the same essence hold the same model, and the same edits by hand."""
        try:
            editable = [p.exists() and p.read_bytes() for p in (self.thresholds, self.suspects)]
            names = self.read_description()["classes"]["names"]
            return read_saved(self.last).digest, names, editable
        except (UserError, OSError):
            return None

    @contextlib.contextmanager
    def _making_way(self, is_needed: bool) -> Iterator[None]:
        """Gives `previous` the next number, and takes that back if the block fails."""
        older = next(path for path in self._older() if not path.exists())
        if is_needed and self.previous.exists():
            self.previous.rename(older)
        try:
            yield
        except BaseException:
            if older.exists():
                older.replace(self.previous)
            raise

    @contextlib.contextmanager
    def replaced(self) -> Iterator["TaggerFolder"]:
        """Gives an empty folder, whose files become the model, together with any new records.

        The old model goes to `previous`.
        """
        with self.staging.held():
            yield (new := TaggerFolder(self.staging.new))
            old = [path for path in (*self.kinds, self.report, self.suspects) if path.exists()]
            keeps = self.holds_a_fit() and self._essence() != new._essence()
            if keeps:
                make_folder(new.previous)
                for path in old:
                    shutil.copy(path, new.previous)
            if self.new_records.exists():
                self.new_records.rename(new.records)
                old += [path for name in SPLITS for path in converted_files(self.records / name)]
            with self._making_way(keeps):
                swap_in([(self.staging, old)], last=self.description.name)
        if keeps:
            log.info("the model before this one is in %s", self.previous)
