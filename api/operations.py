"""What a tagger's `evaluate`, `calibrate` and `export` do: each runs its command's function."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from polytag.api.arguments import as_given
from polytag.data_processing.sources.annotations import Annotations
from polytag.evaluation.table import ScoreTable
from polytag.settings import commands
from polytag.settings.command_flags import CommandFlags, Given
from polytag.settings.config import Config
from polytag.support.console import log
from polytag.support.errors import UserError
from polytag.support.process import load_tensorflow
from polytag.tagger.evaluate.evaluation import evaluate_model, result_content
from polytag.tagger.inference.opening import OpenedModel, open_model
from polytag.tagger.model.description import Description
from polytag.tagger.model.folder import TaggerFolder


def place_of(model: OpenedModel) -> str:
    """Returns the folder that has the model now. A refit has moved it to an earlier version's."""
    for folder in reversed(TaggerFolder(model.path).versions().values()):
        fit = folder.read_fit()
        if fit and fit["digests"].get(folder.last.name) == model.digest:
            return str(folder.path)
    if open_model(model.path).digest != model.digest:
        raise UserError(f"{model.path} holds another model by now; open it with polytag.load")
    return model.path


def _given(command: CommandFlags, model: OpenedModel, *data: Any, **flags: Any) -> Given:
    if "model_dir" in flags:
        raise UserError("a tagger has its own model_dir; polytag.load opens another")
    return as_given(command, *data, model_dir=place_of(model), **flags)


def _by_tag(table: ScoreTable, description: Description) -> list[dict[str, Any]]:
    """Counts at the tuned thresholds, or else at 0.5. A figure without any cases is None."""
    rows = []
    tuned = description.thresholds
    columns = table.by_class(), (table if tuned is None else table.decided(tuned)).by_class()
    for name, column, decided in zip(description.classes.names, *columns, strict=True):
        positives = len(column.positive)
        threshold = 0.5 if tuned is None else float(tuned[column.class_index])
        hits, given = (int(count[0]) for count in decided.counts_at(np.array([threshold], "f")))
        rows.append(
            {
                "tag": name,
                "positives": positives,
                "AP": float(column.average_precision()) if positives else None,
                "threshold": threshold,
                "precision": hits / given if given else None,
                "recall": hits / positives if positives else None,
                "F1": 2 * hits / (given + positives) if given + positives else None,
            }
        )
    return rows


def evaluate(model: OpenedModel, labels: Any, images: Any, **flags: Any) -> dict[str, Any]:
    given = _given(commands.EVALUATE, model, labels, images, **flags)
    found = evaluate_model(given[Config], given[Annotations], given[commands.EvaluateOptions])
    own = found[0].sides[0]
    return result_content(found) | {"by_tag": _by_tag(own.table, own.description)}


def calibrate(model: OpenedModel, **flags: Any) -> tuple[dict[str, Any], OpenedModel]:
    """Also returns the model with its new thresholds."""
    given = _given(commands.CALIBRATE, model, **flags)
    load_tensorflow()
    from polytag.tagger.evaluate import calibration

    options = given[commands.CalibrateOptions]
    found = calibration.calibrate(given[Config], given[Annotations], options)
    result = found.figures.content() | {"split": found.name} | found.shortfalls
    tuned = open_model(given[Config].model_dir)
    return result, dataclasses.replace(model, description=tuned.description)


def export(model: OpenedModel, output: Any, **flags: Any) -> Path:
    given = _given(commands.EXPORT, model, output=output, **flags)
    load_tensorflow()
    from polytag.tagger.export.steps import export_model

    found = export_model(given[Config], given[Annotations], given[commands.ExportOptions])
    if costs := found.costs():
        (log.warning if found.is_costly else log.info)("%s", " ".join(costs))
    return found.folder
