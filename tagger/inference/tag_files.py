"""The files that `predict` writes, and how they are told from label files of the same form.

People write round confidences, such as 1.0 or 0.9. A model's scores are rarely round, and one that
is gets written with seven decimals.
"""

import codecs
import csv
import dataclasses
import io
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from polytag.data_processing.readers.class_files import read_class_list
from polytag.data_processing.readers.text import TextFile
from polytag.settings.commands import JobOptions, TagOptions
from polytag.support.console import log
from polytag.support.errors import UsageError, UserError
from polytag.support.files import as_text_cells, atomic_open
from polytag.support.ownership import Kind, first_lines, table_kind
from polytag.tagger.inference.batches import Predicted
from polytag.tagger.inference.opening import OpenedModel
from polytag.tagger.model.description import DEFAULT_TAGS

_UNFAMILIAR = "unfamiliar"
_ROUND = re.compile(r"\d(\.\d{1,3})?")
_HEADERS = ("name", "tag", "score"), ("name", "x0", "y0", "x1", "y1", "tag", "score")
_WITH_UNFAMILIAR = ("name", _UNFAMILIAR, "tag", "score")


class Tagged(NamedTuple):
    name: str
    box: list[float]  # Empty for a whole picture.
    tags: dict[str, float]
    unfamiliar: float | None = None

    def extras(self) -> dict[str, float]:
        return {} if self.unfamiliar is None else {_UNFAMILIAR: round(self.unfamiliar, 4)}


def _spelled(score: float) -> str:
    return f"{score:.7f}" if round(score, 3) == score else json.dumps(score)


def _text(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def as_lines(tagged: Iterable[Tagged]) -> bytes:
    lines = []
    for each in tagged:
        name, box, tags, _ = each
        subject = _text({"name": name, **({"box": box} if box else {}), **each.extras()})[:-1]
        scores = ", ".join(f"{_text(tag)}: {_spelled(score)}" for tag, score in tags.items())
        lines.append(f'{subject}, "tags": {{{scores}}}}}\n')
    return "".join(lines).encode(errors="backslashreplace")


def _csv(rows: Iterable[Sequence[object]]) -> bytes:
    csv.writer(text := io.StringIO()).writerows(map(as_text_cells, rows))
    return text.getvalue().encode(errors="backslashreplace")


def table_header(boxes: bool, unfamiliar: bool = False) -> bytes:
    return codecs.BOM_UTF8 + _csv([_WITH_UNFAMILIAR if unfamiliar else _HEADERS[boxes]])


def as_rows(tagged: Iterable[Tagged]) -> bytes:
    return _csv(
        (each.name, *each.box, *each.extras().values(), *cells)
        for each in tagged
        for cells in [(tag, _spelled(score)) for tag, score in each.tags.items()] or [("", "")]
    )


def _is_prediction(path: Path) -> bool:
    lines = first_lines(path)
    if table_kind("", *_HEADERS, _WITH_UNFAMILIAR).holds(path):
        scores = [row[-1] for row in csv.reader(lines[1:]) if len(row) > 2 and row[-1]]
    else:
        rows = [json.loads(line, parse_float=str, parse_int=str) for line in lines]
        forms = ["name", "tags"], ["name", "box", "tags"], ["name", _UNFAMILIAR, "tags"]
        if any(list(row) not in forms for row in rows):
            return False
        if not all(isinstance(row["tags"], dict) for row in rows):
            return False
        scores = [score for row in rows for score in row["tags"].values()]
    return not scores or any(not _ROUND.fullmatch(s) and 0 <= float(s) <= 1 for s in scores)


TAGS = Kind("a result of `predict`", _is_prediction)


class TagFile:
    """The `ResultFormat` of `predict`."""

    def __init__(self, job: JobOptions, options: TagOptions) -> None:
        self._options, self._has_boxes = options, bool(job.boxes)
        if options.unfamiliar and (job.boxes or not job.result):
            raise UsageError("--unfamiliar is for whole photos, and is written to --result")
        self._is_table = job.result.lower().endswith(".csv")
        self.outputs: Mapping[Path, Kind] = {Path(job.result): TAGS}

    def prepare(self, model: OpenedModel) -> object:
        options, own = self._options, model.description.classes
        listed = read_class_list(TextFile(Path(options.dictionary))) if options.dictionary else own
        if len(listed.names) != len(own.names):
            counts = f"{len(listed.names)} classes, the model {len(own.names)}"
            raise UserError(f"{options.dictionary} has {counts}")
        if options.hierarchy and not listed.parents:
            raise UserError(
                "--hierarchy needs parents: give the class list that has them as --dictionary"
            )
        top_k = options.top_k_pred
        if top_k is None and options.threshold is None:
            top_k = DEFAULT_TAGS if self._has_boxes else None
            is_top = top_k or model.description.top_k
            log.info("listing %s", "the top five tags" if is_top else "tags at their thresholds")
        select = self._select = model.description.selection(top_k, options.threshold)
        select.names = listed.names
        if options.hierarchy:
            select.structure = dataclasses.replace(select.structure, parents=listed.parents)
            select.raises_scores = select.counts_parents = True
        numbers = [np.asarray(each).tolist() for each in (select.thresholds, select.offsets)]
        self._familiarity = model.needed_familiarity() if options.unfamiliar else None
        rule = select.most, numbers, repr(select.structure), select.raises_scores
        return select.names, *rule, options.unfamiliar

    def encode(self, batch: Predicted) -> bytes:
        subjects = [(p.name, list(box)) for p in batch.pictures for box in p.boxes]
        subjects = subjects or [(p.name, []) for p in batch.pictures]
        shares = [None] * len(subjects)
        if self._familiarity:
            shares = self._familiarity.unfamiliar(batch.features).tolist()
        rows = zip(subjects, self._select(batch.scores, batch.logits), shares, strict=True)
        tagged = [Tagged(*subject, tags, share) for subject, tags, share in rows]
        return as_rows(tagged) if self._is_table else as_lines(tagged)

    def write(self, chunks: Iterable[bytes], paths: list[Path]) -> None:
        with atomic_open(paths[0], "wb") as stream:
            if self._is_table:
                stream.write(table_header(self._has_boxes, self._options.unfamiliar))
            stream.writelines(chunks)
