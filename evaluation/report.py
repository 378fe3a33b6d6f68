"""The error report: one HTML page that needs no other file, and a CSV of suspect labels."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image

from polytag.data_processing.records.split import Split
from polytag.evaluation.errors import Disagreement, Disagreements
from polytag.evaluation.figures import Figures, in_words
from polytag.evaluation.table import ClassScores, ScoreTable
from polytag.support.files import atomic_open, atomic_table
from polytag.support.ownership import Kind, beginning, table_kind

_RECALLS = np.linspace(0, 1, 21)
_THUMBNAIL, _GALLERY, _SUSPECTS_SHOWN = 144, 24, 50
_BLUE, _ORANGE = "#2563a8", "#c2571a"
_SUSPECTS_HEADER = ("rank", "split", "name", "tag", "label", "score", "advice", "margin")
SUSPECTS = table_kind("a list of suspect labels", _SUSPECTS_HEADER)
PAGE = Kind("a report", lambda path: b": polytag report</title>\n<style>" in beginning(path))


def _data_url(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _picture_of(figure: Figure) -> str:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130)
    return _data_url("png", buffer.getvalue())


def _training_curves(history: Sequence[Mapping[str, Any]]) -> str:
    figure = Figure(figsize=(11, 2.8), layout="constrained")
    loss, quality, rate = figure.subplots(1, 3)
    style: dict[str, Any] = {"marker": "o" if len(history) < 40 else "", "markersize": 3}
    epochs = [line["epoch"] + 1 for line in history]
    loss.plot(
        epochs, [line["data_loss"] for line in history], color=_BLUE, label="training", **style
    )
    rate.plot(epochs, [line["learning_rate"] for line in history], color=_BLUE, **style)
    checked = [
        (line["epoch"] + 1, next(iter(line["validation"].values())))
        for line in history
        if line["validation"]
    ]
    for axes, name in ((loss, "loss"), (quality, "mAP")):
        points = [epoch for epoch, _ in checked], [found[name] for _, found in checked]
        axes.plot(*points, color=_ORANGE, label="validation", **style)
    loss.legend(frameon=False)
    for axes, title in ((loss, "Data loss"), (quality, "Validation mAP"), (rate, "Learning rate")):
        axes.set(title=title, xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return _picture_of(figure)


def _frequency_plot(rows: list[list[Any]], counted_in: str) -> str:
    figure = Figure(figsize=(5.4, 3.9), layout="constrained")
    axes = figure.subplots()
    points = np.array([(row[1], row[3]) for row in rows if row[3] is not None]).reshape(-1, 2)
    crowded = len(points) > 1000
    axes.scatter(
        points[:, 0],
        points[:, 1],
        s=4 if crowded else 18,
        alpha=0.3 if crowded else 0.7,
        color=_BLUE,
        linewidths=0,
    )
    if len(points) and points[:, 0].max() > 10 * points[:, 0].min():
        axes.set_xscale("symlog", linthresh=1)
    axes.set(xlabel=f"{counted_in} images of the class", ylabel="AP", ylim=(-0.03, 1.03))
    return _picture_of(figure)


def _precision_curve(column: ClassScores) -> list[int]:
    """The best precision, in per cent, at each of `_RECALLS` or beyond."""
    hits, predicted = column.counts_at(column.positive)  # From full recall down.
    envelope = np.maximum.accumulate(hits / predicted)
    last = np.searchsorted(-hits, -_RECALLS * len(hits) + 1e-9, side="right") - 1
    return np.round(100 * envelope[last]).astype(int).tolist()


@dataclass
class Report:
    title: str
    names: list[str]
    training_positives: list[int]
    thresholds: np.ndarray
    history: Sequence[Mapping[str, Any]]
    figures: Figures
    weights: str  # Which were used, in words.
    table: ScoreTable
    splits: Mapping[str, Split]  # The evaluated one first.
    found: Mapping[str, Disagreements]
    remark: str = ""
    shows_figures: bool = True  # False where they would mislead.

    def _class_rows(self) -> list[list[Any]]:
        """Name, training images, support, AP, precision, recall, threshold, curve."""
        rows = []
        for column in self.table.by_class():
            at, support = column.class_index, len(column.positive)
            hits, predicted = (int(count) for count in column.counts_at(self.thresholds[at]))
            values = [
                column.average_precision() if support else None,
                hits / predicted if predicted else None,
                hits / support if support else None,
                float(self.thresholds[at]),
            ]
            rounded = [None if value is None else round(value, 4) for value in values]
            frequency = self.training_positives[at] if self.training_positives else support
            curve = _precision_curve(column) if support else []
            rows.append([self.names[at], frequency, support, *rounded, curve])
        return rows

    def _describe(self, cell: Disagreement, thumbnail: bool = True) -> dict[str, Any]:
        record = next(self.splits[cell.split].read([cell.position]))
        described = cell._asdict() | {"name": record.name, "tag": self.names[cell.class_index]}
        described["advice"] = "remove" if cell.label else "add"
        if thumbnail:
            picture, buffer = Image.open(io.BytesIO(record.image)), io.BytesIO()
            picture.thumbnail((_THUMBNAIL, _THUMBNAIL))
            picture.convert("RGB").save(buffer, "JPEG", quality=80)
            described["picture"] = _data_url("jpeg", buffer.getvalue())
        return described

    def _suspects(self) -> list[Disagreement]:
        cells = (
            cell for found in self.found.values() for cell in found.false_positives + found.misses
        )
        return sorted(cells, reverse=True)

    def write_suspects(self, path: Path) -> None:
        with atomic_table(path, *_SUSPECTS_HEADER) as write:
            for rank, cell in enumerate(self._suspects(), 1):
                row = self._describe(cell, thumbnail=False)
                numbers = (
                    f"{cell.label:g}",
                    f"{cell.score:.6g}",
                    row["advice"],
                    f"{cell.margin:.3f}",
                )
                write(rank, cell.split, row["name"], row["tag"], *numbers)

    def write_page(self, path: Path, suspects_file: str) -> None:
        loader = jinja2.FileSystemLoader(Path(__file__).parent)
        pages = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
        pages.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
        split, rows = next(iter(self.splits)), self._class_rows()
        page = pages.get_template("report.html").render(
            title=self.title,
            split=split,
            figures=self.figures,
            metrics=self.figures.metrics,
            weights=self.weights,
            remark=self.remark,
            shows_figures=self.shows_figures,
            chosen=in_words(self.figures.chosen_here),
            rows=rows,
            curves=_training_curves(self.history) if self.history else "",
            frequency=_frequency_plot(
                rows, "training" if self.training_positives else "validation"
            ),
            galleries={
                "Worst false positives": [
                    *map(self._describe, self.found[split].false_positives[:_GALLERY])
                ],
                "Worst misses": [*map(self._describe, self.found[split].misses[:_GALLERY])],
            },
            suspects=[*map(self._describe, self._suspects()[:_SUSPECTS_SHOWN])],
            searched=list(self.found),
            suspects_file=suspects_file,
        )
        with atomic_open(path) as stream:
            stream.write(page)
