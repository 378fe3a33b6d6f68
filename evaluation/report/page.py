"""Writes the report: one HTML page that needs no other file, and a CSV of suspect labels."""

import collections
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import xxhash

from polytag.evaluation.figures import Figures, in_words
from polytag.evaluation.groups import group_results
from polytag.evaluation.matching import in_model_order
from polytag.evaluation.report import advice
from polytag.evaluation.report.groups import drawn
from polytag.evaluation.report.photos import (
    Place,
    describe_photos,
    pictures_in_page,
    pictures_of,
    records_at,
    rounded,
)
from polytag.evaluation.report.plots import frequency_plot, training_curves
from polytag.evaluation.report.reasons import Explainer, similar_photos, tag_maps
from polytag.evaluation.report.scored import ScoredSplit
from polytag.evaluation.report.suspects import Suspect
from polytag.evaluation.report.tags import TagReview, review_tags
from polytag.support.files import atomic_open, atomic_table
from polytag.support.ownership import Kind, beginning, table_kind

_MOST_FINDABLE = 20_000  # Photos that the page lists, beside those of its mistakes and suspects.
_SUSPECTS_HEADER = ("rank", "split", "name", "tag", "label", "score", "advice", "margin")
SUSPECTS = table_kind("a list of suspect labels", _SUSPECTS_HEADER)
PAGE = Kind("a report", lambda path: b": polytag report</title>\n<style>" in beginning(path))


def _in_turn(*lists: Sequence[Any]) -> Iterator[Any]:
    """The first of each, then the second of each, and so on."""
    return (item for items in itertools.zip_longest(*lists) for item in items if item is not None)


