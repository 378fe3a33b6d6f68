"""The error report: one HTML page that needs no other file, and a CSV of suspect labels."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from polytag.data_processing.records.split import Split
from polytag.evaluation.figures import Figures, in_words
from polytag.evaluation.report.plots import data_url, frequency_plot, training_curves
from polytag.evaluation.report.suspects import Disagreement, Disagreements
from polytag.evaluation.table import ClassScores, ScoreTable
from polytag.support.files import atomic_open, atomic_table
from polytag.support.ownership import Kind, beginning, table_kind

_RECALLS = np.linspace(0, 1, 21)
_THUMBNAIL, _GALLERY, _SUSPECTS_SHOWN = 144, 24, 50
_SUSPECTS_HEADER = ("rank", "split", "name", "tag", "label", "score", "advice", "margin")
SUSPECTS = table_kind("a list of suspect labels", _SUSPECTS_HEADER)
PAGE = Kind("a report", lambda path: b": polytag report</title>\n<style>" in beginning(path))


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
            described["picture"] = data_url("jpeg", buffer.getvalue())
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
        page = pages.get_template("page.html").render(
            title=self.title,
            split=split,
            figures=self.figures,
            metrics=self.figures.metrics,
            weights=self.weights,
            remark=self.remark,
            shows_figures=self.shows_figures,
            chosen=in_words(self.figures.chosen_here),
            rows=rows,
            curves=training_curves(self.history) if self.history else "",
            frequency=frequency_plot(rows, "training" if self.training_positives else "validation"),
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
