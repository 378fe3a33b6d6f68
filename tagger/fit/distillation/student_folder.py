"""The student's folder. The work lies in a folder within it, until its files appear together."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from polytag.data_processing.records.seen_images import SeenImages
from polytag.support.errors import DivergedError, UsageError, UserError
from polytag.support.files import link_or_copy, make_folder, remove_tree
from polytag.support.ownership import claim
from polytag.support.replacement import swap_in
from polytag.tagger.fit.distillation.evaluation import Evaluated
from polytag.tagger.fit.distillation.summary import Cost
from polytag.tagger.fit.distillation.teacher import Teacher
from polytag.tagger.fit.distillation.transfer_set import (
    HELD_OUT,
    TRAINING,
    ImagesWithTargets,
)
from polytag.tagger.model.derived import write_derived
from polytag.tagger.model.export_format import DESCRIPTION as EXPORT
from polytag.tagger.model.folder import DISTILLATION, TaggerFolder
from polytag.tagger.model.label_store import STORE_FILE
from polytag.training.model_folder import DESCRIPTION, ModelFolder
from polytag.training.weights_file import write_weights

WORK, RUN = ".distilling", "training"
_LOGS = "logs/*/events.out.tfevents.*"


def _student_files(folder: TaggerFolder) -> dict[Path, Any]:
    own = folder.description, folder.last, folder.thresholds, folder.metrics, folder.seen
    return {path: folder.kinds[path] for path in own} | {folder.distillation: DISTILLATION.kind}


def check_ground(folder: TaggerFolder, teacher: str, overwrite: bool) -> None:
    if folder.path.resolve() == Path(teacher).expanduser().resolve():
        raise UsageError("--output is the teacher's folder; give the student one of its own")
    if folder.read_distillation():
        if not overwrite:
            raise UserError(f"{folder.path} already holds a student; --overwrite replaces it")
    elif any(
        (folder.path / name).exists() for name in (folder.description.name, STORE_FILE, EXPORT)
    ):
        raise UserError(f"{folder.path} holds a model that is no student; use another --output")
    claim(_student_files(folder))


def has_training(work: Path) -> bool:
    return ModelFolder(work / RUN).last.exists()


@contextlib.contextmanager
def working_in(folder: TaggerFolder) -> Iterator[Path]:
    """After a failure, the work stays if it has training to go on from."""
    with folder.locked():
        make_folder(work := folder.path / WORK)
        try:
            yield work
        except Exception as error:
            if isinstance(error, DivergedError) or not has_training(work):
                remove_tree(work)
            raise
        remove_tree(work)


def save_student(
    folder: TaggerFolder,
    teacher: Teacher,
    evaluated: Evaluated,
    sets: dict[str, ImagesWithTargets],
    costs: tuple[Cost, Cost],
) -> None:
    model, none = evaluated.model, np.zeros(0, np.uint64)
    held_out = sets[HELD_OUT].images.fingerprints() if evaluated.measured else none
    # Photos that only the teacher has learned from flatter the student too.
    taught = teacher.opened.seen.kept if teacher.opened.seen else none
    seen = np.union1d(sets[TRAINING].images.fingerprints(), np.setdiff1d(taught, held_out))
    trained = (run := ModelFolder(model.config.model_dir)).read_description()
    about = {name: trained[name] for name in ("engine", "data", "content", "order", "images")}
    flags = dataclasses.replace(model.config, model_dir=str(folder.path), prior_adjust=0.0)
    with folder.staging.held():
        new = TaggerFolder(folder.staging.new)
        DESCRIPTION.write(new.description, about | flags.description() | model.content())
        write_weights(new.last, model.weights, model.step)
        model.weights_file = new.last.name
        tuned_on = "" if model.thresholds is None else HELD_OUT if HELD_OUT in sets else TRAINING
        write_derived(
            new,
            model,
            tuned_on=tuned_on,
            threshold_notes=evaluated.threshold_notes,
            measured=evaluated.measured,
        )
        SeenImages.of(seen).write(new.path, whole=True)
        places = (Path(teacher.opened.path).expanduser().resolve(), folder.path.resolve())
        facts: dict[str, Any] = {
            "teacher": os.path.relpath(*places),
            "teacher_weights": teacher.opened.digest,
        }
        facts |= {"weights": model.digest(), "images": about["images"], "steps": model.step}
        facts |= evaluated.quality.content() | {"held_out": SeenImages.of(held_out).sample}
        facts["costs"] = {"teacher": costs[0]._asdict(), "student": costs[1]._asdict()}
        DISTILLATION.write(new.distillation, facts)
        for path in run.path.glob(_LOGS):
            make_folder((copy := new.path / path.relative_to(run.path)).parent)
            link_or_copy(path, copy)
        claim(files := _student_files(folder))
        going = [*files, *(folder.path.glob(_LOGS) if folder.distillation.exists() else ())]
        swap_in([(folder.staging, going)], last=folder.description.name)
