"""Lets an older model be measured under the names that `--rename` gives the labels."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from polytag.data_processing.conversion.class_changes import with_names
from polytag.data_processing.conversion.label_edits import new_names
from polytag.data_processing.readers.class_lists import ClassList
from polytag.data_processing.readers.edit_files import Renaming
from polytag.evaluation.matching import label_batches
from polytag.support.console import log
from polytag.tagger.evaluate.measurement import Labelled, Scored
from polytag.tagger.evaluate.scoring import score
from polytag.tagger.inference.opening import OpenedModel
from polytag.tagger.model.description import Classes, Description

Scorer = Callable[[Labelled], Iterator[Scored]]


def renamed(model: OpenedModel, renamings: Sequence[Renaming]) -> tuple[Description, Scorer]:
    """A merged tag scores as its highest part, and no tuned threshold is for that."""
    about, classes = model.description, model.description.classes
    own = ClassList(classes.names, named=classes.named, renumbered=classes.renumbered)
    names, in_use = new_names(own, renamings)[0], {row.new for row in renamings}
    # A model that lacks all the names that go out of use has been renamed already.
    is_done = all(old == new or old in in_use for old, new in zip(own.names, names, strict=True))
    if is_done or not any(names):
        return about, functools.partial(score, model)
    log.info("%s is measured under the new names", model.path)
    change = with_names(own, names)
    parts = [change.members[place] for place in range(len(change.classes.names))]
    columns, starts = np.concatenate(parts), np.cumsum([0, *map(len, parts[:-1])])

    def merged(data: Labelled) -> Iterator[Scored]:
        rows = itertools.chain.from_iterable(label_batches(data.split, data.places, len(parts)))
        for batch in score(model, data._replace(places=np.full(data.split.class_num, -1))):
            both = batch.scores, batch.logits + about.offsets
            scores, keys = (np.maximum.reduceat(each[:, columns], starts, 1) for each in both)
            yield Scored(scores, keys, np.stack([next(rows) for _ in scores]))

    tuned, new = about.thresholds, change.classes
    are_kept = len(columns) == len(parts) and not about.structure  # It does not follow new names.
    kept = tuned[columns] if tuned is not None and are_kept else None
    listed = Classes(new.names, new.named, renumbered=new.renumbered)
    return dataclasses.replace(about, classes=listed, thresholds=kept, ranking_offsets=None), merged
