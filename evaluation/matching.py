"""Which of a model's tags each class of some labels is."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from polytag.data_processing.records.examples import Record
from polytag.data_processing.records.split import Split
from polytag.support.console import log, progress
from polytag.support.errors import UserError, quoted
from polytag.support.parallel import in_batches

_IMAGES_AT_A_TIME, _CELLS_AT_A_TIME = 256, 1 << 20


class ModelClasses(Protocol):
    names: list[str]
    named: bool
    renumbered: bool


class Matched(NamedTuple):
    places: np.ndarray  # For each class of the records, the model's index for it, or -1.
    only_in_model: list[str]
    only_in_labels: list[str]

    def warn(self, model: str = "the model") -> None:
        for side, names in ((model, self.only_in_model), ("the labels", self.only_in_labels)):
            if names:
                lacking = "" if model in (side, "the model") else f" that {model} lacks"
                shown = quoted(names, 200)
                log.warning("%d tags%s are only in %s: %s", len(names), lacking, side, shown)


def by_name(classes: ModelClasses, split: Split) -> Matched:
    """Where either side has only indices, they stand for the other's classes in order."""
    own, other = classes.names, split.manifest.classes
    # Indices that were kept while others were dropped have their numbers as names.
    sides = (classes.renumbered, own), (split.manifest.renumbered, other)
    are_numbers = any(is_cut and all(map(str.isdecimal, names)) for is_cut, names in sides)
    if not (are_numbers or (classes.named and split.manifest.named)):
        if classes.renumbered:
            raise UserError(
                "the labels are bare indices, and the model's tags were merged or dropped; give "
                "the labels' class list as --classes, and any --rename"
            )
        if len(other) > len(own) or (split.manifest.named and len(other) < len(own)):
            raise UserError(
                f"the labels have {len(other)} classes and the model {len(own)}, and one of them "
                "has no names to match by; give the labels' class list as --classes"
            )
        return Matched(np.arange(len(other)), [], [])
    index, listed = {name: place for place, name in enumerate(own)}, set(other)
    if not listed & index.keys():
        raise UserError(
            f"the labels have tags such as {quoted(other[:3])}, and the model none of them: it has "
            f"{quoted(own[:3])}"
        )
    places = np.array([index.get(name, -1) for name in other])
    return Matched(
        places, [n for n in own if n not in listed], [n for n in other if n not in index]
    )


def in_model_order(record: Record, places: np.ndarray | None, class_num: int) -> np.ndarray:
    """Its labels by the model's classes. `places` are those of `Matched`, if they differ."""
    if places is not None:
        kept = {places[at]: value for at, value in record.labels.items() if places[at] >= 0}
        record = dataclasses.replace(record, labels=kept)
    return record.dense(class_num)


def label_batches(split: Split, places: np.ndarray | None, class_num: int) -> Iterator[np.ndarray]:
    records = progress(split.read_labels(), total=len(split), desc="labels")
    rows = (in_model_order(record, places, class_num) for record in records)
    size = max(1, min(_IMAGES_AT_A_TIME, _CELLS_AT_A_TIME // class_num))
    yield from map(np.stack, in_batches(rows, size))
