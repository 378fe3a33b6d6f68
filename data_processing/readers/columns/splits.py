"""From a cell of the split column to train, val or test."""

from polytag.data_processing.readers.columns.cell_values import CellValues, cell_key
from polytag.data_processing.readers.columns.tag_cells import BadCell
from polytag.data_processing.readers.split_names import split_meant
from polytag.support.errors import quoted


def split_in_path(name: str) -> str:
    """That of the outermost folder which is named after one."""
    folders = name.replace("\\", "/").split("/")[:-1]
    return next(filter(None, map(split_meant, folders)), "")


def split_of(cell: str, title: str, stated: CellValues) -> str:
    """Under a title such as is_valid, the cell says yes or no. Raises BadCell."""
    if found := stated.splits.get(cell_key(cell)) or split_meant(cell) or split_in_path(cell):
        return found
    asked = next(
        filter(None, map(split_meant, title.replace("_", " ").lower().removeprefix("is").split())),
        "",
    )
    if asked and (answer := CellValues().value(cell or "no")) in (0, 1):
        return asked if answer else "test" if asked == "train" else "train"
    if "*" in stated.splits:
        return stated.splits["*"]
    raise BadCell(
        f"the split {quoted(cell)} is not train, val or test; say which it is, as in "
        f"--cell_values={quoted((cell or 'blank') + '=val,*=train')}"
    )
