"""Tables with all of an image's tags in one column."""

import ast
import re
from collections.abc import Iterator

from polytag.data_processing.readers.base import Entry, Glimpse, Reader, Tag
from polytag.data_processing.readers.class_lists import ClassList
from polytag.data_processing.readers.headers import TAG_HEADERS, Table, cell_at, open_table
from polytag.support.console import log
from polytag.support.errors import UserError, quoted
from polytag.support.limits import MAX_CLASSES

_TAG_SEPARATORS = ("|", ";", ",")
_SINGULAR_HEADERS = ("label", "class", "category", "tag", "genre")
_SEPARATOR_NAMES = {"space": " ", "tab": "\t", "none": "\0"}


def split_tags(cell: str, separator: str) -> list[str]:
    """Raises ValueError for a list that opens with a bracket and is not sound."""
    if cell.startswith("["):
        if not cell.endswith("]") or cell[1:].lstrip().startswith("["):
            raise ValueError
        if not re.match(r"""\[\s*['"]""", cell):
            return split_tags(cell[1:-1].strip(), "," if "," in cell else " ")
        text = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
        if re.sub(text, "", cell[1:-1]).strip(", \n"):
            raise ValueError
        # One by one, since NumPy prints arrays without commas.
        parts = [ast.literal_eval(item) for item in re.findall(text, cell)]
    else:
        parts = cell.split() if separator == " " else re.split(f"[{re.escape(separator)}\n]", cell)
    return [tag for part in parts if (tag := part.strip())]


def tag_column(table: Table) -> int | None:
    """The column of tags: by its header, or as the only other one."""
    if (named := table.column(TAG_HEADERS)) is not None:
        return named
    if not table.header:
        return table.name_column + 1
    others = [i for i, cell in enumerate(table.header) if cell]
    others = [i for i in others if i not in (table.name_column, table.group_column)]
    return others[0] if len(others) == 1 else None


def _choose_separator(table: Table, column: int, classes: ClassList | None) -> str:
    """From the whole column, so that "polar bear" alone on a late row stays one tag."""
    marks: dict[str, int] = {}  # The line on which each is first seen.
    marked, spaced, example = 0, 0, ""
    single_words: set[str] = set()
    spaced_words: set[str] = set()
    for line, cells in table.rows():
        cell = cell_at(cells, column)
        if cell.startswith("[") or (classes and classes.find(cell) is not None):
            continue
        found = [mark for mark in _TAG_SEPARATORS if mark in cell]
        if not table.header and any(cells[column + 1 :]):
            found.append(table.separator)
        for mark in found:
            marks.setdefault(mark, line)
        if found:
            marked += 1
        elif " " in cell:
            spaced, example = spaced + 1, example or cell
            spaced_words.update(cell.split())
        elif len(single_words) < MAX_CLASSES:
            single_words.add(cell)
    if len(marks) > 1:
        marks.pop(",", None)  # Beside another separator, commas belong to the names.
    if marks and spaced > marked and spaced_words & single_words:
        marks = {" ": 0} | marks
    if len(marks) > 1:
        (first, _), (second, line) = sorted(marks.items(), key=lambda item: item[1])[:2]
        raise table.file.error(
            line, f"tags are separated by {first!r} and by {second!r}; give --tag_separator"
        )
    if marks or not spaced:
        return next(iter(marks), "\0")
    one_label = table.column(_SINGULAR_HEADERS) == column and not example[0].isdigit()
    reading = "one tag" if one_label else "several tags"
    log.info("taking %s as %s; --tag_separator changes that", quoted(example), reading)
    return "\0" if one_label else " "


class TagColumnReader(Reader):
    has_groups = True

    @classmethod
    def claims(cls, glimpse: Glimpse) -> bool:
        return tag_column(glimpse.table) is not None

    def entries(self) -> Iterator[Entry]:
        table = open_table(self.text(), self.options)
        column = tag_column(table)
        if column is None:
            raise UserError(f"{self.path} has no column of tags; name it `tags` or `labels`")
        asked = self.options.tag_separator
        separator = _SEPARATOR_NAMES.get(asked, asked)
        separator = separator or _choose_separator(table, column, self.options.classes)
        width = max((i + 1 for i, cell in enumerate(table.header) if cell), default=0)
        classes = self.options.classes
        for line, cells in table.rows():
            name, group = table.identify(line, cells)
            if width and any(cells[width:]):
                raise table.file.error(
                    line, "more cells than the header has; put the tags in quotes"
                )
            tags: list[Tag] = []
            for cell in [cell_at(cells, column)] if width else cells[column:]:
                try:
                    whole = classes and classes.find(cell) is not None
                    tags += [cell] if whole else split_tags(cell, separator)
                except (ValueError, SyntaxError):
                    raise table.file.error(line, f"{quoted(cell)} is not a list of tags") from None
            yield Entry(
                name, [(tag, 1.0) for tag in tags], f"{self.path}, line {line}", group=group
            )
