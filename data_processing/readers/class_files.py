"""Reads class lists and hierarchies from files."""

from polytag.data_processing.readers.class_lists import ClassList, canonical, distinct
from polytag.data_processing.readers.text import (
    SEPARATORS,
    Row,
    TextFile,
    header_key,
    split_line,
    whole_number,
)
from polytag.support.console import log
from polytag.support.errors import UserError
from polytag.support.limits import MAX_CLASSES

_HEADERS = {"index", "id", "categoryindex", "classindex", "classid", "labelid", "labelname", "idx"}
_ID_HEADERS = {"categoryid", "wordnetid", "wnid", "synset"}
_NAME_HEADERS = {
    "name",
    "classname",
    "categoryname",
    "displayname",
    "classes",
    "labels",
    "classnames",
}


def _check_hierarchy(file: TextFile, parents: list[int], lines: list[int]) -> None:
    for index, parent in enumerate(parents):
        if not -1 <= parent < len(parents):
            raise file.error(lines[index], f"the parent {parent} is not in the list")
    rooted = {-1}
    for start in range(len(parents)):
        path, index = set(), start
        while index not in rooted:
            if index in path:
                raise file.error(lines[index], f"class {index} is its own ancestor (a cycle)")
            path.add(index)
            index = parents[index]
        rooted |= path


def _is_key(cell: str) -> bool:
    return whole_number(cell) is not None or cell.startswith(("/m/", "/g/"))


def _headed_rows(file: TextFile) -> list[Row] | None:
    """The rows of a table whose header names its columns, as (index, [id, parent,] name)."""
    for separator in SEPARATORS:
        for text in file.sample()[:5]:
            keys = [header_key(cell) for cell in split_line(text, separator)]
            index = [i for i, key in enumerate(keys) if key in _HEADERS]
            name = [i for i, key in enumerate(keys) if key in _NAME_HEADERS]
            parent = [i for i, key in enumerate(keys) if "parent" in key]
            if not index or not (name or parent):
                continue
            if not name:
                raise UserError(f"{file.path} has no column of class names")
            ids = [i for i, key in enumerate(keys) if key in _ID_HEADERS] or index
            columns = [index[0], *([ids[0], parent[0]] if parent else []), name[0]]
            rows = list(file.rows(separator))
            start = next(
                (n for n, (_, r) in enumerate(rows) if keys[name[0]] in map(header_key, r)), 0
            )
            padded = ((line, row + [""] * len(keys)) for line, row in rows[start + 1 :])
            return [(line, [row[i] for i in columns if row[i]]) for line, row in padded]
    return None


def _keyed_rows(file: TextFile) -> list[Row] | None:
    """The rows of a list whose lines start with an index or an Open Images id; else None."""
    sample = file.sample()
    for separator in ("\t", ",", ";", "|", " "):
        cells = [split_line(text, separator) for text in sample]
        keyed = [row[0] for row in cells if len(row) > 1 and _is_key(row[0]) and any(row[1:])]
        # "35 mm" and "747 jet" are names, unless the numbers count from the start.
        if separator == " " and keyed[:2] != ["0", "1"]:
            continue
        if keyed and len(keyed) >= sum(map(any, cells)) / 2 - 1 and len(keyed) * 4 > len(cells):
            if separator == "\t" and not any('\t"' in text or text[0] == '"' for text in sample):
                rows = [(line, [c.strip() for c in t.split("\t")]) for line, t in file.lines()]
            else:
                rows = list(file.rows(separator))
            start = next(place for place, (_, row) in enumerate(rows) if _is_key(row[0]))
            for line, row in rows[:start]:
                if header_key(row[0]) not in _HEADERS:
                    log.warning("%s, line %d: taken as a title", file.path, line)
            return [(line, [cell for cell in row if cell]) for line, row in rows[start:]]
    return None


def _indexed(file: TextFile, rows: list[Row]) -> ClassList:
    if not rows:
        return ClassList([])
    by_index: dict[int, Row] = {}
    for line, cells in rows:
        index = whole_number(cells[0]) if len(cells) > 1 else None
        if index is None:
            raise file.error(line, "expected a class index and a name")
        if by_index.setdefault(index, (line, cells))[1] != cells:
            raise file.error(line, f"index {index} is also on line {by_index[index][0]}")
    for index, (line, _) in by_index.items():
        if not 0 <= index < len(by_index):
            raise file.error(
                line, f"index {index} is out of range: indices run from 0 without gaps"
            )
    lines, table = zip(*(by_index[index] for index in range(len(by_index))), strict=True)
    parents = [whole_number(cells[2]) if len(cells) >= 4 else None for cells in table]
    if sum(parent is not None for parent in parents) * 2 <= len(table):
        names = [canonical(" ".join(cells[1:])) for cells in table]
        return ClassList(distinct(names, [str(index) for index in range(len(names))]))
    if None in parents:
        raise file.error(
            lines[parents.index(None)], "expected an index, an id, a parent index and a name"
        )
    checked = [parent for parent in parents if parent is not None]
    _check_hierarchy(file, checked, list(lines))
    ids = [cells[1] for cells in table]
    return ClassList(distinct([canonical(" ".join(c[3:])) for c in table], ids), ids, checked)


def _plain(file: TextFile) -> ClassList:
    names = []
    for line, text in file.lines():
        if "\t" in text:
            raise file.error(line, "expected a name alone, or a class index and a name")
        text = text.rstrip(",;").strip()  # A spreadsheet's empty columns.
        if len(text) > 1 and text[0] == text[-1] == '"':
            text = text[1:-1].replace('""', '"')
        if text:
            names.append(canonical(text))
        if len(names) > MAX_CLASSES:
            break
    if names and header_key(names[0]) in _NAME_HEADERS:
        log.warning("%s: the first line, %r, is taken as a header", file.path, names.pop(0))
    return ClassList(distinct(names, [str(index) for index in range(len(names))]))


def read_class_list(file: TextFile) -> ClassList:
    rows = _headed_rows(file)
    if rows is None:
        rows = _keyed_rows(file)
    if rows is None:
        classes = _plain(file)
    elif rows and all(len(cells) > 1 and cells[0].startswith("/") for _, cells in rows):
        ids = [cells[0] for _, cells in rows]
        classes = ClassList(distinct([canonical(" ".join(c[1:])) for _, c in rows], ids), ids)
    else:
        classes = _indexed(file, rows)
    if not classes.names:
        raise UserError(f"{file.path} lists no classes")
    if len(classes.names) > MAX_CLASSES:
        raise UserError(f"{file.path} is above the limit of {MAX_CLASSES:,} classes")
    return classes
