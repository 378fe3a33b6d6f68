"""Text tables: separated by tabs, commas, semicolons, bars or spaces."""

import itertools
import re
from collections.abc import Callable, Iterator

from polytag.data_processing.images.formats import ENDINGS
from polytag.data_processing.readers.headers import NAME_HEADERS, TAG_HEADERS, looks_like_image
from polytag.data_processing.readers.read_options import ReadOptions
from polytag.data_processing.readers.tables.header_row import (
    LOOKED_AT,
    TITLE_ROWS,
    find_header,
    names_a_column,
)
from polytag.data_processing.readers.tables.table import Row, Table
from polytag.data_processing.readers.text import SEPARATORS, TextFile, header_key, split_line
from polytag.support.errors import UserError

CLASS_INDEX = re.compile(r"-?\d+(:\S*)?", re.ASCII)  # Alone, or with a confidence.
_MOST_TITLES = 5


def split_entry(text: str) -> tuple[str, list[str]]:
    """A line of a name, which may hold spaces, and words after spaces or tabs."""
    words = text.split()
    if words and words[0].lower().endswith(ENDINGS) and '"' not in text and text.count(".") == 1:
        return words[0], words[1:]
    cells = split_line(text, "\t") if '"' in text else text.split("\t")
    name, tokens = cells[0].strip(), " ".join(cells[1:]).split()
    if looks_like_image(name) and len(cells) > 1:
        return name, tokens
    # With spaces between name and labels, the name ends at its file ending, or else at the labels.
    found = list(re.finditer(r"\S+", name))
    end = max((i + 1 for i, word in enumerate(found) if looks_like_image(word[0])), default=0)
    if not end:
        end = len(found)
        while len(cells) == 1 and end > 1 and CLASS_INDEX.fullmatch(found[end - 1][0]):
            end -= 1
    return name[: found[end - 1].end()] if found else "", [w[0] for w in found[end:]] + tokens


def _words(text: str) -> list[str]:
    return split_line(text.replace("\t", " "), " ") if '"' in text else text.split()


def _name_and_words(text: str) -> list[str]:
    if '"' in text and "\t" not in text:
        return _words(text)
    name, words = split_entry(text)
    return [name, *words]


def _at_spaces(text: str) -> list[str]:
    """For looking at a line that may be a header."""
    cells = _name_and_words(text)
    return cells if cells[1:] or looks_like_image(cells[0]) else _words(text.lstrip("# ") or text)


def _separator(file: TextFile, sample: list[str], options: ReadOptions) -> str:
    """That of a known header. Without one, what sets most names apart, and spaces come last."""
    keys = options.header_keys
    for text in sample[:TITLE_ROWS]:
        splits = {mark: split_line(text, mark) for mark in SEPARATORS}
        if any(map(looks_like_image, itertools.chain(*splits.values(), text.split()[:1]))):
            break
        if fitting := [mark for mark, cells in splits.items() if names_a_column(cells, keys)]:
            return max(fitting, key=lambda mark: len(splits[mark]))

    at_spaces = _words if _space_splitter(sample, options) is _words else _at_spaces

    def merit(mark: str) -> tuple[int, ...]:
        spaced = mark == " "
        lines = [at_spaces(text) if spaced else split_line(text, mark) for text in sample]
        split = [cells for cells in lines if len(cells) > 1]
        files = sum(any(cell.lower().endswith(ENDINGS) for cell in cells) for cells in split)
        if spaced and not files and file.path.suffix.lower() == ".csv":
            return ()
        on_disk = any(options.locator.is_in_place(cells[0]) for cells in split[-_MOST_TITLES:])
        urls = sum("://" in c[0] and all(map(CLASS_INDEX.fullmatch, c[1:])) for c in split)
        titles = 0 if spaced or not split else min(lines.index(split[0]), _MOST_TITLES)
        most = (count * 4 > len(sample) for count in (files, urls))
        earliest = -sum(len(cells[0]) for cells in split)
        return on_disk, *most, len(split) + titles, not spaced, mark == "\t", earliest

    return max((*SEPARATORS, " "), key=merit)


def _space_splitter(sample: list[str], options: ReadOptions) -> Callable[[str], list[str]]:
    """Are the words before "1.jpg" part of its name, or columns? The files tell."""
    rows = [_name_and_words(text) for text in sample]
    names = [cells[0] for cells in rows if looks_like_image(cells[0])]
    if not names:
        return _name_and_words if sum(len(c) > 1 for c in rows) * 2 >= len(rows) else _words
    if not all(" " in name and not re.search("[,;|]", name) for name in names):
        return _name_and_words
    find = options.locator.find
    are_columns = find(names[0]).size < 0 <= find(names[0].split()[-1]).size
    return _words if are_columns else _name_and_words


def _spaced_table(file: TextFile, options: ReadOptions) -> Table:
    first = list(itertools.islice(file.lines(), LOOKED_AT))
    split = _space_splitter([text for _, text in first], options)
    rows = [(_words if split is _words else _at_spaces)(text) for _, text in first]
    rows = [cells[1:] if cells[0] == "#" and cells[1:] else cells for cells in rows]
    # "Image Name" is one title.
    rows = [
        [" ".join(c[:2]), *c[2:]] if header_key("".join(c[:2])) in NAME_HEADERS else c for c in rows
    ]
    widths = {len(cells) for cells in rows[len(rows) // 2 :]}

    def fits(cells: list[str]) -> bool:
        """Any title splits into words too."""
        ends_with_tags = header_key(cells[-1]) in TAG_HEADERS and len(cells) <= max(widths)
        return ends_with_tags or widths in ({len(cells)}, {len(cells) + 1})

    def place(index: int) -> str:
        return f"{file.path}, line {first[index][0]}"

    header, start = find_header(rows, options, place, fits)
    above, width = first[start - 1] if start else (0, ""), len(header)

    def data() -> Iterator[Row]:
        for line, text in file.lines():
            if line > above[0] and text != above[1]:
                cells = split(text)
                if len(cells) > width > 0:  # The last column takes the rest of the line.
                    cells[width - 1 :] = [" ".join(cells[width - 1 :])]
                yield f"{prefix}{line}", cells

    prefix = f"{file.path}, line "
    return Table(file.path, header, data, " ")


def text_table(file: TextFile, options: ReadOptions) -> Table:
    if not (sample := file.sample()):
        raise UserError(f"{file.path} is empty")
    separator = _separator(file, sample, options)
    if separator == " ":
        return _spaced_table(file, options)
    first, prefix = list(itertools.islice(file.rows(separator), LOOKED_AT)), f"{file.path}, line "
    rows = [cells for _, cells in first]
    header, start = find_header(rows, options, lambda i: f"{prefix}{first[i][0]}")
    last_above, repeated = first[start - 1] if start else (0, [])

    def data() -> Iterator[Row]:
        """A header that comes again, as in joined files, is no data."""
        for line, cells in file.rows(separator):
            if line > last_above and cells != repeated:
                yield f"{prefix}{line}", cells

    return Table(file.path, header, data, separator)
