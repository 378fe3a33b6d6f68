"""Writes a fit's model folder, and prints what to expect of the model."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from polytag.data_processing.pipeline.input_fn import RecordInput
from polytag.data_processing.pipeline.order import BlockOrder
from polytag.data_processing.records.split import Split
from polytag.evaluation.estimate import Estimate
from polytag.evaluation.figures import FIT, Figures
from polytag.evaluation.names import shown
from polytag.models.heads import kernel
from polytag.support.console import log
from polytag.tagger.evaluate.measurement import measure
from polytag.tagger.fit.results import SPLIT, OutOfSample
from polytag.tagger.inference.frozen_features import FrozenFeatures
from polytag.tagger.model.fit_folder import Choice, FitFolder
from polytag.tagger.model.folder import FITTED_ON, TaggerFolder
from polytag.tagger.model.trained_model import TrainedModel
from polytag.training.engines.devices import Devices
from polytag.training.engines.predictor import Predictor
from polytag.training.model_folder import DESCRIPTION
from polytag.training.weights_file import write_weights


class Fitted(NamedTuple):
    model: TrainedModel
    scores: OutOfSample
    # With a fine-tuned backbone: the images that it learned from, and the frozen one's scores.
    seen: np.ndarray | None = None
    frozen: OutOfSample | None = None


def _write_model(folder: FitFolder, model: TrainedModel, split: Split | None) -> None:
    model.weights_file = folder.last.name
    data = {"data": split.digest() if split else "", "content": split.content() if split else ""}
    described = {"images": len(split or ())} | model.config.description() | model.description()
    DESCRIPTION.write(
        folder.description, {"engine": model.engine, "order": BlockOrder.name} | data | described
    )
    write_weights(folder.last, model.weights, 0, **({FITTED_ON: split.sample()} if split else {}))


def save_from_names(folder: FitFolder, model: TrainedModel, choice: Choice) -> None:
    with folder.replaced() as new:
        _write_model(new, model, None)
        new.write_fit(
            choice, {"images": 0, "estimate": None, "digests": {new.last.name: model.digest()}}
        )
    print("there are no labels for an estimate or for thresholds; `polytag evaluate` measures it")
    print(f"wrote a model of {len(model.classes.names)} class names to {folder.path}")


def _measured(
    model: TrainedModel, name: str, split: Split, devices: Devices, precision: str
) -> Figures:
    means = FrozenFeatures(model, devices, precision).of(split)[0]
    batches = RecordInput(split, model.preprocessing, means=means).evaluation(256)
    outputs = Predictor(model.model_fn, devices).run(model.weights, batches)
    return measure(model, outputs).figures(model, name, split)


def _write_logits(folder: FitFolder, fitted: Fitted) -> dict[str, str]:
    """A fine-tuned backbone has learned from most images, so only the frozen one scores all."""
    whole = fitted.frozen or fitted.scores
    parts = {folder.out_of_sample: (whole, np.arange(len(whole.split)))}
    parts |= {folder.held_out: (fitted.scores, fitted.scores.rows)} if fitted.frozen else {}
    digests = {}
    for path, (scores, rows) in parts.items():
        keys, logits = scores.split.fingerprints()[rows], (z for z, _ in scores.batches(rows))
        digests[path.name] = folder.write_logits(path, keys, scores.split.class_num, logits)
    return digests


def _print(expected: Estimate | str, figures: Figures) -> None:
    if not isinstance(expected, Estimate):
        print(expected)
        return
    metrics = figures.metrics
    print(f"estimate: {expected}")
    print(
        f"all {metrics['images']} photos, each scored without its own labels: "
        f"{shown(metrics, 'mAP')}, {shown(metrics, 'CF1@5')}, {shown(metrics, 'top1')}, "
        f"CF1 {metrics['CF1@crossfit']:.4f} at cross-fitted thresholds"
    )
    lower = "mAP is lower on larger sets. " if expected.sets > 1 else ""
    print(f"{lower}These photos also chose the head's settings, which can flatter them a little")


def save(
    folder: FitFolder,
    fitted: Fitted,
    choice: Choice,
    held_out: Mapping[str, Split],
    devices: Devices,
) -> None:
    model, scores, split = fitted.model, fitted.scores, fitted.scores.split
    model.choices[FIT] = split.sample()
    figures = scores.tune(model)
    expected = scores.estimate()
    others = {
        name: (other, _measured(model, name, other, devices, choice.precision))
        for name, other in held_out.items()
    }
    own = {SPLIT: (split, figures)} if isinstance(expected, Estimate) else {}
    target = TaggerFolder(folder.path).read_target()
    with folder.replaced() as new:
        # The prior adjustment belongs with the thresholds, which `calibrate` may replace.
        plain = dataclasses.replace(model.config, prior_adjust=0.0)
        _write_model(new, dataclasses.replace(model, config=plain), split)
        model.weights_file = new.last.name
        TaggerFolder(new.path).write_derived(model, tuned_on=SPLIT, measured=others | own)
        digests = {new.last.name: model.digest()} | _write_logits(new, fitted)
        if fitted.seen is not None:
            digests[new.fine_tuned_on.name] = new.write_fine_tuned_on(fitted.seen)
        content: dict[str, Any] = {
            "images": len(split),
            "points": len(model.weights[kernel.POINTS]),
            "ridge": scores.fit.solution.ridge,
            "fine_tuned": fitted.seen is not None,
            "estimate": expected._asdict() if isinstance(expected, Estimate) else None,
        }
        new.write_fit(choice, content | {"digests": digests})
        report = scores.report(model, folder.path.resolve(), figures, fitted.frozen)
        report.write_page(new.report, new.suspects.name)
        report.write_suspects(new.suspects)
    _print(expected, figures)
    for name, (_, found) in others.items():
        print(*found.lines(name), sep="\n")
    if target:
        log.warning(
            "the new thresholds are tuned for F1; `polytag calibrate --%s_target %g` sets the "
            "earlier model's operating point again",
            *target,
        )
    print(f"wrote the model to {folder.path}; {folder.report} shows its errors")
