"""Prints a split's statistics and checks its shards. The exit status is 1 if one is damaged.

polytag describe DATA/train [--plot stats.png]
polytag describe DATA/train --records
"""

import json
import struct
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from polytag.data_processing.records.fingerprints import duplicates, shared
from polytag.data_processing.records.labels import UNKNOWN
from polytag.data_processing.records.split import Split, holds_records, open_split
from polytag.data_processing.records.statistics import Survey, survey
from polytag.settings.command_flags import CommandFlags
from polytag.support import cli
from polytag.support.buckets import Location, locate
from polytag.support.errors import UsageError, UserError
from polytag.support.files import atomic_open
from polytag.support.options import boolean, string
from polytag.support.ownership import Kind, beginning
from polytag.support.replacement import replacing
from polytag.tools.parsing import flag_values

_SHOWN, _BAR_WIDTH = 10, 40
_USUAL_SPLITS = ("train", "val", "validation", "test")


@dataclass(frozen=True)
class Options:
    records: bool = boolean("Print a JSON line per image instead, with its non-negative labels.")
    plot: str = string("", "Also draw both distributions into this .png, .svg or .pdf file.")
    all_classes: bool = boolean("List every class.")
    decode: bool = boolean("Also decode every image.")
    compare: str = string("", "A split to check for overlap. Unset: those beside this one.")


def print_records(split: Split) -> None:
    names = split.manifest.classes
    for record in split.read():
        listed = range(len(names)) if record.unlisted else sorted(record.labels)
        values = ((index, record.labels.get(index, UNKNOWN)) for index in listed)
        labels = {names[i]: int(v) if v == int(v) else float(f"{v:.7g}") for i, v in values if v}
        print(json.dumps({"name": record.name, "labels": labels}))


def _printable(text: str) -> str:
    return text if text.isprintable() else repr(text)


def _examples(count: int, texts: Iterable[str]) -> str:
    shown = ", ".join(map(_printable, texts)) + (", ..." if count > _SHOWN else "")
    return f"{count} ({shown})" if count else "0"


def _print_bars(title: str, rows: Sequence[tuple[str, int]]) -> None:
    print(f"\n{title}")
    most = max((count for _, count in rows), default=0) or 1
    width = min(30, max((len(label) for label, _ in rows), default=0))
    for label, count in rows:
        print(
            f"  {_printable(label)[:30]:<{width}} {count:>9}  "
            f"{'#' * round(_BAR_WIDTH * count / most)}"
        )


def _print_copies(split: Split, others: Sequence[Location]) -> None:
    def names(positions: Iterable[int]) -> list[str]:
        return [record.name for record in split.read(positions)]

    count, pairs = duplicates(own := split.fingerprints(), _SHOWN)
    shown = (" = ".join(names(pair)) for pair in pairs)
    print(f"duplicates (the same bytes): {_examples(count, shown)}")
    for other in others:
        try:
            both = np.flatnonzero(shared(own, open_split(other).fingerprints()))
            print(f"overlap with {other.name}: {_examples(len(both), names(both[:_SHOWN]))}")
        except UserError as error:
            print(f"overlap with {other.name}: not checked ({error})")


def print_statistics(
    split: Split, found: Survey, others: Sequence[Location], all_classes: bool
) -> None:
    names, images = split.manifest.classes, found.images
    counts = found.tally.manifest_fields(len(names))
    positives = np.array(counts["positives"])
    print(f"{split.folder}: {images} images, {len(names)} classes, {len(split.files)} shards")
    print(f"layout: {split.manifest.layout}")
    if split.manifest.counts:
        print(
            "conversion: " + ", ".join(f"{n} {kind}" for kind, n in split.manifest.counts.items())
        )
    print(f"positives: {positives.sum()} ({positives.sum() / max(images, 1):.2f} per image)")
    print(f"unknown labels: {images * len(names) - sum(counts['known'])}")
    print(f"images with no tag: {found.tags_per_image[0]}")
    empty = np.flatnonzero(positives == 0)
    print(f"classes with no positive: {_examples(len(empty), (names[i] for i in empty[:_SHOWN]))}")
    if not found.problems:
        _print_copies(split, others)
    print(f"shard checks: {len(found.problems) or 'no'} problems")
    rows = [(names[i], int(positives[i])) for i in np.argsort(-positives, kind="stable")]
    if all_classes or len(rows) <= 3 * _SHOWN:
        _print_bars("Images per class", rows)
    else:
        title = f"Images per class: most and least common (median {np.median(positives):g})"
        _print_bars(title, rows[:_SHOWN] + rows[-_SHOWN:])
    _print_bars("Tags per image", [(str(k), n) for k, n in sorted(found.tags_per_image.items())])


def _is_plot(path: Path) -> bool:
    """Matplotlib's work, in the size that `plot` gives it."""
    content = beginning(path, 1 << 24)
    sizes = (
        b"IHDR" + struct.pack(">II", 1200, 456),
        b'viewBox="0 0 720 273.6"',
        b"0 0 720 273.6 ]",
    )
    return b"Matplotlib" in content and any(size in content for size in sizes)


def plot(found: Survey, class_num: int, path: Path) -> None:
    from matplotlib.figure import Figure  # Slow to import.
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    counts = sorted((found.tally.positives[index] for index in range(class_num)), reverse=True)
    left.stairs(counts, np.arange(class_num + 1) + 0.5, fill=True)
    left.set(title="Images per class", xlabel="class, by rank", ylabel="images", yscale="log")
    left.set_ylim(bottom=0.5)
    right.bar(list(found.tags_per_image), list(found.tags_per_image.values()))
    right.set(title="Tags per image", xlabel="tags", ylabel="images")
    for axes in (left, right):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    with atomic_open(path, "wb") as stream:
        figure.savefig(stream, format=path.suffix[1:].lower(), dpi=120)


def main(argv: Sequence[str]) -> None:
    given, rest = flag_values(CommandFlags([Options]), argv, __doc__, positional=1)
    values = Options(**given)
    if not rest:
        raise UsageError("give the folder of a split, such as DATA/train")
    if values.plot and Path(values.plot).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UsageError("--plot must end in .png, .svg or .pdf")
    folder = locate(rest[0])
    split = open_split(folder / "train" if holds_records(folder / "train") else folder)
    if values.records:
        print_records(split)
        return
    here = split.folder.resolve()
    beside = [here.parent / name for name in _USUAL_SPLITS if name != here.name]
    others = [locate(values.compare)] if values.compare else list(filter(holds_records, beside))
    plots = {Path(values.plot): Kind("a plot of `describe`", _is_plot)} if values.plot else {}
    with replacing(plots) as paths:
        found = survey(split, values.decode)
        print_statistics(split, found, others, values.all_classes)
        for path in paths:
            plot(found, split.class_num, path)
    if found.problems:
        raise UserError("damaged shards:\n  " + "\n  ".join(found.problems[:20]))


if __name__ == "__main__":
    sys.exit(cli.run(main))
