"""Evaluates a model or an export on labelled images, alone or against another."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from polytag.data_processing.readers.class_lists import ancestors
from polytag.data_processing.records.split import STRAY_SHARE, Split
from polytag.data_processing.records.statistics import require_negatives, warn_of_other_ranges
from polytag.data_processing.sources.annotations import Annotations
from polytag.data_processing.sources.labelled_photos import read_photos
from polytag.evaluation.comparison import Comparison, compare
from polytag.evaluation.figures import FIT, Figures
from polytag.evaluation.groups import group_results
from polytag.evaluation.matching import Matched, by_name
from polytag.evaluation.metrics import Evaluator
from polytag.evaluation.structure import Structure
from polytag.evaluation.table import ScoreTable
from polytag.settings.commands import DEVICE_FLAGS, EvaluateOptions
from polytag.settings.config import Config, make_config
from polytag.support.console import log
from polytag.support.errors import UsageError, UserError, quoted
from polytag.support.json_formats import JsonFormat
from polytag.support.replacement import replacing
from polytag.tagger.datasets import validation_splits
from polytag.tagger.evaluate.measurement import Labelled, Scored, evaluate, measure
from polytag.tagger.evaluate.renaming import renamed
from polytag.tagger.evaluate.training_copies import resized_copies
from polytag.tagger.inference.opening import OpenedModel, open_model
from polytag.tagger.model.description import Description

_RESULT = JsonFormat("an evaluation", 1, {"mAP": float, "only_in_model": [str]})


class Performance(NamedTuple):
    """Says how one model did on one split."""

    model: OpenedModel
    description: Description  # It has the names of `--rename`.
    figures: Figures
    table: ScoreTable
    content: dict[str, Any]  # For the result file.


class Evaluation(NamedTuple):
    name: str
    sides: list[Performance]  # The model's, and with `--against` the other's.
    comparison: Comparison | None = None

    def content(self) -> dict[str, Any]:
        if not self.comparison:
            return self.sides[0].content
        own, other = self.sides
        verdict = self.comparison.verdict(own.model.path, other.model.path)
        against = {"model": other.model.path, "verdict": verdict} | other.content
        return own.content | self.comparison.content() | {"against": against | other.model.origin}


def result_content(evaluations: list[Evaluation]) -> dict[str, Any]:
    first, *others = evaluations
    more = {"other_splits": {each.name: each.content() for each in others}} if others else {}
    about = {"split": first.name} | first.sides[0].model.origin
    return {"format_version": _RESULT.version} | first.content() | about | more


def _trained_on(model: OpenedModel, name: str, split: Split) -> tuple[int | None, np.ndarray]:
    """Warns of those images and their copies. Returns their number, and a mask of them.

    Of a large training set the number is an estimate, and the mask has only some.
    """
    if (seen := model.seen) is None:
        log.warning(
            "%s does not say which images it trained on, so %s cannot be checked for them",
            *(model.path, name),
        )
        return None, np.zeros(len(split), bool)
    same, copies = seen.among(split.fingerprints()), resized_copies(model, split)
    if not (both := same | copies).any():
        return 0, both
    count = min(len(split), round(same.sum() * seen.count / len(seen.kept)) + int(copies.sum()))
    log.warning(
        "%s trained on %s%d of the %d images of %s%s, such as %s, so its figures are too good",
        *(model.path, "" if seen.is_whole else "about ", count, len(split), name),
        " or on copies of them" if copies.any() else "",
        quoted(next(split.read([int(both.argmax())])).name),
    )
    return count, both


def _also_into(
    evaluator: Evaluator, batches: Iterable[Scored], mask: np.ndarray, offsets: np.ndarray | float
) -> Iterator[Scored]:
    for batch in batches:
        own, mask = np.split(mask, [len(batch.labels)])
        if own.any():
            evaluator.add(batch.scores[own], batch.labels[own], batch.logits[own] + offsets)
        yield batch


class _Predictor:
    def __init__(self, model: OpenedModel, annotations: Annotations) -> None:
        self.model = model
        self.about, self.score = renamed(model, annotations.edits().renamings)

    def performance(
        self, data: Labelled, matched: Matched, batches: Iterable[Scored]
    ) -> Performance:
        warn_of_other_ranges(self.about.pixel_range, {data.name: data.split})
        count, is_seen = _trained_on(self.model, data.name, data.split)
        choices, unseen = (
            self.model.choices,
            Evaluator(len(self.about.classes.names), structure=self.about.structure),
        )
        if is_seen.mean() >= STRAY_SHARE:
            choices[FIT] = f"split {data.name}"
        if count == is_seen.sum() > 0:
            batches = _also_into(unseen, batches, ~is_seen, self.about.offsets)
        found = measure(batches, self.about.offsets, structure=self.about.structure)
        figures = evaluate(found, self.about, choices, data)
        known: dict[str, Any] = {"trained_on_images": count}
        if unseen.table.images:
            rest = [choice for choice in figures.chosen_here if choice != FIT]
            known["unseen"] = Figures(unseen.result(self.about.thresholds), rest).content()
        if groups := group_results(found.evaluator.table, self.about.classes.names):
            known["groups"] = [group.content() for group in groups]
        lacking = {"only_in_model": matched.only_in_model, "only_in_labels": matched.only_in_labels}
        content = figures.content() | {"data": data.split.content()} | lacking | known
        return Performance(self.model, self.about, figures, found.evaluator.table, content)

    def alone(self, name: str, split: Split) -> Evaluation:
        (matched := by_name(self.about.classes, split)).warn()
        data = Labelled(name, split, matched.places)
        return Evaluation(name, [self.performance(data, matched, self.score(data))])


def _named_like(description: Description, split: Split) -> Split:
    """Bare indices mean the first model's classes, and the other is matched with those."""
    classes = description.classes
    if split.manifest.named or not classes.named:
        return split
    by_name(classes, split)
    names = split.manifest.classes if classes.renumbered else classes.names
    listed = dataclasses.replace(split.manifest, classes=names[: split.class_num], named=True)
    return dataclasses.replace(split, manifest=listed)


