"""The transfer set, from which a student learns, and the photos that it is evaluated on.

Each photo comes with the teacher's outputs. Both are written to the work folder once, so that every
worker and every resumed run reads the same.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from polytag.data_processing.records.examples import POLYTAG
from polytag.data_processing.records.manifest import unlabelled_manifest
from polytag.data_processing.records.split import Split, index_files, write_split
from polytag.data_processing.sources.pictures import Pictures
from polytag.support.console import log, progress
from polytag.support.errors import UserError
from polytag.support.vectors import Scaling, principal_axes
from polytag.tagger.fit.budget import Budget
from polytag.tagger.fit.distillation.teacher import Teacher
from polytag.tagger.fit.distillation.teacher_pass import Part, TeacherPass
from polytag.tagger.fit.scenes import scenes_of
from polytag.tagger.model.keyed_arrays import KEY, read_keyed, write_keyed

TRAINING, HELD_OUT = "train", "val"
OUTPUTS = ("logits", "features")
_AXES, _AXES_SAMPLE = 256, 4000
_LARGEST_LOGIT = 60.0
# Without labelled photos to hold out, so many unlabelled ones compare the student with the teacher.
_FEWEST_COMPARED, _MOST_COMPARED, _COMPARED_SHARE = 30, 500, 0.1


class ImagesWithTargets(NamedTuple):
    images: Split  # With the fingerprints of the photos at their full size.
    # For each, its `group`, the teacher's `logits`, and its `features` along some principal axes.
    targets: np.ndarray

    @classmethod
    def read(cls, folder: Path, name: str, digest: str, classes: int) -> "ImagesWithTargets":
        targets = read_keyed(folder / f"{name}.npy", digest, f"delete {folder}")
        images = index_files([folder / f"{name}.tfrecords"], POLYTAG, classes)
        return cls(dataclasses.replace(images, scanned=np.array(targets[KEY])), targets)


class Gathered(NamedTuple):
    digests: dict[str, str]  # Of the sets that were written, by name.
    own: int  # Of the transfer set, so many photos are the teacher's, and so many are not.
    unlabelled: int
    unmeasured: str  # Why no labelled photos are held out, or else "".


class _Projection(NamedTuple):
    """Turns features into targets, whose values have a mean square of 1."""

    scaling: Scaling
    axes: np.ndarray

    @classmethod
    def of(cls, parts: Sequence[Part]) -> "_Projection":
        every = max(1, _count(parts) // _AXES_SAMPLE)
        sample = np.concatenate([part.features[::every] for part in parts], dtype=np.float32)
        scaled = (scaling := Scaling.of(sample)).unit_vectors(sample)
        shape = scaled.shape[1], min(_AXES, *scaled.shape)
        axes = principal_axes(
            scaled, np.random.default_rng(0).standard_normal(shape, "f"), rounds=3
        )
        return cls(scaling, axes / max(float(np.sqrt(np.square(scaled @ axes).mean())), 1e-6))

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return self.scaling.unit_vectors(features.astype(np.float32)) @ self.axes


def _count(parts: Sequence[Part]) -> int:
    return sum(len(part.images) for part in parts)


def _write(folder: Path, name: str, parts: Sequence[Part], projection: _Projection) -> str:
    """Returns the digest of the targets."""
    sizes = {"logits": parts[0].logits.shape[1], "features": projection.axes.shape[1]}
    kind = np.dtype([(KEY, "<u8"), ("group", "<u8"), *((n, "<f2", (s,)) for n, s in sizes.items())])

    def rows() -> Iterator[np.ndarray]:
        for images, groups, logits, features in parts:
            outputs = logits.clip(-_LARGEST_LOGIT, _LARGEST_LOGIT), projection(features)
            yield np.rec.fromarrays([images.fingerprints(), groups, *outputs], kind)

    records = (record for part in parts for record in part.images.read())
    records = progress(records, total=_count(parts), desc="records")
    write_split(folder / f"{name}.tfrecords", records, unlabelled_manifest())
    return write_keyed(folder / f"{name}.npy", kind, _count(parts), rows())


def _where(parts: Sequence[Part], mask: np.ndarray) -> list[Part]:
    """The mask runs through all the parts."""
    masks = np.split(mask, np.cumsum([len(part.images) for part in parts])[:-1])
    pairs = zip(parts, masks, strict=True)
    return [part.take(np.flatnonzero(own)) for part, own in pairs if own.any()]


def _of_other_scenes(parts: Sequence[Part], held_out: Sequence[Part]) -> list[Part]:
    """A student that has seen another shot of a held-out scene would flatter its estimate."""
    every, count = [*held_out, *parts], _count(held_out)
    features = [part.features for part in every]
    features[0] = features[0].astype(np.float32)
    is_new = scenes_of([part.images for part in every], features, by_labels=False)[count:] >= count
    if not is_new.all():
        log.info("%d of --images show a held-out scene, and are left out", (~is_new).sum())
    return _where(parts, is_new)


def gather(teacher: Teacher, pictures: Pictures | None, folder: Path, budget: Budget) -> Gathered:
    """Writes both sets, from the teacher's own photos and as many `pictures` as it has time for."""
    tagging = TeacherPass(teacher, folder, budget)
    labelled = teacher.hold_out(budget)
    held_out = [] if isinstance(labelled, str) else list(tagging.held_out(*labelled))
    own = list(tagging.own(teacher.photos)) if teacher.photos else []
    others = list(tagging.unlabelled(pictures)) if pictures else []
    if problems := tagging.problems:
        log.warning("%d of --images cannot be read, such as %s", len(problems), problems[0])
    if pictures and not others:
        log.warning("--images adds no photo to the teacher's own")
    compared = min(_MOST_COMPARED, int(_COMPARED_SHARE * _count(others)))
    if not held_out and compared >= _FEWEST_COMPARED:
        is_compared = np.random.default_rng(0).permutation(_count(others)) < compared
        held_out, others = _where(others, is_compared), _where(others, ~is_compared)
    elif held_out and others:
        others = _of_other_scenes(others, held_out)
    if not (training := own + others):
        raise UserError("there is no photo to learn from; check --images")
    projection, sets = _Projection.of(training), {TRAINING: training, HELD_OUT: held_out}
    digests = {
        name: _write(folder, name, parts, projection) for name, parts in sets.items() if parts
    }
    tagging.remove_copies()
    return Gathered(
        digests, _count(own), _count(others), labelled if isinstance(labelled, str) else ""
    )
