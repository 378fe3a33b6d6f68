"""A tagger's model folder: its files, and where its versions are."""

import contextlib
import dataclasses
import functools
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from polytag.data_processing.conversion.earlier_output import REJECTED_LIST, converted_files
from polytag.data_processing.readers.split_names import SPLITS
from polytag.data_processing.records.manifest import MANIFEST
from polytag.data_processing.records.seen_images import SEEN, SEEN_FILE
from polytag.evaluation.operating_point import Target, stored_target
from polytag.support.console import log
from polytag.support.errors import DamagedError, UserError, WorkerLost
from polytag.support.files import entries, make_folder, remove_tree
from polytag.support.json_formats import Added, JsonFormat
from polytag.support.ownership import claim
from polytag.tagger.model.keyed_arrays import KEYED_ARRAY, read_keyed
from polytag.tagger.model.label_store import CHOICE, DECIDED, STORE, STORE_FILE, LabelStore
from polytag.tagger.model.memory import VERSION, VersionFile
from polytag.tagger.model.small_copies import COPIES_FOLDER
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


REJECTED_PHOTOS = "rejected_photos.tsv"
BACKBONE = "backbone"  # A note of a fit's weights: the digest of those in the backbone's file.
MISSED_TARGET = "missed_target"  # A key of thresholds.json, which keeps it for the next fit.
# A key of fit.json after Ctrl-C, and its values: what the next run is to go on with.
UNFINISHED, CHOOSING, TRAINING = "unfinished", "choosing the backbone", "training"
_EARLIER = re.compile(r"previous(?:-([1-9]\d{0,8}))?")
_CHOICE = {item.name: item.type for item in dataclasses.fields(Choice)}
_PLAN = JsonFormat("a fit's plan", 2, {"choice": _CHOICE})
_FIT = JsonFormat("a fit's description", 2, {"choice": _CHOICE, "images": int, "digests": dict})
DISTILLATION = JsonFormat(
    "a student's description", 1, {"teacher": str, "held_out": str, "weights": str}
)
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
        self.distillation = self.path / "distillation.json"
        # Only `fit` writes the rest.
        self.fit, self.report = self.path / "fit.json", self.path / "report.html"
        self.suspects = self.path / "report.suspects.csv"
        self.out_of_fold = self.path / "out_of_sample.npy"
        self.held_out = self.path / "held_out.npy"
        self.score_counts = self.path / "score_counts.safetensors"
        self.groups = self.path / "groups.npy"
        self.voted = self.path / "voted.npy"
        self.fine_tuned_on = self.path / "fine_tuned_on.npy"
        self.backbone = self.path / "backbone.safetensors"
        self.name_vectors = self.path / "name_vectors.safetensors"
        self.version, self.rejected = self.path / "version.json", self.path / REJECTED_PHOTOS
        self.records, self.previous = self.path / "records", self.path / "previous"
        self.copies = self.path / COPIES_FOLDER
        # It lasts until the model is written, so that a killed run continues.
        self.work = self.path / ".fitting"
        self._plan = self.work / "plan.json"
        self.kinds = {
            self.description: DESCRIPTION.kind,
            **dict.fromkeys((self.last, self.exemplars, self.backbone, self.name_vectors), WEIGHTS),
            self.score_counts: WEIGHTS,
            self.version: VERSION.kind,
            self.rejected: REJECTED_LIST,
            self.metrics: METRICS_FORMAT.kind,
            self.thresholds: THRESHOLDS_FORMAT.kind,
            self.seen: SEEN.kind,
            self.fit: _FIT.kind,
            **dict.fromkeys(
                (self.out_of_fold, self.fine_tuned_on, self.held_out, self.groups, self.voted),
                KEYED_ARRAY,
            ),
        }
        self.ignored: list[str] = []  # Why `read_model` did without a derived file.

    @functools.cached_property
    def home(self) -> Path:
        """Returns the folder that has the label store, which for an earlier version is above it."""
        path = self.path if self.path.name else self.path.absolute()
        is_earlier = _EARLIER.fullmatch(path.name) and _FIT.kind.holds(path.parent / self.fit.name)
        return path.parent if is_earlier else self.path

    @property
    def shared_features(self) -> Path:
        """Returns the folder of those that several machines have computed. It is only a cache."""
        return self.home / "shared_features"

    def recover(self) -> None:
        """Undoes a swap that was killed. An earlier version is swapped with the folder above."""
        if _EARLIER.fullmatch(self.path.name):
            TaggerFolder(self.path.parent).staging.recover()
        self.staging.recover()

    def claim(self, *files: Path) -> None:
        """Refuses other people's files under these names, before the long work."""
        claim({path: self.kinds[path] for path in files})

    def holds_a_fit(self) -> bool:
        self.recover()
        return _FIT.kind.holds(self.fit)

    def is_labelled(self) -> bool:
        """Says whether the labelling page has made decisions here that still count."""
        if not STORE.holds(self.path / STORE_FILE):
            return False
        left_out = version.memory.left_out if (version := self.read_version()) else []
        with LabelStore.opened(self.path) as store:
            return bool(set(store.changes_of(DECIDED)).difference(left_out))

    def page_lock(self) -> filelock.BaseFileLock:
        """The labelling page holds it. It does not keep a fit from running."""
        return filelock.FileLock(self.path / ".labelling.lock", timeout=0)

    def read_fit(self) -> dict[str, Any] | None:
        return _FIT.read(self.fit) if self.holds_a_fit() else None

    def read_distillation(self) -> dict[str, Any] | None:
        """Returns None unless `distill` has made the model."""
        self.recover()
        is_student = DISTILLATION.kind.holds(self.distillation)
        return DISTILLATION.read(self.distillation, "distill again") if is_student else None

    def read_outcome(self, digest: str) -> dict[str, Any]:
        """Returns the record of `fit`, or that of `distill` if it is of these weights."""
        student = self.read_distillation() or {}
        return self.read_fit() or (student if student.get("weights") == digest else {})

    def write_fit(self, choice: Choice, content: dict[str, Any]) -> None:
        _FIT.write(self.fit, {"choice": vars(choice)} | content)

    def write_plan(self, choice: Choice) -> None:
        _PLAN.write(self._plan, {"choice": vars(choice)})

    def _page_choice(self) -> Choice | None:
        if not STORE.holds(self.path / STORE_FILE):
            return None
        with LabelStore.opened(self.path) as store:
            changes = store.changes_of(CHOICE)
            return Choice(**store.change(changes[-1]).details) if changes else None

    def earlier_choice(self, minutes: float) -> Choice | None:
        """Returns that of an unfinished run with this budget, a model with photos, or the page."""
        plan = _PLAN.read(self._plan, "delete it") if self._plan.exists() else None
        fit = self.read_fit()
        if plan and plan["choice"]["minutes"] == minutes:
            fit = plan
        elif not fit or not fit["images"] or fit.get(UNFINISHED) == CHOOSING:
            return self._page_choice()
        return Choice(**{name: fit["choice"][name] for name in _CHOICE})

    def read_target(self) -> Target | None:
        """Returns the target of sound thresholds here, or the one that they have missed."""
        try:
            content = THRESHOLDS_FORMAT.read(self.thresholds)
            return stored_target(content) or stored_target({"target": content.get(MISSED_TARGET)})
        except (FileNotFoundError, ValueError):
            return None

    def read_array(self, path: Path, remedy: str = "delete it, or fit again") -> np.ndarray | None:
        """Returns one of a fit's arrays by image, or None if the fit has written none."""
        digest = (self.read_fit() or {"digests": {}})["digests"].get(path.name)
        return None if digest is None else read_keyed(path, digest, remedy)

    def read_version(self) -> VersionFile | None:
        """Returns None for a folder that no fit has written, and for a released fit's."""
        for _ in range(2):  # A swap that begins just now takes the file away for a moment.
            self.recover()
            with contextlib.suppress(FileNotFoundError):
                if self.version.exists():
                    return VersionFile.read(self.version, self.home)
        return None

    def load_weights(self, which: str = "auto") -> SavedWeights:
        """A fit keeps its backbone in a file of its own, which its versions share."""
        saved = super().load_weights(which)
        if BACKBONE not in saved.notes:
            return saved
        if not self.backbone.exists():
            raise UserError(f"{self.backbone} is missing; copy all safetensors files of a model")
        if (backbone := read_saved(self.backbone)).digest != saved.notes[BACKBONE]:
            raise DamagedError(self.backbone, f"it is not the one that {self.last.name} is for")
        return saved._replace(tensors=backbone.tensors | saved.tensors)

    def versions(self) -> dict[int, "TaggerFolder"]:
        """Returns the folders of all its models by number, from the first to the current one."""
        self.recover()
        matches = filter(None, map(_EARLIER.fullmatch, entries(self.path)))
        older = {int(match[1]): TaggerFolder(self.path / match[0]) for match in matches if match[1]}
        found = {number: older[number] for number in sorted(older) if older[number].holds_a_fit()}
        for folder in filter(TaggerFolder.holds_a_fit, (TaggerFolder(self.previous), self)):
            stated = 0
            with contextlib.suppress(UserError):  # A model does not need that file.
                stated = version.number if (version := folder.read_version()) else 0
            found[max(stated, max(found, default=0) + 1)] = folder
        return found

    def announce(self, saved: SavedWeights) -> None:
        if not self.holds_a_fit():
            return super().announce(saved)
        versions = TaggerFolder(self.home).versions().items()
        number = next((n for n, folder in versions if folder.path.samefile(self.path)), 1)
        log.info("model: %s, version %d", self.path, number)

    def files(self) -> list[Path]:
        """Returns those of this version. A released fit's records are among them."""
        own = (*self.kinds, self.report, self.suspects)
        splits = SPLITS if self.has_records() else ()
        records = [path for name in splits for path in converted_files(self.records / name)]
        return [path for path in own if path.exists()] + records

    def has_records(self) -> bool:
        """Says whether it has its photos and labels as records, as a released fit does."""
        is_released = self.holds_a_fit() and not self.backbone.exists()
        return is_released and (self.records / "train" / MANIFEST).exists()

    def check_ground(self) -> None:
        """Refuses a folder that is not for a fit, and other people's files in its places."""
        from polytag.evaluation.report.page import PAGE, SUSPECTS  # Slow to import.

        if self.home != self.path:
            raise UserError(
                f"{self.path} is an earlier version; `polytag revert --model_dir {self.home}` "
                "makes one current"
            )
        shared = {self.path / STORE_FILE: STORE}
        claim(self.kinds | shared | {self.report: PAGE, self.suspects: SUSPECTS})
        if self.description.exists() and not self.holds_a_fit():
            maker = "distill" if self.distillation.exists() else "train"
            raise UserError(f"{self.path} holds a model from `{maker}`; use a new --model_dir")
        strange = [] if TaggerFolder(self.previous).holds_a_fit() else [self.previous]
        if not any(path.exists() for path in (*shared, self.fit, self.version)):
            strange.append(self.copies)
        for path in strange:
            if path.is_file() or any(each.is_file() for each in path.rglob("*")):
                raise UserError(f"{path} is not from `fit`; move it away, or use a new --model_dir")

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Holds the folder for a fit or a revert. It refuses others' files, and other runs."""
        self.staging.recover()
        self.check_ground()
        with self.locked():
            make_folder(self.work)
            try:
                yield
            except WorkerLost:  # As after Ctrl-C or a kill, the work stays for the next run.
                raise
            except Exception:
                remove_tree(self.work)
                raise
            shutil.rmtree(self.work)
