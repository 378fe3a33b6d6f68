"""What a tagger's model folder means. Every command and every export gets its model from here.

Exemplars, thresholds and metrics are derived from weights, and record their digest. Those of
version 1 record only a step, and so go only with weights of version 1.
"""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from polytag.data_processing.records.split import Split
from polytag.evaluation.figures import BEST_EPOCH, EXEMPLARS, FIT, PRIOR, THRESHOLDS, Figures
from polytag.evaluation.operating_point import Target, stored_target
from polytag.models.heads import exemplars
from polytag.support.arrays import digest_of
from polytag.support.console import log
from polytag.support.errors import DamagedError, UserError
from polytag.support.json_formats import Added, JsonFormat, misfit
from polytag.support.ownership import claim
from polytag.support.replacement import replacing
from polytag.tagger.model.trained_model import TrainedModel, described_model
from polytag.training.hooks.best_model import CHOSEN_ON
from polytag.training.model_folder import ModelFolder
from polytag.training.weights_file import WEIGHTS, read_notes, read_saved, write_weights

_THRESHOLDS = JsonFormat(
    "a list of thresholds",
    version=2,
    schema={"step": float, "thresholds": [float]},
    added={
        "weights": Added(2, dict, {}),
        "scores": Added(2, str, ""),
        "chosen_on": Added(2, dict, {}),
    },
)
_METRICS = JsonFormat(
    "a list of metrics",
    version=2,
    schema={"mAP": float, "split": str, "step": float},
    added={"weights": Added(2, dict, {}), "data": Added(2, str, "")},
)
_FITTED_TO = "fitted_to"  # A note of the exemplars: the digest of their weights.
FITTED_ON = "fitted_on"  # A note of weights from `fit`: a sample of their training images.
_RETUNE = "delete it, and run `polytag calibrate`"


def _kind_of_scores(model: TrainedModel) -> str:
    return "softmax" if model.model_fn.softmax_scores else "sigmoid"


