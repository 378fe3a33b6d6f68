"""Reads a folder's model with what is derived from its weights, and writes those files.

Exemplars, thresholds and metrics record the digest of their weights. Those of version 1 record only
a step, and so go only with weights of version 1.
"""

import dataclasses
from collections.abc import Mapping
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from polytag.data_processing.records.split import Split
from polytag.evaluation.figures import BEST_EPOCH, EXEMPLARS, FIT, PRIOR, THRESHOLDS, Figures
from polytag.evaluation.operating_point import stored_target
from polytag.models.heads import exemplars
from polytag.support.arrays import digest_of
from polytag.support.errors import DamagedError, UserError
from polytag.support.json_formats import misfit
from polytag.support.replacement import replacing
from polytag.tagger.model.folder import METRICS_FORMAT, THRESHOLDS_FORMAT, TaggerFolder
from polytag.tagger.model.trained_model import TrainedModel, described_model
from polytag.training.hooks.best_model import CHOSEN_ON
from polytag.training.weights_file import read_notes, read_saved, write_weights

_FITTED_TO = "fitted_to"  # A note of the exemplars: the digest of their weights.
FITTED_ON = "fitted_on"  # A note of weights from `fit`: a sample of their training images.
_RETUNE = "delete it, and run `polytag calibrate`"


def _kind_of_scores(model: TrainedModel) -> str:
    return "softmax" if model.model_fn.softmax_scores else "sigmoid"


def _derives_from(folder: TaggerFolder, content: Mapping[str, Any], model: TrainedModel) -> bool:
    if content["format_version"] > 1:
        return content["weights"].get("digest") == model.digest()
    files = [folder.path / model.weights_file]
    files += [folder.exemplars] if exemplars.count(model.weights) else []
    all_old = all(read_notes(path).get("format_version") == "1" for path in files)
    return all_old and content["step"] == model.step


def _add_thresholds(folder: TaggerFolder, model: TrainedModel) -> str:
    """Returns the kind of scores that they were tuned for."""
    tuned = THRESHOLDS_FORMAT.read(folder.thresholds, _RETUNE)
    if not _derives_from(folder, tuned, model):
        folder.ignored.append(
            f"{folder.thresholds} is for other weights; `polytag calibrate` tunes new ones"
        )
        return ""
    tuned.setdefault("prior_adjust", 0.0)
    notes = {"prior_adjust": tuned["prior_adjust"], "chosen_on": [*tuned["chosen_on"].values()]}
    if cause := misfit(notes, {"prior_adjust": float, "chosen_on": [str]}):
        raise DamagedError(folder.thresholds, cause, _RETUNE)
    if len(tuned["thresholds"]) != (count := model.config.class_num):
        raise DamagedError(folder.thresholds, f"it does not have {count} thresholds", _RETUNE)
    model.config = dataclasses.replace(model.config, prior_adjust=tuned["prior_adjust"])
    model.choices |= tuned["chosen_on"] or {THRESHOLDS: f"split {tuned.get('split')}"}
    try:
        model.target = stored_target(tuned)
    except ValueError as error:
        raise DamagedError(folder.thresholds, error, _RETUNE) from None
    model.thresholds = np.asarray(tuned["thresholds"], np.float32)
    return tuned["scores"] or _kind_of_scores(model)


def read_model(
    folder: TaggerFolder, which: str, changes: Mapping[str, Any] | None = None
) -> TrainedModel:
    """Returns the weights that `which` means, and all that belongs to them. `changes` are flags."""
    folder.recover()
    model, saved = described_model(folder.read_description(), folder), folder.load_weights(which)
    model.weights, model.step, model.weights_file = saved.tensors, saved.step, saved.path.name
    first = f"split {Path(str((*model.config.eval_split, 'val')[0])).name}"
    if saved.path == folder.best:
        model.choices[BEST_EPOCH] = saved.notes.get(CHOSEN_ON, first)
    if FITTED_ON in saved.notes:
        model.choices[FIT] = saved.notes[FITTED_ON]
    if folder.exemplars.exists():
        fitted = read_saved(folder.exemplars)
        both_old = fitted.is_version_1 and saved.is_version_1 and fitted.step == saved.step
        if both_old or fitted.notes.get(_FITTED_TO) == saved.digest:
            model.weights = saved.tensors | fitted.tensors
            model.choices |= {EXEMPLARS: on} if (on := fitted.notes.get(CHOSEN_ON)) else {}
        else:
            folder.ignored.append(f"{folder.exemplars} is for other weights")
    tuned_for = _add_thresholds(folder, model) if folder.thresholds.exists() else ""
    model.config = dataclasses.replace(model.config, **changes or {})
    if "prior_adjust" in (changes or {}):
        model.choices.pop(PRIOR, None)
    if model.thresholds is not None and tuned_for != _kind_of_scores(model):
        folder.ignored.append(f"{folder.thresholds} is for {tuned_for} scores")
        model.thresholds = model.target = None
        model.choices.pop(THRESHOLDS, None)
    return model


def metrics_of(folder: TaggerFolder, model: TrainedModel) -> dict[str, Any] | None:
    """Returns the content of metrics.json, if it is sound and for these weights."""
    try:
        stored = METRICS_FORMAT.read(folder.metrics)
    except (FileNotFoundError, UserError):
        return None
    return stored if _derives_from(folder, stored, model) else None


def has_metrics_of(folder: TaggerFolder, model: TrainedModel, name: str, split: Split) -> bool:
    """Metrics of another split count too, since the user asked for them."""
    if (stored := metrics_of(folder, model)) is None:
        return False
    return stored["split"] != name or stored["data"] in ("", split.content())


def write_derived(
    folder: TaggerFolder,
    model: TrainedModel,
    *,
    its_exemplars: bool = False,
    tuned_on: str = "",
    threshold_notes: Mapping[str, Any] | None = None,
    measured: Mapping[str, tuple[Split, Figures]] | None = None,
) -> None:
    """Replaces, together, the exemplars, the thresholds and the metrics that are asked for."""
    asked = folder.exemplars, folder.thresholds, folder.metrics
    outputs = {p: folder.kinds[p] for p in compress(asked, (its_exemplars, tuned_on, measured))}
    origin = {"step": model.step, "weights": model.provenance()}
    with replacing(outputs, name=folder.staging.name) as paths:
        aside, plain = dict(zip(outputs, paths, strict=True)), exemplars.without(model.weights)
        if its_exemplars and exemplars.count(model.weights):
            fitted = {name: value for name, value in model.weights.items() if name not in plain}
            notes = {_FITTED_TO: digest_of(plain), CHOSEN_ON: model.choices.get(EXEMPLARS, "")}
            write_weights(aside[folder.exemplars], fitted, model.step, **notes)
        if tuned_on and model.thresholds is not None:
            content = {
                "split": tuned_on,
                "scores": _kind_of_scores(model),
                "prior_adjust": model.config.prior_adjust,
                "thresholds": model.thresholds.tolist(),
                "chosen_on": {c: on for c, on in model.choices.items() if c in (THRESHOLDS, PRIOR)},
            }
            if model.target:
                content |= {"target": model.target._asdict()}
            content |= threshold_notes or {}
            THRESHOLDS_FORMAT.write(aside[folder.thresholds], origin | content)
        if measured:
            (name, first), *others = (
                (name, figures.content() | {"data": split.content()})
                for name, (split, figures) in measured.items()
            )
            more = {"other_splits": dict(others)} if others else {}
            METRICS_FORMAT.write(aside[folder.metrics], first | {"split": name} | origin | more)
