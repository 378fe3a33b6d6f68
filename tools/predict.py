"""Tags images, or boxes within them.

  polytag predict --model_dir MODEL --images PHOTOS --result tags.jsonl

By default a tag is listed if it reaches the threshold tuned for its class; a model without
thresholds lists the top five.
"""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from polytag.data_processing.readers.class_lists import ClassList, read_class_list
from polytag.data_processing.readers.text import TextFile
from polytag.evaluation.ranking import Hierarchy, top_k
from polytag.support import cli
from polytag.support.console import log
from polytag.support.errors import UserError
from polytag.tagger import tag_files
from polytag.tools.model_command import DEVICE_FLAGS, Command


@dataclass
class Selection:
    """A tag is listed if it is among the best `most` and reaches its threshold."""

    names: list[str]
    most: int
    thresholds: Any
    offsets: Any = 0.0
    hierarchy: Hierarchy | None = None

    def __call__(self, scores: np.ndarray, logits: np.ndarray) -> Iterator[dict[str, float]]:
        keys, passing = logits + self.offsets, scores >= self.thresholds
        if self.hierarchy:
            scores, keys = self.hierarchy.lift(scores), self.hierarchy.lift(keys)
            passing = self.hierarchy.lift(scores >= self.thresholds)
        most = self.most or max(1, int(passing.sum(1).max()))
        for row, best in enumerate(top_k(np.where(passing, keys, -np.inf), most)):
            yield {self.names[i]: float(f"{scores[row, i]:.7g}") for i in best if passing[row, i]}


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
    hierarchy = Hierarchy(classes.parents) if values.hierarchy else None
    return Selection(classes.names, most, thresholds, model.ranking_offsets(), hierarchy)


def _predict(command: Command, result: Path) -> None:
    model, values = command.load(), command.values
    select = _selection(model, values)

    def tagged() -> Iterator[tag_files.Tagged]:
        for pictures, rows in command.infer(model, boxes=values.boxes):
            subjects = [(p.name, list(box)) for p in pictures for box in p.boxes]
            subjects = subjects or [(p.name, []) for p in pictures]
            yield from zip(subjects, select(rows["scores"], rows["logits"]), strict=True)

    if values.result.lower().endswith(".csv"):
        tag_files.write_table(result, tagged(), boxes=bool(values.boxes))
    else:
        tag_files.write_lines(result, tagged())


def main(argv: Sequence[str]) -> None:
    command = Command(*DEVICE_FLAGS, "prior_adjust", pictures=True)
    add, values = command.add, command.values
    add.text("result", "The file to write: CSV if it ends in .csv, else JSON Lines.")
    add.integer("top_k_pred", None, "List each image's best tags, this many.", low=1)
    add.fraction("threshold", None, "List the tags that score at least this; 0 lists all.")
    add.text("boxes", "A table of name, x0, y0, x1, y1 in pixels: tag these regions instead.")
    add.switch("hierarchy", "Raise each class's score to the highest among its descendants.")
    add.text("dictionary", "A class list, for the names and parents that a checkpoint lacks.")
    command.parse(argv, __doc__, "images", "result")
    with command.results(
        {Path(values.result): tag_files.TAGS}, values.boxes, values.dictionary
    ) as (path,):
        _predict(command, path)


if __name__ == "__main__":
    sys.exit(cli.run(main))
