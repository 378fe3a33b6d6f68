"""Says what was understood of the annotations, and which of the tags look like something else."""

import collections
import re
from collections.abc import Iterable, Mapping

import numpy as np

from polytag.data_processing.conversion.catalog import Catalog
from polytag.data_processing.readers.base import Reader
from polytag.data_processing.readers.class_lists import ClassList, Tag
from polytag.data_processing.readers.columns.profile import DATE
from polytag.data_processing.readers.split_names import SPLITS, split_meant
from polytag.data_processing.records.labels import UNKNOWN
from polytag.support.console import log
from polytag.support.errors import quoted

_TAGS_SHOWN, _LABELS_SHOWN = 5, 8
_EMPTY_MARKS = ("nan", "null", "n/a", "#n/a")
_LITTLE_WORDS = ("the", "of", "with", "in", "on", "at", "is")
_JOINERS = ("&", "+", "/", "-", "and")
_WITH_VALUE = re.compile(r"(.*[^\d\s]) ?[:=(] ?[\d.]+%?\)?")
_MEASUREMENT = re.compile(r"-?\d*\.\d*[1-9]\d*|(\d+,){3,}\d+")


def _counted(names: list[str], counts: Iterable[tuple[int, int]]) -> str:
    return ", ".join(f"{quoted(names[index], 40)} {count:,}" for index, count in counts)


def _example(catalog: Catalog, classes: ClassList, indices: Mapping[Tag, int]) -> str:
    entry = catalog.example
    assert entry
    values = {classes.names[indices[tag]]: value for tag, value in entry.labels if value}
    words = {1.0: "", UNKNOWN: " unknown"}
    labels = [quoted(name, 40) + words.get(value, f" {value:g}") for name, value in values.items()]
    shown = ", ".join(labels[:_LABELS_SHOWN] + ["..."] * (len(labels) > _LABELS_SHOWN))
    rest = "; unlisted classes are unknown" if entry.unlisted else ""
    return f"example: {entry.where}: {quoted(entry.name, 100)} has {shown or 'no tags'}{rest}"


def summary(
    reader: Reader, catalog: Catalog, classes: ClassList, indices: Mapping[Tag, int]
) -> list[str]:
    counts = catalog.positives(indices)
    ranked = sorted(counts.items(), key=lambda pair: (-pair[1], pair[0]))
    most, least = ranked[:_TAGS_SHOWN], ranked[_TAGS_SHOWN:][-_TAGS_SHOWN:]
    totals = f"{len(catalog):,} images"
    if reader.keeps_splits():
        sizes = zip(SPLITS, np.bincount(catalog.splits()), strict=False)
        totals += f" ({', '.join(f'{name} {size:,}' for name, size in sizes if size)})"
    totals += f" and {len(classes.names):,} classes"
    if unused := len(classes.names) - len(counts):
        totals += f", of which {unused:,} have no image"
    lines = [*reader.notes, totals]
    lines += [f"most frequent tags: {_counted(classes.names, most)}"] * bool(most)
    lines += [f"least frequent tags: {_counted(classes.names, least)}"] * bool(least)
    lines.append(_example(catalog, classes, indices))
    if catalog.missing:
        share = f"{catalog.missing:,} of {catalog.listed:,}"
        lines.append(f"no file for {share} rows, such as {catalog.first_missing}")
    return lines


def warn_of_odd_tags(tags: Mapping[Tag, str]) -> None:
    """The last net under every reader, for tags that no class list vouches for."""
    odd, stems = collections.defaultdict(list), collections.defaultdict(list)
    for tag in (tag for tag in tags if isinstance(tag, str)):
        if tag.lower() in _EMPTY_MARKS:
            odd[f"an empty cell; --cell_values={tag.lower()}=no drops it"].append(tag)
        elif DATE.fullmatch(tag) or _MEASUREMENT.fullmatch(tag):
            odd["a date or a measurement; --label_columns chooses the labels"].append(tag)
        elif tag in _JOINERS:
            odd[f"a separator; --tag_separator=' {tag} ' makes it one"].append(tag)
        elif named := _WITH_VALUE.fullmatch(tag):
            stems[named[1]].append(tag)
    if sum(len(same) for same in stems.values() if len(same) > 1) * 2 > len(tags):
        odd["a name with a value, which must be from 0 to 1"] = max(stems.values(), key=len)
    if len(words := [tag for tag in _LITTLE_WORDS if tag in tags]) > 2:
        odd.clear()
        odd["a word of a sentence; captions need commas between their tags"] = words
    splits = [tag for tag in tags if isinstance(tag, str) and split_meant(tag)]
    if len(set(map(split_meant, splits))) > 1:
        odd["a split, as do others; see --split_column and --label_columns"] = splits
    for doubt, (tag, *_) in odd.items():
        log.warning(
            "%s: %s is taken as a class (--classes keeps it so), but looks like %s",
            *(tags[tag], quoted(tag), doubt),
        )
