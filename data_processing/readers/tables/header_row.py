"""Finds the header, if there is one, below any titles of a text table or a sheet."""

import re
from collections.abc import Callable, Sequence

from polytag.data_processing.readers.headers import TAG_HEADERS, looks_like_image
from polytag.data_processing.readers.read_options import ReadOptions
from polytag.data_processing.readers.tables.table import cell_at, filled
from polytag.data_processing.readers.text import header_key, number
from polytag.support.console import log

TITLE_ROWS, LOOKED_AT = 20, 200
VALID_PAIR = re.compile(r"\d+:(-1|[01]|(?=[.,]))([.,]\d*)?([eE]-\d+)?")  # As in ML-Images' lists.
Rows = Sequence[list[str]]


def _shape(cell: str) -> str:
    """What names in one column have in common: "train_12" and "train_7" have the same shape."""
    return "image" if looks_like_image(cell) else re.sub(r"[0-9a-f]{8,}|\d+", "0", cell)


def names_a_column(cells: Sequence[str], keys: Sequence[str]) -> bool:
    """A row that begins with an id is data, even if one of its tags is "photo"."""
    if sum(map(bool, cells)) < 2 or not any(header_key(cell) in keys for cell in cells):
        return False
    first = cells[0]
    return header_key(first) in (*keys, "unnamed0") or not re.search(
        r"\d\d|[\W_]\d|^\d|\d$|[/\\]", first
    )


def _is_like_data(row: list[str], below: Rows, at: int, has_endings: bool) -> bool:
    """Of a row whose name is unlike the others'."""
    rest = [cell for column, cell in enumerate(row) if cell and column != at]
    if any(VALID_PAIR.fullmatch(word) for cell in rest for word in cell.split()):
        return True
    if all(number(cell) is not None for cell in rest):
        return not has_endings
    seen = {word for cells in below for cell in cells for word in re.split(r"[\s,;|]+", cell)}
    recur = all(word in seen for cell in rest for word in re.split(r"[\s,;|]+", cell))
    return recur or (not has_endings and bool(re.search(r"\d", cell_at(row, at))))


def _by_shape(rows: Rows) -> tuple[int | None, int]:
    """Data starts at the first row that is named like the rest; a full row above it is a header."""
    places = [at for cells in rows for at, cell in enumerate(cells) if looks_like_image(cell)]
    at = max(sorted(set(places)), key=places.count) if len(places) * 2 >= len(rows) else 0
    shapes = [_shape(cell_at(cells, at)) for cells in rows]
    usual = max(reversed(shapes), key=shapes.count)
    if usual == "image" or shapes.count(usual) * 2 > len(shapes):
        start = shapes.index(usual)
    else:
        start = next((i for i, cells in enumerate(rows) if any(cells[1:])), 0)
    titles_tags = usual != "image" and any(header_key(c) in TAG_HEADERS for c in rows[start][1:])
    if titles_tags and not _is_like_data(rows[start], rows[start + 1 :], at, has_endings=False):
        return start, start + 1
    while start and filled(rows[start - 1]) > 1:
        if not _is_like_data(rows[start - 1], rows[start:], at, usual == "image"):
            return start - 1, start
        start -= 1
    return None, start


def find_header(
    rows: Rows,
    options: ReadOptions,
    place: Callable[[int], str],
    fits: Callable[[list[str]], bool] = bool,
) -> tuple[list[str], int]:
    """The header, and the index of the first row of data."""
    keys, is_file = options.header_keys, options.locator.is_in_place
    for index, cells in enumerate(rows[:TITLE_ROWS]):
        if any(map(looks_like_image, cells)) or is_file(cells[0]):
            break
        if names_a_column(cells, keys) and fits(cells):
            if sum(filled(above) > 1 for above in rows[:index]) > 2:
                log.warning("%s: taken as the header, and the rows above as titles", place(index))
            return cells, index + 1
    if rows and max(map(filled, rows)) == 1 and header_key(rows[0][0]) in keys:
        return rows[0], 1
    at, start = _by_shape(rows) if rows else (None, 0)
    if (first := next((i for i in range(start) if is_file(rows[i][0])), None)) is not None:
        at, start = None, first  # A picture with an unusual name.
    header = rows[at] if at is not None and fits(rows[at]) else []
    for index in range(start - bool(header)):
        log.warning("%s: taken as a title", place(index))
    if header and {filled(cells) for cells in rows[start:]} == {filled(header) + 1}:
        header = ["", *header]  # R and some data sets leave the column of names without a title.
    return header, start
