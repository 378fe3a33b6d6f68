"""The files that `predict` writes, and how they are told from label files of the same form.

People write round confidences, such as 1.0 or 0.9. A model's scores are rarely round, and one that
is gets written with seven decimals.
"""

import codecs
import csv
import io
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from polytag.support.files import as_text_cells
from polytag.support.ownership import Kind, first_lines, table_kind

Tagged = tuple[tuple[str, list[float]], dict[str, float]]  # ((name, box or []), scores by tag)
_ROUND = re.compile(r"\d(\.\d{1,3})?")
_HEADERS = ("name", "tag", "score"), ("name", "x0", "y0", "x1", "y1", "tag", "score")


def _spelled(score: float) -> str:
    return f"{score:.7f}" if round(score, 3) == score else json.dumps(score)


def _text(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def as_lines(tagged: Iterable[Tagged]) -> bytes:
    lines = []
    for (name, box), tags in tagged:
        subject = _text({"name": name, **({"box": box} if box else {})})[:-1]
        scores = ", ".join(f"{_text(tag)}: {_spelled(score)}" for tag, score in tags.items())
        lines.append(f'{subject}, "tags": {{{scores}}}}}\n')
    return "".join(lines).encode(errors="backslashreplace")


def _csv(rows: Iterable[Sequence[object]]) -> bytes:
    csv.writer(text := io.StringIO()).writerows(map(as_text_cells, rows))
    return text.getvalue().encode(errors="backslashreplace")


def table_header(boxes: bool) -> bytes:
    return codecs.BOM_UTF8 + _csv([_HEADERS[boxes]])


def as_rows(tagged: Iterable[Tagged]) -> bytes:
    return _csv(
        (name, *box, *cells)
        for (name, box), tags in tagged
        for cells in [(tag, _spelled(score)) for tag, score in tags.items()] or [("", "")]
    )


def _is_prediction(path: Path) -> bool:
    lines = first_lines(path)
    if table_kind("", *_HEADERS).holds(path):
        scores = [row[-1] for row in csv.reader(lines[1:]) if len(row) > 2 and row[-1]]
    else:
        rows = [json.loads(line, parse_float=str, parse_int=str) for line in lines]
        if any(list(row) not in (["name", "tags"], ["name", "box", "tags"]) for row in rows):
            return False
        if not all(isinstance(row["tags"], dict) for row in rows):
            return False
        scores = [score for row in rows for score in row["tags"].values()]
    return not scores or any(not _ROUND.fullmatch(s) and 0 <= float(s) <= 1 for s in scores)


TAGS = Kind("a result of `predict`", _is_prediction)
