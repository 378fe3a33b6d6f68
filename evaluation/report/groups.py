"""The confusion matrix of each group of tags, as the page draws it."""

from typing import NamedTuple

import numpy as np

from polytag.evaluation.groups import GroupResult

_MOST_TAGS = 40  # Of one matrix. The rarer ones share its last row and column.


class Matrix(NamedTuple):
    result: GroupResult
    names: list[str]  # From the most frequent tag on.
    rows: list[list[tuple[int, float]]]  # Each cell's photos, and their share of its row.


def drawn(result: GroupResult) -> Matrix:
    order = np.argsort(-np.ravel(result.confusion.sum(1)), kind="stable")
    names, places = [result.names[at] for at in order], np.argsort(order).clip(max=_MOST_TAGS - 1)
    if len(names) > _MOST_TAGS:
        names[_MOST_TAGS - 1 :] = [f"{len(names) - _MOST_TAGS + 1:,} others"]
    cells, counts = result.confusion.tocoo(), np.zeros((len(names),) * 2, int)
    np.add.at(counts, (places[cells.row], places[cells.col]), cells.data)
    rows = [[(int(n), round(float(n / max(row.sum(), 1)), 2)) for n in row] for row in counts]
    return Matrix(result, names, rows)
