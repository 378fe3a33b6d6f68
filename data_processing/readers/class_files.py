"""Reads class lists and hierarchies from files."""

import itertools
import re

from polytag.data_processing.readers.class_documents import read_class_document
from polytag.data_processing.readers.class_lists import (
    ClassList,
    canonical,
    distinct,
    numbered_classes,
    plain_classes,
)
from polytag.data_processing.readers.text import (
    SEPARATORS,
    Row,
    TextFile,
    header_key,
    split_line,
    whole_number,
)
from polytag.support.console import log
from polytag.support.errors import UserError, quoted
from polytag.support.limits import MAX_CLASSES

_INDEX_HEADERS = {
    *("index", "id", "categoryindex", "classindex", "classid", "labelid", "labelname", "idx"),
}
_ID_HEADERS = {"categoryid", "wordnetid", "wnid", "synset", "mid"}
_NAME_HEADERS = {
    *("name", "classname", "categoryname", "displayname", "classes", "labels", "classnames"),
}
# These head names or numbers, as the column turns out. In order of preference.
_VAGUE_HEADERS = (
    *("tagname", "labelname", "attributename", "names", "tags", "label", "class", "tag"),
    *("categories", "category"),
)
_WORDNET_LINE = re.compile(r"(n\d{8})\s.*")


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


def _comments(file: TextFile) -> set[int]:
    """Lines that begin with "# ". "#sunset" is a name, unless only the first line is like it."""
    marked = [(line, text) for line, text in file.lines() if text.startswith("#")]
    lines = {line for line, text in marked if re.match(r"#+(\s|$)|##", text)}
    if len(marked) == 1 and not lines and marked[0] == next(file.lines()):
        log.warning(
            "%s, line %d: %s is taken as a comment", file.path, marked[0][0], quoted(marked[0][1])
        )
        return {marked[0][0]}
    return lines


def _titles(file: TextFile) -> set[int]:
    """Excel's "sep=;", and what stands apart above the header of a single column."""
    first = [(line, text.strip('",;')) for line, text in itertools.islice(file.lines(), 6)]
    first = [(line, text) for line, text in first if text]
    for place, ((above, _), (line, text)) in enumerate(itertools.pairwise(first), 1):
        is_apart = line > above + 1 and all(
            b[0] == a[0] + 1 for a, b in itertools.pairwise(first[place:])
        )
        if is_apart and header_key(text) in (*_NAME_HEADERS, *_VAGUE_HEADERS):
            return {number for number, _ in first[:place]}
    return {line for line, text in first[:1] if text.startswith("sep=")}


def _count_line(file: TextFile, comments: set[int]) -> set[int]:
    """Returns a first line that gives the number of the names, which may have a header too."""
    lines = ((line, text.strip('",;')) for line, text in file.lines() if line not in comments)
    (line, first), *rest = [pair for pair in lines if pair[1]] or [(0, "")]
    are_names = any(not text.isdecimal() for _, text in rest)
    return {line} if are_names and whole_number(first) in (len(rest), len(rest) - 1) else set()


def _before_numbers(file: TextFile, comments: set[int]) -> list[Row] | None:
    """Returns the names of a table that spaces align, under a header such as `name  type`."""
    lines = [(line, text.rsplit(None, 1)) for line, text in file.lines() if line not in comments]
    if len(lines) < 2 or any(len(cells) < 2 for _, cells in lines):
        return None
    (_, header), *rows = lines
    name, other = map(header_key, header)
    is_header = name in (*_NAME_HEADERS, *_VAGUE_HEADERS) and not other.endswith(("id", "index"))
    is_aligned = is_header and all(whole_number(cells[1]) is not None for _, cells in rows)
    return [(line, cells[:1]) for line, cells in rows] if is_aligned else None


