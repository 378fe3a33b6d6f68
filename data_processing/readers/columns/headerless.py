"""The labels of a table that has no header, where only the cells can tell."""

from collections.abc import Sequence

from polytag.data_processing.readers.class_lists import Tag
from polytag.data_processing.readers.columns.cell_values import CellValues
from polytag.data_processing.readers.columns.naming import shown
from polytag.data_processing.readers.columns.profile import Column, Kind
from polytag.data_processing.readers.columns.roles import Roles
from polytag.data_processing.readers.read_options import ReadOptions
from polytag.data_processing.readers.tables.table import as_text, cell_at
from polytag.data_processing.readers.text import number
from polytag.support.console import log
from polytag.support.errors import UserError

Rows = Sequence[Sequence[str]]


def look_like_flags(rows: Rows) -> bool:
    """Class indices neither repeat within a row, as flags do, nor count down from 1."""
    value, stated = CellValues().value, [list(filter(None, row)) for row in rows]
    flags = [row for row in rows if len(row) > 1 and all(value(cell) is not None for cell in row)]
    if len(flags) * 2 <= len(rows):
        return False
    is_full = all(row == list(cells) for row, cells in zip(stated, rows, strict=True))
    return repeats_cells(flags) or (is_full and any(number(row[0]) != 0 for row in flags))


def repeats_cells(rows: Rows) -> bool:
    return any(row.count(cell) > 1 for row in rows for cell in set(row) if cell)


def look_like_boxes(names: Sequence[str], rows: Rows) -> bool:
    """Four or five numbers in every row, and several such rows for an image."""
    different = {(name, *row) for name, row in zip(names, rows, strict=True)}
    if {len(row) for row in rows} not in ({4}, {5}, {6}) or len(set(names)) == len(different):
        return False
    return all(number(cell) is not None for row in rows for cell in row)


def classes_by_place(roles: Roles, columns: list[int], options: ReadOptions) -> dict[int, Tag]:
    tags = options.tags_by_place()
    if len(tags) != len(columns):
        count = f"--classes has {len(tags)}" if tags else "it has no header to name them"
        raise UserError(
            f"{roles.table.path} looks like a column for each of {len(columns)} classes, but "
            f"{count}; add a header, or give --format=columns with their --classes (or "
            "--format=list if these are class indices)"
        )
    return dict(zip(columns, tags, strict=True))


def _without_extras(roles: Roles, columns: list[Column]) -> list[Column]:
    """A running number before the name, a split, a date or a source has a cell in every row."""
    rows = len(roles.table.sample)

    def is_extra(column: Column) -> bool:
        if len(column.texts) < rows:
            return not column.texts and column.index < roles.image
        counts = column.index == 0 and column.all_numbers and len(column.values) == rows
        return counts or column.kind in (Kind.SPLIT, Kind.FACT)

    kept = [column for column in columns if not is_extra(column)]
    return kept or [column for column in columns if column.kind is not Kind.FACT][-1:]


def _without_numbers(roles: Roles, columns: list[Column]) -> list[Column]:
    """Beside names of classes, whole columns of numbers are boxes, sizes or confidences."""
    texts = [column for column in columns if not column.all_numbers]
    rows = max((len(column.texts) for column in texts), default=0)
    numbers = [c for c in columns if c.all_numbers and len(c.texts) >= rows > 1]
    if not numbers:
        return columns
    path, kept = roles.table.path, [column for column in columns if column not in numbers]
    if len(numbers) == 1 and numbers[0].all_flags and not numbers[0].all_yes:
        raise UserError(
            f"{path}: {roles.table.title(numbers[0].index)} may be each row's value, or no label; "
            f"give {roles.flag(texts)}, with or without {roles.flag(numbers, 'value_column')}"
        )
    log.warning(
        "%s: ignoring the numbers in %s. %s keeps it so, and %s reads them as tags",
        *(path, shown(roles.table, [column.index for column in numbers])),
        *(roles.flag(texts), roles.flag(columns)),
    )
    return kept


def choose_without_header(
    roles: Roles, columns: list[Column], form: str, options: ReadOptions
) -> None:
    table, columns = roles.table, _without_extras(roles, columns)
    rows = [[as_text(cell_at(cells, c.index)) for c in columns] for cells in table.sample]
    names = [as_text(cell_at(cells, roles.image)) for cells in table.sample]
    if form == "columns" or (not form and look_like_flags(rows)):
        places = [column.index for column in columns]
        is_certain = form or repeats_cells(rows)
        roles.classes = classes_by_place(roles, places, options if is_certain else ReadOptions())
        return
    if not form and look_like_boxes(names, rows):
        raise UserError(
            f"{table.path} looks like boxes; give the column of their class, as in "
            f"{roles.flag(columns[-1:])}, or --format=tags if all numbers are classes"
        )
    roles.tags = [column.index for column in _without_numbers(roles, columns)]
    roles.open_ended = True
