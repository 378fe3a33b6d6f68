"""Tags images, or boxes within them.

  polytag predict --model_dir MODEL --images PHOTOS --result tags.jsonl
  polytag predict --model_dir MODEL --images UNLABELLED --uncertain 200 --result to_label.csv

By default a tag is listed if it reaches the threshold tuned for its class; a model without
thresholds lists the top five. Run again after a kill, it continues.
"""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from polytag.data_processing.readers.class_files import read_class_list
from polytag.data_processing.readers.class_lists import ClassList
from polytag.data_processing.readers.sheet import BLANK_SHEET
from polytag.data_processing.readers.text import TextFile
from polytag.data_processing.sources.pictures import Picture
from polytag.evaluation.selection import Selection
from polytag.support import cli
from polytag.support.console import log
from polytag.support.errors import UserError
from polytag.support.files import atomic_open, is_stream
from polytag.tagger.inference import tag_files
from polytag.tools.picture_command import PictureCommand


def _selection(model: Any, values: Any) -> Selection:
    classes = ClassList(model.classes.names, parents=model.classes.parents)
    if values.dictionary:
        classes = read_class_list(TextFile(Path(values.dictionary)))
        if len(classes.names) != model.config.class_num:
            raise UserError(
                f"{values.dictionary} has {len(classes.names)} classes, the model "
                f"{model.config.class_num}"
            )
    if values.hierarchy and not classes.parents:
        raise UserError(
            "--hierarchy needs parents: give the class list that has them as --dictionary"
        )
    most, thresholds = values.top_k_pred or 0, values.threshold or 0.0
    if values.top_k_pred is None and values.threshold is None:
        tuned, most = model.tagging_rule(regions=bool(values.boxes))
        thresholds = 0.0 if tuned is None else tuned
        log.info(
            "listing %s", "the top five tags" if most else "tags that reach their tuned thresholds"
        )
    parents = classes.parents if values.hierarchy else None
    return Selection(classes.names, most, thresholds, model.ranking_offsets(), parents)


class TagFile:
    def __init__(self, values: Any) -> None:
        self._values, self._is_table = values, values.result.lower().endswith(".csv")

    def prepare(self, model: Any) -> object:
        select = self._select = _selection(model, self._values)
        numbers = [np.asarray(each).tolist() for each in (select.thresholds, select.offsets)]
        return select.names, select.most, numbers, select.parents

    def encode(self, pictures: list[Picture], rows: Any) -> bytes:
        subjects = [(p.name, list(box)) for p in pictures for box in p.boxes]
        subjects = subjects or [(p.name, []) for p in pictures]
        tagged = zip(subjects, self._select(rows["scores"], rows["logits"]), strict=True)
        return tag_files.as_rows(tagged) if self._is_table else tag_files.as_lines(tagged)

    def write(self, chunks: Iterable[bytes], paths: list[Path]) -> None:
        with atomic_open(paths[0], "wb") as stream:
            if self._is_table:
                stream.write(tag_files.table_header(bool(self._values.boxes)))
            stream.writelines(chunks)


def _choose_photos(command: PictureCommand) -> None:
    from polytag.tagger.evaluate.sheet_to_label import SheetToLabel

    values, result = command.values, Path(command.values.result)
    for name in ("top_k_pred", "threshold", "boxes", "hierarchy", "dictionary"):
        if values[name].present:
            raise cli.UsageError(f"--{name} is for tagging, and does not go with --uncertain")
    if result.suffix.lower() != ".csv" and not is_stream(result):
        raise cli.UsageError("with --uncertain, --result is a sheet, and must end in .csv")
    command.run(SheetToLabel(values.uncertain, values.model_dir), {result: BLANK_SHEET})


def main(argv: Sequence[str]) -> None:
    command = PictureCommand("prior_adjust")
    add, values = command.add, command.values
    add.text("result", "The file to write: CSV if it ends in .csv, else JSON Lines.")
    add.integer("top_k_pred", None, "List each image's best tags, this many.", low=1)
    add.fraction("threshold", None, "List the tags that score at least this; 0 lists all.")
    add.text("boxes", "A table of name, x0, y0, x1, y1 in pixels: tag these regions instead.")
    add.switch("hierarchy", "Raise each class's score to the highest among its descendants.")
    add.text("dictionary", "A class list, for the names and parents that a checkpoint lacks.")
    add.integer("uncertain", None, "Write a sheet of the photos to label next, this many.", low=1)
    command.parse(argv, __doc__)
    if values.uncertain:
        _choose_photos(command)
        return
    outputs = {Path(values.result): tag_files.TAGS}
    command.run(TagFile(values), outputs, [values.dictionary], boxes=values.boxes)


if __name__ == "__main__":
    sys.exit(cli.run(main))