def _columns(keys: list[str], rows: list[Row]) -> list[int] | None:
    """Those of [index, [id, parent,]] name. None if `keys` are no header."""

    def holds_numbers(column: int) -> bool:
        return all(whole_number(row[column]) is not None for _, row in rows if row[column])

    vague = [keys.index(key) for key in _VAGUE_HEADERS if key in keys]
    names = [i for i, key in enumerate(keys) if key in _NAME_HEADERS]
    names += [i for i in vague if not holds_numbers(i)]
    parent = [i for i, key in enumerate(keys) if "parent" in key]
    index = [i for i, key in enumerate(keys) if key in _INDEX_HEADERS]
    index += [i for i, key in enumerate(keys) if key.endswith(("id", "index", "idx", "synset"))]
    index += [i for i in vague if keys[i] in ("label", "class") and holds_numbers(i)]
    index = [i for i in index if i not in (*names[:1], *parent)]
    if not names:
        return [] if index and parent else None
    if index and parent:
        ids = [i for i, key in enumerate(keys) if key in _ID_HEADERS] or index
        return [index[0], ids[0], parent[0], names[0]]
    return [*index[:1], names[0]]


def _headed_rows(file: TextFile, comments: set[int]) -> tuple[list[Row], bool] | None:
    """The rows of a table whose header names its columns, and whether they begin with a key."""
    for separator, text in itertools.product(SEPARATORS, file.sample()[:5]):
        keys = [header_key(cell) for cell in split_line(text, separator)]
        known = {*_NAME_HEADERS, *_VAGUE_HEADERS, *_INDEX_HEADERS}
        if sum(map(bool, keys)) < 2 or not known & set(keys):
            continue
        rows = list(file.rows(separator))
        at = next((n for n, (_, row) in enumerate(rows) if [*map(header_key, row)] == keys), None)
        if at is None or any(map(_is_key, rows[at][1])):
            continue
        rows = [(n, row + [""] * len(keys)) for n, row in rows[at + 1 :] if n not in comments]
        if sum(sum(map(bool, row)) > 1 for _, row in rows) * 2 < len(rows):
            continue  # Only a name that has a comma.
        if (columns := _columns(keys, rows)) == []:
            raise UserError(f"{file.path} has no column of class names")
        if columns:
            return [(n, [row[i] for i in columns if row[i]]) for n, row in rows], len(columns) > 1
    return None


def _counts_from_start(rows: list[list[str]]) -> bool:
    """Of lines split at spaces. "35 mm" and "747 jet" are names, and so are "1 star", "2 stars"."""
    keys = [row[0] for row in rows[:2]]
    names = {" ".join(row[1:]).removesuffix("s") for row in rows}
    return keys == ["0", "1"] or (keys == ["1", "2"] and len(names) * 2 > len(rows))


def _keyed_rows(file: TextFile, comments: set[int]) -> list[Row] | None:
    """The rows of a list whose lines start with an index or an Open Images id; else None."""
    sample = [text for line, text in itertools.islice(file.lines(), 200) if line not in comments]
    for separator in ("\t", ",", ";", "|", " "):
        cells = [split_line(text, separator) for text in sample]
        keyed = [row for row in cells if len(row) > 1 and _is_key(row[0]) and any(row[1:])]
        if separator == " " and not _counts_from_start(keyed):
            continue
        if keyed and len(keyed) >= sum(map(any, cells)) / 2 - 1 and len(keyed) * 4 > len(cells):
            if separator == "\t" and not any('\t"' in text or text[0] == '"' for text in sample):
                rows = [(line, [c.strip() for c in t.split("\t")]) for line, t in file.lines()]
            else:
                rows = list(file.rows(separator))
            rows = [row for row in rows if row[0] not in comments]
            start = next(place for place, (_, row) in enumerate(rows) if _is_key(row[0]))
            for line, row in rows[:start]:
                if header_key(row[0]) not in _INDEX_HEADERS:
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
    lines, table = zip(*(by_index[index] for index in sorted(by_index)), strict=True)
    parents = [whole_number(cells[2]) if len(cells) >= 4 else None for cells in table]
    if sum(parent is not None for parent in parents) * 2 <= len(table):
        return numbered_classes({key: " ".join(row[1][1:]) for key, row in by_index.items()})
    for index, (line, _) in by_index.items():
        if not 0 <= index < len(by_index):
            raise file.error(
                line, f"index {index} is out of range: a hierarchy's run from 0 without gaps"
            )
    if None in parents:
        raise file.error(
            lines[parents.index(None)], "expected an index, an id, a parent index and a name"
        )
    checked = [parent for parent in parents if parent is not None]
    _check_hierarchy(file, checked, list(lines))
    ids = [cells[1] for cells in table]
    return ClassList(distinct([canonical(" ".join(c[3:])) for c in table], ids), ids, checked)