@dataclass
class Report:
    model_dir: Path
    names: list[str]
    training_positives: list[int]
    thresholds: np.ndarray
    figures: Figures
    about: str  # Which weights and scores were used, in words.
    scored: Sequence[ScoredSplit]  # The evaluated one first.
    suspects: Sequence[Suspect]  # In any of them, the firmest first.
    history: Sequence[Mapping[str, Any]] = ()
    remark: str = ""
    shows_figures: bool = True  # False where they would mislead.
    picture_megabytes: int = 20
    earlier_page: Path | None = None  # Its pictures need not be made again.
    explainer: Explainer | None = None
    training: str = "train"  # The name of the split in which similar photos are sought.

    @functools.cached_property
    def _splits(self) -> dict[str, ScoredSplit]:
        return {scored.name: scored for scored in self.scored}

    @functools.cached_property
    def tags(self) -> list[TagReview]:
        return review_tags(self.scored[0], self.names, self.training_positives, self.thresholds)

    @functools.cached_property
    def weakest(self) -> list[advice.WeakTag]:
        return advice.weakest_tags(self.tags, self.suspects) if self.shows_figures else []

    def write_suspects(self, path: Path) -> None:
        by_place, known = collections.defaultdict(list), dict[Suspect, tuple[str, float]]()
        for cell in self.suspects:
            by_place[cell.split, cell.position].append(cell)
        for place, record in records_at(self._splits, list(by_place)):
            labels = in_model_order(record, self._splits[place[0]].places, len(self.names))
            known |= {cell: (record.name, labels[cell.class_index]) for cell in by_place[place]}
        with atomic_table(path, *_SUSPECTS_HEADER) as write:
            for rank, cell in enumerate(self.suspects, 1):
                (name, label), verb = known[cell], "add" if cell.adds else "remove"
                numbers = f"{label:g}", f"{cell.score:.6g}", verb, round(cell.margin, 3)
                write(rank, cell.split, name, self.names[cell.class_index], *numbers)

    def _mistakes(self, tags: Sequence[TagReview], weakest: list[advice.WeakTag]) -> list[Place]:
        """In the order in which they get pictures: the weakest tags', then each tag's in turn."""

        def of(some: Sequence[TagReview]) -> Iterator[Place]:
            cells = _in_turn(*(list(_in_turn(tag.false_positives, tag.misses)) for tag in some))
            return ((self.scored[0].name, position) for position, _ in cells)

        frequent = sorted(tags, key=lambda tag: -tag.support)
        return [*of([weak.tag for weak in weakest]), *of(frequent)]

    def _reasons(self, pictured: list[Place], number: Mapping[Place, int]) -> dict[str, Any]:
        if not (explainer := self.explainer):
            return {"maps": {}, "similar": {}}
        doubted = {(cell.split, cell.position): cell.class_index for cell in self.suspects[::-1]}
        maps = tag_maps(explainer, self._splits, pictured, doubted)
        similar = similar_photos(
            explainer, self._splits, set(pictured), list(number), self.training
        )
        return {
            "maps": {number[place]: own for place, own in maps.items()},
            "similar": {number[at]: [number[n] for n in own] for at, own in similar.items()},
        }

    def _data(self, tags: Sequence[TagReview], weakest: list[advice.WeakTag]) -> dict[str, Any]:
        """For the scripts; `data.js` names the lists' entries."""
        doubted = [(cell.split, cell.position) for cell in self.suspects]
        mistakes, room = self._mistakes(tags, weakest), self.picture_megabytes * 1_000_000
        every = ((each.name, at) for each in self.scored for at in range(each.table.images))
        others = list(itertools.islice(every, _MOST_FINDABLE))
        made = pictures_in_page(self.earlier_page) if self.earlier_page else {}
        pictures = pictures_of(self._splits, [*_in_turn(doubted, mistakes), *others], room, made)
        places = list(dict.fromkeys([*pictures, *mistakes, *others]))
        number, split = {place: at for at, place in enumerate(places)}, self.scored[0].name
        chosen = {self.names[index] for index in self.scored[0].structure.chosen_classes}

        def row(tag: TagReview) -> list[Any]:
            precision = tag.average_precision and round(tag.average_precision, 4)
            cells = (
                [n for at, score in kind for n in (number[split, at], rounded(score))]
                for kind in (tag.false_positives, tag.misses)
            )
            counts = tag.training, tag.support, tag.hits, tag.given
            lists = tag.curve, *cells, tag.confusions
            threshold = None if tag.name in chosen else float(f"{tag.threshold:.4g}")
            return [tag.name, *counts, precision, threshold, *lists]

        return self._reasons(list(pictures), number) | {
            # Reports of one model folder share their decisions, so that rounds add up.
            "key": xxhash.xxh3_64_hexdigest(ascii(str(self.model_dir)).encode()),
            "hasPrecision": not (self.figures.known_part or self.figures.lacks_tags),
            "oneOf": self.scored[0].structure.one_of,
            "allPhotos": sum(each.table.images for each in self.scored),
            "splits": list(self._splits),
            "tags": list(map(row, tags)),
            "photos": describe_photos(self._splits, places),
            "suspects": [
                [number[place], cell.class_index, rounded(cell.score), int(cell.adds)]
                for place, cell in zip(doubted, self.suspects, strict=True)
                if place in pictures
            ],
            "pictures": list(pictures.values()),
        }

    def write_page(self, path: Path, suspects_file: str) -> None:
        loader = jinja2.FileSystemLoader(Path(__file__).parent)
        pages = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
        pages.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
        data = self._data(self.tags, self.weakest)
        page = pages.get_template("page.html").render(
            report=self,
            title=self.model_dir.name,
            figures=self.figures,
            metrics=self.figures.metrics,
            chosen=in_words(self.figures.chosen_here),
            plain_words=advice.in_plain_words(self.figures),
            weakest=self.weakest,
            few=advice.FEW_PHOTOS,
            rare=sum(count < advice.FEW_PHOTOS for count in self.training_positives),
            curves=training_curves(self.history) if self.history else "",
            groups=list(map(drawn, group_results(self.scored[0].table, self.names))),
            frequency=frequency_plot(self.tags),
            pictures="\n".join(data.pop("pictures")),
            data=data,
            suspects_file=suspects_file,
        )
        with atomic_open(path) as stream:
            stream.write(page)