class TaggerFolder(ModelFolder):
    def __init__(self, path: str | Path) -> None:
        super().__init__(path)
        self.exemplars = self.path / "exemplars.safetensors"
        self.metrics, self.thresholds = self.path / "metrics.json", self.path / "thresholds.json"
        self._kinds = {
            self.exemplars: WEIGHTS,
            self.metrics: _METRICS.kind,
            self.thresholds: _THRESHOLDS.kind,
        }
        self.ignored: list[str] = []  # Why `read_model` did without a derived file.

    def claim(self, *derived: Path) -> None:
        """Refuses, before the long work, what `write_derived` would refuse after it."""
        claim({path: self._kinds[path] for path in derived})

    def _derives_from(self, content: Mapping[str, Any], model: TrainedModel) -> bool:
        if content["format_version"] > 1:
            return content["weights"].get("digest") == model.digest()
        files = [self.path / model.weights_file]
        files += [self.exemplars] if exemplars.count(model.weights) else []
        all_old = all(read_notes(path).get("format_version") == "1" for path in files)
        return all_old and content["step"] == model.step

    def _add_thresholds(self, model: TrainedModel) -> str:
        """Returns the kind of scores that they were tuned for."""
        tuned = _THRESHOLDS.read(self.thresholds, _RETUNE)
        if not self._derives_from(tuned, model):
            self.ignored.append(
                f"{self.thresholds} is for other weights; `polytag calibrate` tunes new ones"
            )
            return ""
        tuned.setdefault("prior_adjust", 0.0)
        notes = {"prior_adjust": tuned["prior_adjust"], "chosen_on": [*tuned["chosen_on"].values()]}
        if cause := misfit(notes, {"prior_adjust": float, "chosen_on": [str]}):
            raise DamagedError(self.thresholds, cause, _RETUNE)
        if len(tuned["thresholds"]) != (count := model.config.class_num):
            raise DamagedError(self.thresholds, f"it does not have {count} thresholds", _RETUNE)
        model.config = dataclasses.replace(model.config, prior_adjust=tuned["prior_adjust"])
        model.choices |= tuned["chosen_on"] or {THRESHOLDS: f"split {tuned.get('split')}"}
        try:
            model.target = stored_target(tuned)
        except ValueError as error:
            raise DamagedError(self.thresholds, error, _RETUNE) from None
        model.thresholds = np.asarray(tuned["thresholds"], np.float32)
        return tuned["scores"] or _kind_of_scores(model)

    def read_model(self, which: str, changes: Mapping[str, Any] | None = None) -> TrainedModel:
        """The weights that `which` means, with all that belongs to them. `changes` are flags."""
        self.staging.recover()
        model, saved = described_model(self.read_description(), self), self.load_weights(which)
        model.weights, model.step, model.weights_file = saved.tensors, saved.step, saved.path.name
        first = f"split {Path(str((*model.config.eval_split, 'val')[0])).name}"
        if saved.path == self.best:
            model.choices[BEST_EPOCH] = saved.notes.get(CHOSEN_ON, first)
        if FITTED_ON in saved.notes:
            model.choices[FIT] = saved.notes[FITTED_ON]
        if self.exemplars.exists():
            fitted = read_saved(self.exemplars)
            both_old = fitted.is_version_1 and saved.is_version_1 and fitted.step == saved.step
            if both_old or fitted.notes.get(_FITTED_TO) == saved.digest:
                model.weights = saved.tensors | fitted.tensors
                model.choices |= {EXEMPLARS: on} if (on := fitted.notes.get(CHOSEN_ON)) else {}
            else:
                self.ignored.append(f"{self.exemplars} is for other weights")
        tuned_for = self._add_thresholds(model) if self.thresholds.exists() else ""
        model.config = dataclasses.replace(model.config, **changes or {})
        if "prior_adjust" in (changes or {}):
            model.choices.pop(PRIOR, None)
        if model.thresholds is not None and tuned_for != _kind_of_scores(model):
            self.ignored.append(f"{self.thresholds} is for {tuned_for} scores")
            model.thresholds = model.target = None
            model.choices.pop(THRESHOLDS, None)
        return model

    def read_target(self) -> Target | None:
        """That of the thresholds here, if they are sound, whichever weights they are for."""
        try:
            return stored_target(_THRESHOLDS.read(self.thresholds))
        except (FileNotFoundError, ValueError):
            return None

    def metrics_of(self, model: TrainedModel) -> dict[str, Any] | None:
        """The content of metrics.json, if it is sound and for these weights."""
        try:
            stored = _METRICS.read(self.metrics)
        except (FileNotFoundError, UserError):
            return None
        return stored if self._derives_from(stored, model) else None

    def has_metrics_of(self, model: TrainedModel, name: str, split: Split) -> bool:
        """Those of another split count too: the user asked for them."""
        if (stored := self.metrics_of(model)) is None:
            return False
        return stored["split"] != name or stored["data"] in ("", split.content())

    def write_derived(
        self,
        model: TrainedModel,
        *,
        its_exemplars: bool = False,
        tuned_on: str = "",
        threshold_notes: Mapping[str, list[str]] | None = None,
        measured: Mapping[str, tuple[Split, Figures]] | None = None,
    ) -> None:
        """Replaces, together, the exemplars, the thresholds and the metrics that are asked for."""
        wanted = {self.exemplars: its_exemplars, self.thresholds: tuned_on, self.metrics: measured}
        outputs = {path: kind for path, kind in self._kinds.items() if wanted[path]}
        origin = {"step": model.step, "weights": model.provenance()}
        with replacing(outputs, name=self.staging.name) as paths:
            aside, plain = dict(zip(outputs, paths, strict=True)), exemplars.without(model.weights)
            if its_exemplars and exemplars.count(model.weights):
                fitted = {name: value for name, value in model.weights.items() if name not in plain}
                notes = {_FITTED_TO: digest_of(plain), CHOSEN_ON: model.choices.get(EXEMPLARS, "")}
                write_weights(aside[self.exemplars], fitted, model.step, **notes)
            if tuned_on and model.thresholds is not None:
                content = {
                    "split": tuned_on,
                    "scores": _kind_of_scores(model),
                    "prior_adjust": model.config.prior_adjust,
                    "thresholds": model.thresholds.tolist(),
                    "chosen_on": {
                        c: on for c, on in model.choices.items() if c in (THRESHOLDS, PRIOR)
                    },
                }
                if model.target:
                    content |= {"target": model.target._asdict(), **(threshold_notes or {})}
                _THRESHOLDS.write(aside[self.thresholds], origin | content)
            if measured:
                (name, first), *others = (
                    (name, figures.content() | {"data": split.content()})
                    for name, (split, figures) in measured.items()
                )
                more = {"other_splits": dict(others)} if others else {}
                _METRICS.write(aside[self.metrics], first | {"split": name} | origin | more)

    def warn_of_ignored(self) -> None:
        for reason in self.ignored:
            log.warning("not used: %s", reason)
