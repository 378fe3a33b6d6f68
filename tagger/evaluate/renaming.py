"""An older model under the names that `--rename` gives the labels."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from polytag.data_processing.conversion.class_changes import with_names
from polytag.data_processing.conversion.label_edits import new_names
from polytag.data_processing.readers.class_lists import ClassList
from polytag.data_processing.readers.edit_files import Renaming
from polytag.data_processing.records.split import Split
from polytag.evaluation.matching import label_batches
from polytag.support.console import log
from polytag.tagger.evaluate.subject import Scored, Subject


def renamed(subject: Subject, renamings: Sequence[Renaming]) -> Subject:
    """A merged tag scores as its highest part, and no tuned threshold is for that."""
    classes = subject.classes
    own = ClassList(classes.names, named=classes.named, renumbered=classes.renumbered)
    names, in_use = new_names(own, renamings)[0], {row.new for row in renamings}
    # A model that lacks all the names that go out of use has been renamed already.
    is_done = all(old == new or old in in_use for old, new in zip(own.names, names, strict=True))
    if is_done or not any(names):
        return subject
    log.info("%s is measured under the new names", subject.path)
    change = with_names(own, names)
    parts = [change.members[place] for place in range(len(change.classes.names))]
    columns, starts = np.concatenate(parts), np.cumsum([0, *map(len, parts[:-1])])

    def score(split: Split, places: np.ndarray) -> Iterator[Scored]:
        rows = (row for batch in label_batches(split, places, len(parts)) for row in batch)
        for batch in subject.score(split, np.full(len(places), -1)):
            scores, keys = (
                np.maximum.reduceat(each[:, columns], starts, 1)
                for each in (batch.scores, batch.keys)
            )
            yield Scored(scores, np.stack([next(rows) for _ in scores]), keys)

    tuned = subject.thresholds
    thresholds = tuned[columns] if tuned is not None and len(columns) == len(parts) else None
    return dataclasses.replace(subject, classes=change.classes, thresholds=thresholds, score=score)
