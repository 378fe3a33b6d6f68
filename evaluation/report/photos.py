"""The photos in the report: each once, with its picture as long as there is room."""

import base64
import io
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from PIL import Image

from polytag.data_processing.records.examples import Record
from polytag.evaluation.report.scored import ScoredSplit
from polytag.support.console import progress
from polytag.support.parallel import parallel_map
from polytag.support.process import cores

Place = tuple[str, int]  # The name of a split, and a position in it.
_SIDE, _SIDE_OF_MANY, _MANY, _QUALITY = 640, 400, 300, 60
_MOST_LABELS, _AT_A_TIME = 20, 64


def rounded(score: float) -> float:
    return round(float(score), 3)


def records_at(
    splits: Mapping[str, ScoredSplit], places: list[Place]
) -> Iterator[tuple[Place, Record]]:
    """In the order of the files."""
    for name, own in itertools.groupby(sorted(places), lambda place: place[0]):
        positions = [position for _, position in own]
        for position, record in zip(positions, splits[name].split.read(positions), strict=True):
            yield (name, position), record


def _picture(image: bytes, side: int) -> str:
    """WebP, in base64. "" for a foreign record that Pillow cannot decode."""
    try:
        picture, buffer = Image.open(io.BytesIO(image)), io.BytesIO()
        picture.thumbnail((side, side), reducing_gap=1.5)
        picture.convert("RGB").save(buffer, "WEBP", quality=_QUALITY, method=1)
    except (OSError, ValueError, SyntaxError):
        return ""
    return base64.b64encode(buffer.getvalue()).decode()


def pictures_of(
    splits: Mapping[str, ScoredSplit], wanted: Iterable[Place], room: int
) -> dict[Place, str]:
    """For the first of `wanted`, as many as fit into `room` characters."""
    places, found = list(dict.fromkeys(wanted)), dict[Place, str]()
    side = _SIDE_OF_MANY if len(places) > _MANY else _SIDE
    for start in progress(range(0, len(places), _AT_A_TIME), desc="pictures", unit="batch"):
        records = records_at(splits, part := places[start : start + _AT_A_TIME])
        made = dict(
            parallel_map(lambda pair: (pair[0], _picture(pair[1].image, side)), records, cores())
        )
        for place in part:
            if (room := room - len(made[place])) < 0:
                return found
            found[place] = made[place]
    return found


def describe_photos(splits: Mapping[str, ScoredSplit], places: list[Place]) -> list[list[Any]]:
    """Each has its name, its split, its number of labels, those labels, and its best scores.

    Both lists alternate tags and scores. Last come those of the best tags whose label is unknown.
    """
    found = {}
    for place, record in progress(records_at(splits, places), total=len(places), desc="photos"):
        scored, position = splits[place[0]], place[1]
        own, best = slice(*scored.positives.indptr[position : position + 2]), scored.best[position]
        labels = list(zip(scored.positives.indices[own], scored.positives.data[own], strict=True))
        lists = (labels[:_MOST_LABELS], zip(best["tag"], best["score"], strict=True))
        flat = ([n for tag, score in each for n in (int(tag), rounded(score))] for each in lists)
        unknown = best["tag"][best["label"] < 0].tolist()
        found[place] = [record.name, list(splits).index(place[0]), len(labels), *flat, unknown]
    return [found[place] for place in places]