def _copied(batches: Iterable[Scored], table: ScoreTable, columns: np.ndarray) -> Iterator[Scored]:
    for batch in batches:
        table.add(batch.scores[:, columns], batch.labels[:, columns])
        yield batch


def _shared_hierarchy(
    predictors: list[_Predictor], sides: list[Matched], shared: np.ndarray
) -> Structure:
    """Both models are held to the same labels, so a hierarchy of either counts for both."""
    for predictor, matched in zip(predictors, sides, strict=True):
        if parents := predictor.about.structure.parents:
            places = {int(index): at for at, index in enumerate(matched.places[shared])}
            above = ([places[a] for a in ancestors(parents, i) if a in places] for i in places)
            return Structure(parents=[each[0] if each else -1 for each in above])
    return Structure()


def _compared(predictors: list[_Predictor], name: str, split: Split) -> Evaluation:
    named = _named_like(predictors[0].about, split)
    sides = [by_name(each.about.classes, named) for each in predictors]
    shared = np.flatnonzero((sides[0].places >= 0) & (sides[1].places >= 0))
    if not np.array(named.manifest.positives)[shared].any():
        raise UserError(f"no image of {name} has a tag that both models have")
    hierarchy = _shared_hierarchy(predictors, sides, shared)
    tables, found = [ScoreTable(len(shared), structure=hierarchy) for _ in predictors], []
    for predictor, matched, table in zip(predictors, sides, tables, strict=True):
        matched.warn(predictor.model.path)
        data = Labelled(name, split, matched.places)
        batches = _copied(predictor.score(data), table, matched.places[shared])
        found.append(predictor.performance(data, matched, batches))
    comparison = compare(tables[0], tables[1], [named.manifest.classes[at] for at in shared])
    return Evaluation(name, found, comparison)


def evaluate_model(
    config: Config, annotations: Annotations, options: EvaluateOptions
) -> list[Evaluation]:
    """Returns an evaluation for each split. Tags are matched by name."""
    if annotations.has_images == ("data_dir" in config.given):
        raise UsageError("give either --images or --data_dir; --help explains the flags")
    if not annotations.has_images:
        annotations.refuse_edits("for records, give it to `convert`", but="rename")
    outputs = {Path(options.result): _RESULT.kind} if options.result else {}
    with replacing(outputs, annotations.input_files) as paths:
        models = [open_model(config.model_dir, config, shares_devices=bool(options.against))]
        if options.against:  # The flags that change a model are not for this one.
            devices = {name: v for name, v in config.explicit().items() if name in DEVICE_FLAGS}
            models.append(open_model(options.against, make_config(devices), shares_devices=True))
        predictors = [_Predictor(model, annotations) for model in models]
        if annotations.has_images:
            splits = read_photos(annotations, predictors[0].about.pixel_range)
        else:
            splits = validation_splits(config, required=True)
        require_negatives(splits)
        run = functools.partial(_compared, predictors) if options.against else predictors[0].alone
        evaluations = [run(name, split) for name, split in splits.items()]
        for path in paths:
            _RESULT.write(path, result_content(evaluations))
    return evaluations
