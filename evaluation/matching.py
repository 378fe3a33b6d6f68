"""Which of a model's tags each class of some labels is."""

from typing import NamedTuple, Protocol

import numpy as np

from polytag.data_processing.records.split import Split
from polytag.support.errors import UserError, quoted


class ModelClasses(Protocol):
    @property
    def names(self) -> list[str]: ...
    @property
    def named(self) -> bool: ...
    @property
    def renumbered(self) -> bool: ...


class Matched(NamedTuple):
    places: np.ndarray  # For each class of the records, the model's index for it, or -1.
    only_in_model: list[str]
    only_in_labels: list[str]


def by_name(classes: ModelClasses, split: Split) -> Matched:
    """Where either side has only indices, they stand for the other's classes in order."""
    own, other = classes.names, split.manifest.classes
    if not (classes.named and split.manifest.named):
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
