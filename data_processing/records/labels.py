"""The values of labels, and what stored groups and parents must be. It needs only NumPy."""

from typing import Any

import numpy as np

from polytag.support.json_formats import misfit

UNKNOWN = -1.0
POSITIVE_FROM = 0.5


def check_groups(one_of: Any, classes: int) -> None:
    """Raises ValueError unless a stored value is groups of these classes, with none in two."""
    if cause := misfit(one_of, [[int]], "one_of"):
        raise ValueError(cause)
    members = [index for group in one_of for index in group]
    if not all(one_of) or len(set(members)) < len(members) or max(members, default=-1) >= classes:
        raise ValueError(f"one_of is not groups of {classes} classes")


def is_hierarchy(parents: Any, classes: int) -> bool:
    """Says whether a stored value has a parent or -1 for each class, and no cycle."""
    if not isinstance(parents, list) or len(parents) != classes:
        return False
    if not all(type(parent) is int and -1 <= parent < classes for parent in parents):
        return False
    above = np.array([*parents, -1])
    for _ in range(classes.bit_length()):  # Each round doubles the generations.
        above = above[above]
    return bool((above == -1).all())