def _with_numbers_last(file: TextFile, lines: list[tuple[int, str]]) -> ClassList | None:
    """Lines such as "fern,1", if all are so."""
    found = [re.fullmatch(r'"?(.*?[^\s"])"?(\s*[\t,;=]|:\s| ) *(\d{1,18})', t) for _, t in lines]
    rows = [(match[1], match[2], int(match[3])) for match in found if match]
    if len(rows) < max(2, len(lines)) or len({name for name, _, _ in rows}) < len(rows):
        return None
    numbers = sorted(number for _, _, number in rows)
    if numbers[0] < 2 and numbers == list(range(numbers[0], numbers[0] + len(rows))):
        return numbered_classes({number: name for name, _, number in rows})
    if any(mark == " " for _, mark, _ in rows):
        return None
    log.warning(
        "%s: the numbers after the names are taken as counts. If they are ids, put the header "
        "`name,id` above them",
        file.path,
    )
    return plain_classes([name for name, _, _ in rows])


def _plain(file: TextFile, comments: set[int]) -> ClassList:
    # The marks at a line's end are a spreadsheet's empty columns.
    trimmed = ((line, text.rstrip(",;").strip()) for line, text in file.lines())
    kept = ((line, text) for line, text in trimmed if text and line not in comments)
    lines = list(itertools.islice(kept, MAX_CLASSES + 2))
    if classes := _with_numbers_last(file, lines):
        return classes
    names = []
    for line, text in lines:
        if "\t" in text:
            raise file.error(line, "expected a name alone, or a class index and a name")
        is_quoted = len(text) > 1 and text[0] == text[-1] == '"'
        names.append(text[1:-1].replace('""', '"') if is_quoted else text)
    if names and header_key(names[0]) in {*_NAME_HEADERS, *_VAGUE_HEADERS}:
        log.warning(
            "%s: the first line, %r, is taken as a header. If it is a class, put the line `name` "
            "above it",
            *(file.path, names.pop(0)),
        )
    names = [name for name in names if canonical(name)]
    ids = [match[1] for match in map(_WORDNET_LINE.fullmatch, names) if match]
    return plain_classes(names, ids if len(ids) == len(names) else [])


def _from_text(file: TextFile) -> ClassList:
    comments = _comments(file) | _titles(file)
    comments |= _count_line(file, comments)
    headed = _headed_rows(file, comments)
    if not headed and (aligned := _before_numbers(file, comments)):
        headed = aligned, False
    rows, keyed = headed or (_keyed_rows(file, comments), True)
    if rows is None:
        return _plain(file, comments)
    if not keyed:
        return plain_classes([cells[0] for _, cells in rows if cells])
    if rows and all(len(cells) > 1 and whole_number(cells[0]) is None for _, cells in rows):
        return plain_classes([" ".join(c[1:]) for _, c in rows], [c[0] for _, c in rows])
    return _indexed(file, rows)


def read_class_list(file: TextFile) -> ClassList:
    classes = read_class_document(file) or _from_text(file)
    if not classes.names:
        raise UserError(f"{file.path} lists no classes")
    if len(classes.names) > MAX_CLASSES:
        raise UserError(f"{file.path} is above the limit of {MAX_CLASSES:,} classes")
    return classes
